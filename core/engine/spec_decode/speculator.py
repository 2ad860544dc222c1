"""Which sequences may guess in a step, and which of their draws count."""

from __future__ import annotations

from typing import Protocol

from core.engine.plan_builder import Guesses
from core.engine.request import Sequence
from core.engine.scheduler import Chunk, Scheduler


class Guesser(Protocol):
    def guess(self, chunks: list[Chunk], room: dict[Sequence, int]) -> Guesses:
        """Up to `room` tokens for each of some sequences. Called once before every step."""


class Speculator:
    def __init__(self, guesser: Guesser, most: int) -> None:
        self.guesser, self._most = guesser, most
        self.guessed = self.accepted = 0

    def make_room(self, chunks: list[Chunk], scheduler: Scheduler) -> dict[Sequence, int]:
        """How far each sequence may guess, on the tokens, rows and blocks that are left over."""
        settings, room = scheduler.settings, {}
        spare = min(
            settings.max_num_batched_tokens - sum(count for _, count in chunks),
            settings.max_scored_rows - sum(count for each, count in chunks if each.unscored),
        )
        decoding = [each for each, _ in chunks if each.uncomputed == 1 and _may_guess(each)]
        share = min(self._most, spare // max(len(decoding), 1))
        for sequence in decoding:
            length = len(sequence.tokens)
            count = min(share, sequence.request.max_length - length - 1)
            if count > 0 and scheduler.pool.grow(sequence.blocks, length + count):
                room[sequence] = count
        return room

    def check(
        self, guesses: Guesses, owners: list[Sequence], tokens: list[int]
    ) -> tuple[list[Sequence | None], list[Chunk]]:
        """`owners` without those of the draws that follow a wrong guess; and how many right
        guesses each sequence now has in the cache.
        """
        counted: list[Sequence | None] = [*owners]
        right, row = [], 0
        while row < len(owners):
            guessed = guesses.get(owners[row], ())
            count = next((i for i, t in enumerate(guessed) if t != tokens[row + i]), len(guessed))
            counted[row + count + 1 : row + len(guessed) + 1] = [None] * (len(guessed) - count)
            if count:
                right.append((owners[row], count))
            self.guessed += len(guessed)
            self.accepted += count
            row += len(guessed) + 1
        return counted, right


def _may_guess(sequence: Sequence) -> bool:
    """A grammar's next mask is known only once its token has been recorded."""
    return sequence.request.rules.grammar is None and not sequence.unscored
