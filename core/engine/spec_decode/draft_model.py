"""Drafting with a smaller model. It samples with the target's noise, so the two often agree."""

from __future__ import annotations

from array import array
from collections.abc import Callable

import numpy as np

from core.engine.plan_builder import DraftTokens, TokenSpan, batch_of
from core.engine.request import Sequence
from core.engine.scheduler import Chunk
from core.engine.spec_decode.speculator import Lookahead
from core.plugin import NO_TOKEN, StepPlan, StepResult
from core.plugin.step import greedy_plan

FILTERS = ("temperature", "top_p", "min_p", "top_k")
"""The `DrawParams` that drafting uses. Ignoring the penalties costs only a few more rejections."""


class DraftModel:
    """Has its own KV cache under the target's block ids, so it computes every token too."""

    def __init__(self, run_draft: Callable[[StepPlan], StepResult], block_size: int) -> None:
        self._run, self._block_size = run_draft, block_size
        self._drafted: DraftTokens = {}

    def rests(self, chunks: list[Chunk]) -> bool:
        return False

    def wanted(self, chunks: list[Chunk], limits: Lookahead) -> Lookahead:
        return limits

    def propose(self, chunks: list[Chunk], lookahead: Lookahead) -> DraftTokens:
        stopped = [each for each, _ in chunks if each in self._drafted and each not in lookahead]
        self._catch_up(stopped)
        drafts = self._drafted = {sequence: [] for sequence in lookahead}
        spans = []
        for sequence, count in chunks:
            # The last draft token is not yet in the draft's cache, and may have been accepted.
            first = max(sequence.cached - (sequence in lookahead), 0)
            tokens = sequence.tokens[first : sequence.cached + count]
            spans.append(TokenSpan(sequence, first, tokens))
        while spans:
            drawn = self._draw(spans, drafts)
            spans = [new for new in drawn if len(drafts[new.sequence]) < lookahead[new.sequence]]
        return {sequence: tokens for sequence, tokens in drafts.items() if tokens}

    def ended(self) -> None:
        pass

    def _catch_up(self, sequences: list[Sequence]) -> None:
        """Compute the last draft tokens of sequences that now draft none, in a separate step."""
        ends = [(each, each.cached - 1) for each in sequences if each.cached]
        if spans := [TokenSpan(each, at, each.tokens[at : at + 1]) for each, at in ends]:
            self._draw(spans, {})

    def _draw(self, spans: list[TokenSpan], drafts: DraftTokens) -> list[TokenSpan]:
        """Run one step. Each sequence in `drafts` gains a token, which is returned as a span."""
        batch = batch_of(spans, self._block_size)
        wanted = [index for index, span in enumerate(spans) if span.sequence in drafts]
        plan = greedy_plan(batch, batch.starts[1:][np.array(wanted, np.intp)] - 1)
        for draw, index in zip(plan.draws, wanted, strict=True):
            sequence, first, tokens = spans[index]
            draw["seed"], draw["position"] = sequence.seed, first + len(tokens)
            for name in FILTERS:
                draw[name] = getattr(sequence.request.resolved.draw_params, name)
        drawn = []
        for index, token in zip(wanted, self._run(plan).tokens.tolist(), strict=True):
            if token != NO_TOKEN:
                sequence, first, tokens = spans[index]
                drafts[sequence].append(token)
                drawn.append(TokenSpan(sequence, first + len(tokens), array("i", [token])))
        return drawn
