"""Reserves cache slots for draft tokens, and verifies the drafts against the sampled tokens."""

from __future__ import annotations

from typing import Protocol

from core.engine.plan_builder import DraftTokens
from core.engine.request import Sequence
from core.engine.scheduler import Chunk, Scheduler


class Proposer(Protocol):
    def propose(self, chunks: list[Chunk], lookahead: dict[Sequence, int]) -> DraftTokens:
        """Up to `lookahead` draft tokens for each sequence. Called once before every step."""


class Speculator:
    def __init__(self, proposer: Proposer, max_drafts: int) -> None:
        self.proposer, self._max_drafts = proposer, max_drafts
        self.drafted = self.accepted = 0

    def reserve(self, chunks: list[Chunk], scheduler: Scheduler) -> dict[Sequence, int]:
        """Each decode's lookahead, out of the tokens, rows and blocks that the step leaves over."""
        settings, lookahead = scheduler.settings, {}
        spare = min(
            settings.max_num_batched_tokens - sum(count for _, count in chunks),
            settings.max_scored_rows - sum(count for each, count in chunks if each.unscored),
        )
        decoding = [each for each, _ in chunks if each.uncomputed == 1 and _may_speculate(each)]
        share = min(self._max_drafts, spare // max(len(decoding), 1))
        for sequence in decoding:
            length = len(sequence.tokens)
            count = min(share, sequence.request.max_length - length - 1)
            if count > 0 and scheduler.cache.grow(sequence.blocks, length + count):
                lookahead[sequence] = count
        return lookahead

    def verify(
        self, drafts: DraftTokens, owners: list[Sequence], tokens: list[int]
    ) -> tuple[list[Sequence | None], list[Chunk]]:
        """Each row's sequence (None after its first rejection), and the accepted counts."""
        verified: list[Sequence | None] = [*owners]
        accepted, row = [], 0
        while row < len(owners):
            drafted = drafts.get(owners[row], ())
            count = next((i for i, t in enumerate(drafted) if t != tokens[row + i]), len(drafted))
            verified[row + count + 1 : row + len(drafted) + 1] = [None] * (len(drafted) - count)
            if count:
                accepted.append((owners[row], count))
            self.drafted += len(drafted)
            self.accepted += count
            row += len(drafted) + 1
        return verified, accepted


def _may_speculate(sequence: Sequence) -> bool:
    """A grammar's next mask is known only once its token has been recorded."""
    return sequence.request.resolved.grammar is None and not sequence.unscored
