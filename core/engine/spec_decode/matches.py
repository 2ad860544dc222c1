"""Finds where a sequence's last tokens came before, and how likely it is to go on as it did."""

from __future__ import annotations

import weakref
from array import array
from dataclasses import dataclass

from core.engine.request import Sequence

LONGEST_RUN = 12
"""Matches of this length or more count as equally good."""
MEMORY = 32
"""About how many outcomes each estimate of an acceptance rate rests on. So few cannot show
that a match fails less than once in so many tokens."""


@dataclass(slots=True)
class Match:
    """The `run` tokens before `source` were the same as those before `end`."""

    source: int
    end: int
    run: int


@dataclass(slots=True)
class Record:
    """A sequence's match, how often its matches were right of late, and how often most are."""

    match: Match | None = None
    right: float = 0.8
    expected: float = 1


class Matcher:
    """Whether a match predicts the next token is seen for free, drafted or not. That gives a
    running estimate of the acceptance rate for each length of match. A sequence that is new, or
    does worse than the others, such as a story among edits, is trusted less.

    There is no index to build for a prompt. A search reads four bytes for each token of the
    context, where attention reads thousands.

    If a sequence ends in a placeholder, the match predicts that token too, and drafts follow it.
    """

    def __init__(self, shortest: int, longest: int) -> None:
        self._shortest, self._longest = shortest, longest
        self._records: weakref.WeakKeyDictionary[Sequence, Record] = weakref.WeakKeyDictionary()
        self._chances = [run / (run + 3) for run in range(LONGEST_RUN + 1)]
        self._outcomes = [4] * (LONGEST_RUN + 1)  # The weight of those first estimates.

    def chances(self, sequence: Sequence, most: int, lowest: float) -> list[float]:
        """The chance that each next token of its match is accepted, down to `lowest`."""
        if (record := self._records.get(sequence)) is None:
            record = self._records[sequence] = Record()
        tokens, unknown = sequence.tokens, sequence.tokens[-1] < 0
        self._follow(record, tokens[:-1] if unknown else tokens)
        if (match := record.match) is None:
            return []
        chances, chance, trust = [], 1.0, min(record.right / record.expected, 1)
        for run in range(match.run, match.run + unknown + most):
            chance *= trust * min(self._chances[min(run, LONGEST_RUN)], 1 - 1 / MEMORY)
            if chance < lowest:
                break
            chances.append(chance)
        return chances[unknown:]

    def following(self, sequence: Sequence, count: int) -> list[int]:
        """What followed the match that `chances` found. At the text's end it repeats, as a loop."""
        match = self._records[sequence].match
        assert match is not None
        tokens, unknown = sequence.tokens, sequence.tokens[-1] < 0
        count += unknown
        loop = tokens[match.source : min(match.source + count, len(tokens) - unknown)].tolist()
        return (loop * count)[unknown:count]

    def _follow(self, record: Record, tokens: array[int]) -> None:
        """Keep the match if it has held since the last look, or else find a new one."""
        match, kept = record.match, 1 - 1 / MEMORY
        while match and match.end < len(tokens):
            right, run = tokens[match.source] == tokens[match.end], min(match.run, LONGEST_RUN)
            record.right = record.right * kept + right
            record.expected = record.expected * kept + self._chances[run]
            self._outcomes[run] = min(self._outcomes[run] + 1, MEMORY)
            self._chances[run] += (right - self._chances[run]) / self._outcomes[run]
            match = Match(match.source + 1, match.end + 1, match.run + 1) if right else None
        record.match = match or self._search(tokens)

    def _search(self, tokens: array[int]) -> Match | None:
        """The latest earlier occurrence of the longest suffix that has one."""
        data, size, end = tokens.tobytes(), tokens.itemsize, len(tokens)
        match, stop = None, len(data) - size
        for run in range(self._shortest, min(self._longest, end - 1) + 1):
            ending = data[-run * size :]
            while (start := data.rfind(ending, 0, stop)) > 0 and start % size:
                stop = start + len(ending) - 1  # It began inside a token.
            if start < 0:
                break
            stop = start + len(ending)
            match = Match(stop // size, end, run)
        return match
