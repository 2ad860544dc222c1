"""Guessing with a smaller model. It draws with the same noise, so it often draws the same."""

from __future__ import annotations

from array import array
from collections.abc import Callable

import numpy as np

from core.engine.plan_builder import DraftTokens, TokenSpan, batch_of
from core.engine.request import Sequence
from core.engine.scheduler import Chunk
from core.plugin import NO_TOKEN, StepPlan, StepResult
from core.plugin.step import greedy_plan

FILTERS = ("temperature", "top_p", "min_p", "top_k")
"""The first of `ResolvedParams.columns`. Guesses ignore the rest, at no cost but a few more misses."""


class DraftModel:
    """Has a cache of its own under the same block ids, so it reads every token that the model does.

    Args:
        run: Runs a step of the draft model.
    """

    def __init__(self, run: Callable[[StepPlan], StepResult], block_size: int) -> None:
        self._run, self._block_size = run, block_size
        self._drafted: DraftTokens = {}

    def propose(self, chunks: list[Chunk], room: dict[Sequence, int]) -> DraftTokens:
        self._catch_up([each for each, _ in chunks if each in self._drafted and each not in room])
        drafts = self._drafted = {sequence: [] for sequence in room}
        spans = []
        for sequence, count in chunks:
            # It has not read its last guess, which may have been right.
            first = max(sequence.cached - (sequence in room), 0)
            spans.append(
                TokenSpan(sequence, first, sequence.tokens[first : sequence.cached + count])
            )
        while spans:
            spans = [
                TokenSpan(
                    sequence, len(sequence.tokens) + len(drafts[sequence]) - 1, array("i", [token])
                )
                for sequence, token in self._draw(spans, drafts)
                if len(drafts[sequence]) < room[sequence]
            ]
        return {sequence: tokens for sequence, tokens in drafts.items() if tokens}

    def _catch_up(self, sequences: list[Sequence]) -> None:
        """Reads their last guesses. In a step of its own, since the next may be full."""
        ends = [(each, each.cached - 1) for each in sequences if each.cached]
        if spans := [TokenSpan(each, at, each.tokens[at : at + 1]) for each, at in ends]:
            self._draw(spans, {})

    def _draw(self, spans: list[TokenSpan], drafts: DraftTokens) -> list[tuple[Sequence, int]]:
        """Runs a step, and adds to the guesses of the sequences that are among them."""
        batch = batch_of(spans, self._block_size)
        wanted = [index for index, span in enumerate(spans) if span.sequence in drafts]
        plan = greedy_plan(batch, batch.starts[1:][np.array(wanted, np.intp)] - 1)
        for draw, index in zip(plan.draws, wanted, strict=True):
            sequence, first, tokens = spans[index]
            draw["seed"], draw["position"] = sequence.seed, first + len(tokens)
            for name, value in zip(FILTERS, sequence.request.resolved.columns, strict=False):
                draw[name] = value
        drawn = []
        for index, token in zip(wanted, self._run(plan).tokens.tolist(), strict=True):
            if token != NO_TOKEN:
                drafts[spans[index].sequence].append(token)
                drawn.append((spans[index].sequence, token))
        return drawn
