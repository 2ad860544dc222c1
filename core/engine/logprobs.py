"""Turns a worker's scores into the logprobs of a request's output."""

from __future__ import annotations

from core.engine.logprobs_mode import rescore
from core.engine.request import Sequence
from core.errors import BackendError
from core.outputs import Logprob, TokenLogprobs
from core.plugin import StepPlan, StepResult


def read_logprobs(
    plan: StepPlan, result: StepResult, row: int, sequence: Sequence, count: int
) -> TokenLogprobs:
    resolved, scores, token = sequence.request.resolved, result.scores, int(result.tokens[row])
    if scores is None:
        raise BackendError("The worker returned no scores, though a draw asked for logprobs")
    if mode := (resolved.prompt_logprobs_mode if sequence.unscored else resolved.logprobs_mode):
        rescore(result, plan, row, mode)
    position, tokenizer = sequence.unscored or len(sequence.tokens), resolved.tokenizer
    before = sequence.tokens[max(position - 3, 0) : position]

    def entry(token: int, logprob: float, rank: int) -> Logprob:
        return Logprob(logprob, rank, tokenizer.piece(token, before) if tokenizer else None)

    entries = {token: entry(token, float(scores.logprobs[row]), int(scores.ranks[row]))}
    top = scores.top_tokens[row, :count].tolist(), scores.top_logprobs[row, :count].tolist()
    for rank, (other, logprob) in enumerate(zip(*top, strict=True), 1):
        if other != token:
            entries[other] = entry(other, logprob, rank)
    return entries
