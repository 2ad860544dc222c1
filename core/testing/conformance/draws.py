"""Builds draws (a row's sampling parameters), and has a worker sample them from given logits."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from core.plugin import BIAS, DRAW, NO_TOKEN, PhiloxGenerator, StepPlan, StepResult, sample
from core.testing.conformance.bench import Bench
from core.testing.conformance.check import Failure, expect
from core.testing.conformance.device import Device
from core.testing.conformance.maths import Array
from core.testing.harness import Chunk, table


@dataclass(kw_only=True)
class Draw:
    """A record of `DRAW`, with its history, biases and mask in place of offsets."""

    row: int = 0
    """The row of the `Sampler`'s logits to sample from."""
    seed: int = 0
    position: int = 1
    token: int = NO_TOKEN
    logprobs: int = -1
    temperature: float = 0
    top_p: float = 1
    min_p: float = 0
    top_k: int = 0
    repetition_penalty: float = 1
    frequency_penalty: float = 0
    presence_penalty: float = 0
    prompt: Sequence[int] = ()
    output: Sequence[int] = ()
    biases: Mapping[int, float] = field(default_factory=dict)
    allowed: Sequence[int] | None = None

    def __str__(self) -> str:
        usual = vars(Draw())
        unusual = [f"{k}={v!r:.60}" for k, v in vars(self).items() if v != usual[k] and k != "row"]
        return f"a draw with {', '.join(unusual)}" if unusual else "a greedy draw"


