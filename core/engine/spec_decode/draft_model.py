"""Drafting with a smaller model. It samples with the target's noise, so the two often agree."""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Callable, Container, Iterator

import numpy as np

from core.engine.plan_builder import DraftTokens, TokenSpan, batch_of
from core.engine.request import Sequence
from core.engine.scheduler import Chunk
from core.engine.spec_decode.speculator import Lookahead
from core.plugin import NO_TOKEN, StepPlan, StepResult
from core.plugin.step import greedy_plan

FILTERS = ("temperature", "top_p", "min_p", "top_k")
"""The `DrawParams` that drafting uses. Ignoring the penalties costs only a few more rejections."""

Collect = Callable[[], StepResult]


class DraftModel:
    """Has its own KV cache under the target's block ids, so it computes every token too."""

    reads_tokens = True

    def __init__(
        self, begin: Callable[[StepPlan], Collect], block_size: int, overlaps: bool
    ) -> None:
        self._begin_draft, self._block_size, self._overlaps = begin, block_size, overlaps
        self._drafted: DraftTokens = {}

    def expects_drafts(self) -> bool:
        return True

    def rests(self, chunks: list[Chunk]) -> bool:
        return False

    def wanted(self, chunks: list[Chunk], limits: Lookahead) -> Lookahead:
        return limits

    def propose(self, chunks: list[Chunk], lookahead: Lookahead) -> DraftTokens:
        stopped = [each for each, _ in chunks if each in self._drafted and each not in lookahead]
        self._catch_up(stopped)
        drawn = self._drafted = {sequence: [] for sequence in lookahead}
        spans = []
        for sequence, count in chunks:
            # The last draft token is not yet in the draft's cache, and may have been accepted.
            first = max(sequence.cached - (sequence in lookahead), 0)
            tokens = sequence.tokens[first : sequence.cached + count]
            spans.append(TokenSpan(sequence, first, tokens))
        if not lookahead:
            self._compute(spans)
            return {}
        for step, sampled in self._draw(spans, lookahead):
            for span, token in zip(step, sampled, strict=True):
                drawn[span.sequence].append(token)
        return {
            sequence: sound
            for sequence, tokens in drawn.items()
            if (sound := [*itertools.takewhile(lambda token: token != NO_TOKEN, tokens)])
        }

    def ended(self, sequences: int, drafts: int, seconds: float) -> None:
        pass

    def _catch_up(self, sequences: list[Sequence]) -> None:
        """Compute the last draft tokens of sequences that now draft none, in a separate step."""
        ends = [(each, each.cached - 1) for each in sequences if each.cached]
        self._compute([TokenSpan(each, at, each.tokens[at : at + 1]) for each, at in ends])

    def _compute(self, spans: list[TokenSpan]) -> None:
        """Fill the cache. Where steps overlap, nothing has to wait for that."""
        if spans:
            _, collect = self._begin(spans, ())
            if not self._overlaps:
                collect()

    def _draw(
        self, spans: list[TokenSpan], lookahead: Lookahead
    ) -> Iterator[tuple[list[TokenSpan], list[int]]]:
        """Each step's drafting spans, and their tokens. Steps overlap, if the worker's can."""
        behind, depth = None, 0
        while spans:
            drawing, collect = self._begin(spans, lookahead)
            if self._overlaps:
                if behind:  # A worker need not hold more than two results.
                    yield behind[0], behind[1]().tokens.tolist()
                behind, following = (drawing, collect), [*range(-1, -1 - len(drawing), -1)]
            else:
                sampled = collect().tokens.tolist()
                yield drawing, sampled
                following = [max(token, 0) for token in sampled]
            depth += 1
            spans = [
                TokenSpan(sequence, first + len(tokens), array("i", [token]))
                for (sequence, first, tokens), token in zip(drawing, following, strict=True)
                if depth < lookahead[sequence]
            ]
        if behind:
            yield behind[0], behind[1]().tokens.tolist()

    def _begin(
        self, spans: list[TokenSpan], drafting: Container[Sequence]
    ) -> tuple[list[TokenSpan], Collect]:
        """Begin a step, which draws for the spans that it returns."""
        batch = batch_of(spans, self._block_size)
        wanted = [index for index, span in enumerate(spans) if span.sequence in drafting]
        plan = greedy_plan(batch, batch.starts[1:][np.array(wanted, np.intp)] - 1)
        drawing = [spans[index] for index in wanted]
        plan.draws["seed"] = np.array([span.sequence.seed for span in drawing], np.uint64)
        plan.draws["position"] = [first + len(tokens) for _, first, tokens in drawing]
        params = [span.sequence.request.resolved.draw_params for span in drawing]
        for name in FILTERS:
            plan.draws[name] = [getattr(each, name) for each in params]
        return drawing, self._begin_draft(plan)
