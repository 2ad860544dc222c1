"""Which sequences may guess in a step, and which of their draws count."""

from __future__ import annotations

from typing import Protocol

from core.engine.plan_builder import DraftTokens
from core.engine.request import Sequence
from core.engine.scheduler import Chunk, Scheduler


class Proposer(Protocol):
    def propose(self, chunks: list[Chunk], room: dict[Sequence, int]) -> DraftTokens:
        """Up to `room` tokens for each of some sequences. Called once before every step."""


class Speculator:
    def __init__(self, proposer: Proposer, most: int) -> None:
        self.proposer, self._most = proposer, most
        self.drafted = self.accepted = 0

    def reserve(self, chunks: list[Chunk], scheduler: Scheduler) -> dict[Sequence, int]:
        """How far each sequence may guess, on the tokens, rows and blocks that are left over."""
        settings, room = scheduler.settings, {}
        spare = min(
            settings.max_num_batched_tokens - sum(count for _, count in chunks),
            settings.max_scored_rows - sum(count for each, count in chunks if each.unscored),
        )
        decoding = [each for each, _ in chunks if each.uncomputed == 1 and _may_speculate(each)]
        share = min(self._most, spare // max(len(decoding), 1))
        for sequence in decoding:
            length = len(sequence.tokens)
            count = min(share, sequence.request.max_length - length - 1)
            if count > 0 and scheduler.pool.grow(sequence.blocks, length + count):
                room[sequence] = count
        return room

    def verify(
        self, drafts: DraftTokens, owners: list[Sequence], tokens: list[int]
    ) -> tuple[list[Sequence | None], list[Chunk]]:
        """`owners` without those of the draws that follow a wrong guess; and how many right
        guesses each sequence now has in the cache.
        """
        counted: list[Sequence | None] = [*owners]
        right, row = [], 0
        while row < len(owners):
            drafted = drafts.get(owners[row], ())
            count = next((i for i, t in enumerate(drafted) if t != tokens[row + i]), len(drafted))
            counted[row + count + 1 : row + len(drafted) + 1] = [None] * (len(drafted) - count)
            if count:
                right.append((owners[row], count))
            self.drafted += len(drafted)
            self.accepted += count
            row += len(drafted) + 1
        return counted, right


def _may_speculate(sequence: Sequence) -> bool:
    """A grammar's next mask is known only once its token has been recorded."""
    return sequence.request.resolved.grammar is None and not sequence.unscored