def random_draw(rng: np.random.Generator, rows: int, vocabulary: int) -> Draw:
    def tokens(count: int) -> list[int]:
        return [int(token) for token in rng.integers(vocabulary, size=count)]

    options: dict[str, Any] = {
        "top_k": int(rng.integers(1, min(vocabulary, 100))),
        "top_p": round(rng.uniform(0.1, 1), 3),
        "min_p": round(rng.uniform(0, 0.3), 3),
        "repetition_penalty": 1.25,
        "frequency_penalty": 0.5,
        "presence_penalty": -0.75,
        "biases": dict.fromkeys(tokens(5), 3.0),
        "allowed": tokens(vocabulary // 2),
    }
    return Draw(
        row=int(rng.integers(rows)),
        seed=int(rng.integers(2**64, dtype=np.uint64)),
        position=int(rng.integers(1, 100_000)),
        temperature=float(rng.choice([0, 0.01, 0.6, 1, 1, 2])),
        prompt=tokens(20),
        output=tokens(10) * 2,
        **{name: value for name, value in options.items() if rng.random() < 0.3},
    )


def with_draws(plan: StepPlan, draws: Sequence[Draw], vocabulary: int) -> StepPlan:
    records: list[tuple[Any, ...]] = []
    history: list[int] = []
    biases: list[tuple[int, float]] = []
    masks: list[Sequence[int]] = []
    for draw in draws:
        fields = vars(draw) | {
            "history_start": len(history),
            "output_start": len(history) + len(draw.prompt),
            "history_stop": len(history) + len(draw.prompt) + len(draw.output),
            "bias_start": len(biases),
            "bias_stop": len(biases) + len(draw.biases),
            "mask": -1 if draw.allowed is None else len(masks),
        }
        records.append(tuple(fields[name] for name in DRAW.names or ()))
        history += [*draw.prompt, *draw.output]
        biases += draw.biases.items()
        if draw.allowed is not None:
            masks.append(draw.allowed)
    bits = np.zeros((len(masks), -(-vocabulary // 32) * 32), np.uint8)
    for row, tokens in zip(bits, masks, strict=True):
        row[list(tokens)] = 1
    return replace(
        plan,
        draws=np.array(records, DRAW),
        history=np.array(history, np.int32),
        biases=np.array(biases, BIAS),
        masks=np.packbits(bits, axis=1, bitorder="little").view(np.uint32),
    )


class Sampler(Bench):
    """A model whose logits for token t are `logits[t]`, which every dtype must hold exactly."""

    def __init__(
        self, device: Device, logits: Array, sequences: int = 32, suspect: str | None = None
    ) -> None:
        self.logits, self.suspect = np.atleast_2d(logits).astype(np.float32), suspect
        limits: dict[str, Any] = {"sequences": sequences, "tokens": sequences, "room": sequences}
        super().__init__(device, table(self.logits), "sampling", context=16, draws=True, **limits)

    def batches(
        self, draws: Sequence[Draw]
    ) -> Iterator[tuple[Sequence[Draw], StepPlan, StepResult]]:
        """Sample `draws` in as many steps as needed. Yields each step's draws, plan and result."""
        most = self.settings.max_num_seqs
        for start in range(0, len(draws), most):
            batch = draws[start : start + most]
            chunks = [Chunk([draw.row], [block]) for block, draw in enumerate(batch, 1)]
            plan = with_draws(self.plan(chunks), batch, self.logits.shape[1])
            result = self.run(plan)
            expect(
                result.tokens.shape == (len(batch),),
                f"StepResult.tokens has the shape {result.tokens.shape} for {len(batch)} draws",
            )
            yield batch, plan, result

    def tokens(self, draws: Sequence[Draw]) -> list[int]:
        return [token for *_, result in self.batches(draws) for token in result.tokens.tolist()]

    def expect_tokens(self, cases: Mapping[str, tuple[Draw, int]]) -> None:
        """Check in one batch that each draw gives its token. The keys state the rules."""
        tokens = self.tokens([draw for draw, _ in cases.values()])
        for (rule, (draw, wanted)), token in zip(cases.items(), tokens, strict=True):
            if token != wanted:
                raise self._failure(f"{rule}, but {draw} gave token {token} instead of {wanted}")

    def expect_the_references(self, draws: Sequence[Draw]) -> None:
        """Check the tokens, and any scores, against those of `core.plugin.sample`."""
        for batch, _, result in self.batches(draws):
            expected = self._reference(batch)
            if len(wrong := np.flatnonzero(result.tokens != expected.tokens)):
                row, few = wrong[0], wrong[:8]
                raise self._failure(
                    f"core.plugin.sample gives token {expected.tokens[row]}, not "
                    f"{result.tokens[row]}, for {batch[row]}",
                    self._mistake([batch[each] for each in few], result.tokens[few]),
                )
            for row, draw in enumerate(batch):
                if draw.logprobs >= 0:
                    self._compare_scores(result, expected, row, draw)

    def _reference(self, draws: Sequence[Draw]) -> StepResult:
        plan = with_draws(self.plan([Chunk([0], [1])]), draws, self.logits.shape[1])
        return sample(self.logits[[draw.row for draw in draws]], plan, PhiloxGenerator())

    def _compare_scores(
        self, result: StepResult, expected: StepResult, row: int, draw: Draw
    ) -> None:
        expect(result.scores is not None, f"StepResult.scores is None for {draw}")
        for name in "logprobs", "ranks", "top_tokens", "top_logprobs":
            place = (row, slice(draw.logprobs)) if name.startswith("top") else row
            found, wanted = (getattr(each.scores, name)[place] for each in (result, expected))
            if np.shape(found) != np.shape(wanted) or not np.allclose(found, wanted, 0, 2e-4):
                raise self._failure(f"{name} is {found!s:.80} instead of {wanted!s:.80} for {draw}")

    def _mistake(self, draws: Sequence[Draw], tokens: Array) -> str | None:
        """A change to the draws that makes the reference give these tokens, if one is known."""
        usual = vars(Draw())
        changes: dict[str, Callable[[Draw], dict[str, Any]]] = {
            "the seed is cut to 32 bits": lambda draw: {"seed": draw.seed % 2**32},
            "the seed is cut to 63 bits": lambda draw: {"seed": draw.seed % 2**63},
            "the position is cut to 16 bits": lambda draw: {"position": draw.position % 2**16},
            "the position is ignored": lambda draw: {"position": 0},
            **{
                f"{name} is ignored": functools.partial(lambda name, _: {name: usual[name]}, name)
                for name in reversed(usual)  # The seed last, since 0 may give the greedy token.
                if name not in ("row", "position", "token", "logprobs")
            },
        }
        for mistake, change in changes.items():
            changed = [replace(draw, **change(draw)) for draw in draws]
            if (self._reference(changed).tokens == tokens).all():
                return mistake
        return None

    def _failure(self, message: str, cause: str | None = None) -> Failure:
        cause = cause or self.suspect
        return Failure(message + (f". Likely cause: {cause}" if cause else ""))
