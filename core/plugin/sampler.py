"""The reference sampler. Every backend must sample the same tokens from the same logits."""

from __future__ import annotations

from typing import Any

import numpy as np

from core.plugin.noise import DRAW_CHUNK, noise_count
from core.plugin.parts import GeneratorFactory
from core.plugin.step import NO_TOKEN, Floats, Scores, StepPlan, StepResult, blank_scores


def sample(logits: Floats, plan: StepPlan, generator: GeneratorFactory) -> StepResult:
    """Sample on the host. `logits` has one float32 row for each of `plan.draws`."""
    draws = plan.draws
    tokens, scores = draws["token"].copy(), blank_scores(draws)
    for row, draw in enumerate(draws):
        raw = np.where(np.isnan(logits[row]), np.float32(-np.inf), logits[row])
        edited = edit_logits(raw, draw, plan) if draw["token"] == NO_TOKEN else raw
        if not np.isfinite(edited.max()):
            tokens[row] = NO_TOKEN
            continue
        if draw["token"] == NO_TOKEN and draw["temperature"] == 0:
            tokens[row] = edited.argmax()
        elif draw["token"] == NO_TOKEN:
            one = draws[row : row + 1]
            noise = generator.noise(one["seed"], one["position"], noise_count(len(raw)))[0]
            tokens[row] = _gumbel_max(filter_logits(edited, draw), noise)
        if scores is not None and draw["logprobs"] >= 0:
            score_token(raw, tokens[row], draw["logprobs"], scores, row)
    return StepResult(tokens, scores, logits[: len(draws)].copy() if plan.return_logits else None)


def edit_logits(logits: Floats, draw: Any, plan: StepPlan) -> Floats:
    """Apply the token mask, logit biases, and repetition, frequency and presence penalties."""
    x = logits.copy()
    if draw["mask"] >= 0:
        allowed = np.unpackbits(plan.masks[draw["mask"]].view(np.uint8), bitorder="little")
        x[allowed[: len(x)] == 0] = -np.inf
    biases = plan.biases[draw["bias_start"] : draw["bias_stop"]]
    x[biases["token"]] += biases["value"]

    seen = plan.history[draw["history_start"] : draw["history_stop"]]
    penalty = draw["repetition_penalty"]
    x[seen] = np.where(x[seen] > 0, x[seen] / penalty, x[seen] * penalty)
    output = plan.history[draw["output_start"] : draw["history_stop"]]
    tokens, counts = np.unique(output, return_counts=True)
    x[tokens] -= draw["frequency_penalty"] * counts.astype(np.float32)
    x[tokens] -= draw["presence_penalty"]
    return x


def filter_logits(logits: Floats, draw: Any) -> Floats:
    """Each token's weight after temperature, min-p, top-k and top-p; the largest is 1.

    Each filter is a threshold, so tokens that tie at the threshold are all kept.
    """
    weights: Floats = np.exp((logits - logits.max()) / draw["temperature"])
    weights[weights < draw["min_p"]] = 0
    if draw["top_k"]:
        weights[weights < np.partition(weights, -draw["top_k"])[-draw["top_k"]]] = 0
    if draw["top_p"] < 1:
        falling = np.sort(weights[weights > 0])[::-1]
        mass = falling.cumsum(dtype=np.float64)
        weights[weights < falling[np.searchsorted(mass, mass[-1] * float(draw["top_p"]))]] = 0
    return weights


def _gumbel_max(weights: Floats, noise: Floats) -> int:
    """Sample by Gumbel-max over chunks of the vocabulary, then within the chunk that won.

    Unlike an inverse CDF, this rarely changes its choice when the logits change a little, so
    devices and precisions mostly agree; unlike plain Gumbel-max, it needs little noise.
    """
    chunks = np.pad(weights, (0, -len(weights) % DRAW_CHUNK)).reshape(-1, DRAW_CHUNK)
    with np.errstate(divide="ignore"):
        chunk = (np.log(chunks.sum(1)) + noise[: len(chunks)]).argmax()
        place = (np.log(chunks[chunk]) + noise[len(chunks) :]).argmax()
    return int(chunk * DRAW_CHUNK + place)


def score_token(logits: Floats, token: int, count: int, scores: Scores, row: int) -> None:
    shifted = logits - logits.max()
    logprobs = shifted - np.float32(np.log(np.exp(shifted).sum(dtype=np.float64)))
    own = logits[token]
    scores.logprobs[row] = logprobs[token]
    scores.ranks[row] = 1 + (logits[:token] >= own).sum() + (logits[token:] > own).sum()
    if count:
        candidates = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
        top = candidates[np.argsort(-logits[candidates], kind="stable")[:count]]
        scores.top_tokens[row, :count] = top
        scores.top_logprobs[row, :count] = logprobs[top]
