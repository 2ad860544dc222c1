"""The device's sampler against core's, on the device's own logits."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from core.plugin import NO_TOKEN, DType, PhiloxGenerator, StepPlan, StepResult, sample
from core.plugin.step import Floats
from core.sampling_params import SamplingParams
from core.testing.verify.findings import Finding
from core.testing.verify.precision import SIGNIFICANT_BITS
from core.testing.verify.steps import Step

NEAR = 1e-3
"""Two samplers may choose differently if a change of this much in the logits would."""
NUDGES = 32
GENERATOR = PhiloxGenerator()


def parameters(vocabulary: int) -> list[SamplingParams]:
    """Each setting by itself, so that a wrong draw names its cause, and then several together."""
    greedy, hot = {"temperature": 0}, {"temperature": 1.6}
    few = [vocabulary * n // 5 for n in range(1, 5)] + [vocabulary - 1]
    settings: list[dict[str, Any]] = [
        greedy,
        hot,
        hot | {"seed": 0x9E3779B97F4A7C15},
        hot | {"top_k": 3},
        hot | {"top_p": 0.5},
        hot | {"min_p": 0.2},
        greedy | {"repetition_penalty": 0.6},
        greedy | {"frequency_penalty": -1.5},
        greedy | {"presence_penalty": -2},
        greedy | {"logit_bias": dict.fromkeys(few, 100)},
        greedy | {"allowed_token_ids": few},
        greedy | {"logprobs": 5},
        {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "repetition_penalty": 1.3},
        greedy | {"allowed_token_ids": few, "repetition_penalty": 2, "frequency_penalty": 1.5},
    ]
    common: dict[str, Any] = {"max_tokens": 12, "ignore_eos": True, "detokenize": False}
    return [SamplingParams(**common, **{"seed": n, **each}) for n, each in enumerate(settings, 1)]


def check(with_logits: Sequence[Step], plain: Sequence[Step], dtype: DType) -> Finding | None:
    """Both are runs of the same requests. The second is compared for as long as it is the same."""
    wrong = [fault for step in with_logits for fault in _faults(step, step, NEAR)]
    # Sums in an order that varies may move a logit of about 16 by its last bit.
    near = max(NEAR, 2.0 ** (4 - SIGNIFICANT_BITS[dtype]))
    for first, second in zip(with_logits, plain, strict=False):
        if wrong or not np.array_equal(first.plan.batch.tokens, second.plan.batch.tokens):
            break
        if np.array_equal(first.plan.draws, second.plan.draws):
            lead = "asked for no logits, "
            wrong += [(draw, lead + what) for draw, what in _faults(first, second, near)]
    if not wrong:
        return None
    draw, what = min(wrong, key=lambda fault: len(_settings(fault[0])))
    return Finding(
        f"The sampler is wrong in {len(wrong)} draws. The simplest is at position "
        f"{draw['position']}, with {' and '.join(_settings(draw)) or 'greedy decoding'}: {what}",
        op="sampler",
        position=int(draw["position"]),
        confirmed=True,
    )


def _faults(source: Step, step: Step, near: float) -> Iterator[tuple[Any, str]]:
    """The draws of `step` that do not follow from the logits of `source`, and how they differ."""
    plan, result = step.plan, step.result
    logits = source.result.logits if source.result else None
    if result is None or not len(plan.draws):
        return
    if logits is None:
        yield plan.draws[0], "the worker returned no logits, though the plan asked for them"
        return
    expected = sample(logits, plan, GENERATOR).tokens
    for row, draw in enumerate(plan.draws):
        token, one = int(result.tokens[row]), replace(plan, draws=plan.draws[row : row + 1].copy())
        if token != expected[row] and token not in _nearly(logits[row], one, near):
            yield draw, f"it chose token {token}, but its own logits give {expected[row]}"
        elif draw["logprobs"] >= 0 and token != NO_TOKEN and source is step:
            one.draws["token"] = token
            if not _same_scores(result, row, sample(logits[row : row + 1], one, GENERATOR)):
                yield draw, "its logprobs do not follow from its own logits"


def _nearly(logits: Floats, plan: StepPlan, near: float) -> Iterator[int]:
    """The tokens that the plan's one draw gives on logits that differ a little."""
    rng = np.random.default_rng(0)
    for _ in range(NUDGES):
        nudged = logits + near * rng.standard_normal(logits.shape, np.float32)
        yield int(sample(nudged[None], plan, GENERATOR).tokens[0])


def _same_scores(result: StepResult, row: int, expected: StepResult) -> bool:
    found, wanted = result.scores, expected.scores
    if found is None or wanted is None:
        return False
    top = found.top_logprobs[row, : wanted.top_logprobs.shape[1]]
    pairs = (found.logprobs[row], wanted.logprobs[0]), (top, wanted.top_logprobs[0])
    return all(np.allclose(ours, theirs, rtol=0, atol=NEAR) for ours, theirs in pairs)


def _settings(draw: Any) -> list[str]:
    """What a draw has that a greedy one lacks."""
    neutral = {"temperature": 0, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
    neutral |= {"frequency_penalty": 0, "presence_penalty": 0, "logprobs": -1}
    others = {
        "a seed of 64 bits": draw["seed"] >= 2**32,
        "logit_bias": draw["bias_stop"] > draw["bias_start"],
        "a token mask": draw["mask"] >= 0,
    }
    named = [f"{name}={draw[name]:g}" for name, value in neutral.items() if draw[name] != value]
    return named + [name for name, has_it in others.items() if has_it]
