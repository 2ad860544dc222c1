"""Computes each `logprobs_mode` but raw_logprobs on the host, from a worker's logits."""

from __future__ import annotations

from typing import Any

import numpy as np

from core.errors import BackendError
from core.plugin import StepPlan, StepResult, sampler
from core.plugin.step import Floats


def rescore(result: StepResult, plan: StepPlan, row: int, mode: str) -> None:
    """Overwrite the logprobs of one sampled row with the values of `mode`."""
    scores, draw, token = result.scores, plan.draws[row], int(result.tokens[row])
    if scores is None or result.logits is None:
        raise BackendError(f"The worker returned no logits or no scores for logprobs_mode={mode!r}")
    logits = np.where(np.isnan(result.logits[row]), np.float32(-np.inf), result.logits[row])
    if mode.startswith("processed"):
        logits = _processed(sampler.edit_logits(logits, draw, plan), draw, token)
    count = int(draw["logprobs"])
    sampler.score_token(logits, token, count, scores, row)
    if mode.endswith("logits"):
        scores.logprobs[row] = logits[token]
        scores.top_logprobs[row, :count] = logits[scores.top_tokens[row, :count]]


def _processed(logits: Floats, draw: Any, chosen: int) -> Floats:
    """The logits over the temperature, with -inf for each token that a filter removes."""
    if draw["temperature"] == 0:
        return logits
    if draw["min_p"] or draw["top_p"] < 1:
        kept = sampler.filter_logits(logits, draw) > 0
    else:  # Top-k alone goes by logits, since a very unlikely token's probability is also 0.
        kept = logits >= np.partition(logits, -draw["top_k"])[-draw["top_k"]]
    kept[chosen] = True  # The worker may have rounded the other way at the cut.
    return np.where(kept, logits / draw["temperature"], np.float32(-np.inf))
