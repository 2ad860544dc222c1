"""Lends cache slots to draft tokens, and verifies the drafts against the sampled tokens."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Protocol

from core.engine.kv_cache import KvCacheManager
from core.engine.plan_builder import DraftTokens
from core.engine.request import Sequence
from core.engine.scheduler import Chunk, Scheduler

Lookahead = dict[Sequence, int]
"""A number of draft tokens for each sequence."""


class Proposer(Protocol):
    """From `rests` on, its methods are called in this order, in every step.

    Where steps overlap, the next may be proposed before one has `ended`.
    """

    reads_tokens: bool
    """If false, it can draft for a sequence whose last token is a placeholder."""

    def expects_drafts(self) -> bool:
        """Whether the next step's drafts are worth more than beginning it with placeholders."""

    def rests(self, chunks: list[Chunk]) -> bool:
        """Whether the step is to be a plain one. If so, the other methods are not called."""

    def wanted(self, chunks: list[Chunk], limits: Lookahead) -> Lookahead:
        """For how many draft tokens it wants cache slots, within `limits`."""

    def propose(self, chunks: list[Chunk], lookahead: Lookahead) -> DraftTokens:
        """Up to `lookahead` draft tokens for each sequence, just before the step runs."""

    def ended(self, sequences: int, drafts: int, seconds: float) -> None:
        """The step has run, with so many sequences and draft tokens."""


class Speculator:
    """Between steps, sequences hold the same blocks as they would in plain decoding."""

    def __init__(self, proposer: Proposer, max_drafts: int) -> None:
        self.proposer, self._max_drafts = proposer, max_drafts
        self.drafts = self.drafted = self.accepted = 0
        self.accepted_at = [0] * max_drafts
        """How often the token at each position of a draft was accepted."""
        self._borrowers: Lookahead = {}

    def waits_for(self, owners: Iterable[Sequence | None]) -> bool:
        """Whether the next step had better begin only once these sequences have sampled."""
        return self.proposer.expects_drafts() and any(
            each and not each.finish_reason and _may_speculate(each) for each in owners
        )

    def reserve(self, chunks: list[Chunk], scheduler: Scheduler) -> Lookahead | None:
        """Each decode's lookahead, out of the tokens, rows and blocks that the step leaves over."""
        self._borrowers = {}
        if self.proposer.rests(chunks):
            return None
        settings = scheduler.settings
        spare = min(
            settings.max_num_batched_tokens - sum(count for _, count in chunks),
            settings.max_scored_rows - sum(count for each, count in chunks if each.unscored),
        )
        decoding = [each for each, _ in chunks if each.uncomputed == 1 and _may_speculate(each)]
        share = min(self._max_drafts, spare // max(len(decoding), 1))
        limits = {
            each: count
            for each in decoding
            if (count := min(share, each.request.max_length - len(each.tokens) - 1)) > 0
        }
        self._borrowers = self.proposer.wanted(chunks, limits)
        for sequence, count in [*self._borrowers.items()]:
            if not scheduler.cache.grow(sequence.blocks, len(sequence.tokens) + count):
                scheduler.cache.shrink(sequence.blocks, len(sequence.tokens))
                del self._borrowers[sequence]
        return self._borrowers

    def release(self, cache: KvCacheManager) -> None:
        """Give back the blocks that no accepted token has come to need."""
        for sequence in self._borrowers:
            cache.shrink(sequence.blocks, len(sequence.tokens))
        self._borrowers = {}

    def verify(
        self, drafts: DraftTokens, owners: Iterable[Sequence | None], tokens: list[int]
    ) -> list[Sequence | None]:
        """Each row's sequence, or None after its first rejection."""
        verified, row = [*owners], 0
        while row < len(verified):
            drafted = drafts.get(owner, ()) if (owner := verified[row]) else ()
            count = next((i for i, t in enumerate(drafted) if t != tokens[row + i]), len(drafted))
            verified[row + count + 1 : row + len(drafted) + 1] = [None] * (len(drafted) - count)
            self.drafted += len(drafted)
            self.accepted += count
            self.drafts += bool(drafted)
            for position in range(count):
                self.accepted_at[position] += 1
            row += len(drafted) + 1
        return verified


def _may_speculate(sequence: Sequence) -> bool:
    """A grammar's next mask is known only once its token has been recorded."""
    return sequence.request.resolved.grammar is None and not sequence.unscored
