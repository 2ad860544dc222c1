"""N-gram drafting (prompt lookup): propose what followed the last match of a sequence's end."""

from __future__ import annotations

import weakref
from array import array
from dataclasses import dataclass

from core.engine.plan_builder import DraftTokens
from core.engine.request import Sequence
from core.engine.scheduler import Chunk

LONGEST_RUN = 12
"""Matches of this length or more count as equally good."""
MEMORY = 32
"""About how many outcomes each estimate of an acceptance rate rests on."""
MARGIN = 2.0
"""How much better than break-even a draft token must look."""


@dataclass(slots=True)
class Match:
    """The `run` tokens before `source` were the same as those before `end`."""

    source: int
    end: int
    run: int


class NgramProposer:
    """Drafts only as many tokens as are likely to pay for themselves.

    Whether a match predicts the next token is seen for free, drafted or not. That gives a running
    estimate of the acceptance rate for each length of match.

    Args:
        overhead: The fixed cost of a step, measured in tokens.
    """

    def __init__(self, shortest: int, longest: int, overhead: float) -> None:
        self._shortest, self._longest, self._overhead = shortest, longest, overhead
        self._matches: weakref.WeakKeyDictionary[Sequence, Match] = weakref.WeakKeyDictionary()
        self._chances = [run / (run + 4) for run in range(LONGEST_RUN + 1)]
        self._outcomes = [4] * (LONGEST_RUN + 1)  # The weight of those first estimates.

    def propose(self, chunks: list[Chunk], lookahead: dict[Sequence, int]) -> DraftTokens:
        # A draft token costs one token's time, and if accepted saves a step's cost per token.
        cost = self._overhead + sum(count for _, count in chunks)
        gain, drafts = float(len(chunks)), {}
        for sequence, most in lookahead.items():
            if (match := self._follow(sequence)) is None:
                continue
            count, chance = 0, 1.0
            while count < most:
                chance *= self._chances[min(match.run + count, LONGEST_RUN)]
                if chance < min(MARGIN * gain / cost, (1 + gain / cost) / 2):
                    break
                count, cost, gain = count + 1, cost + 1, gain + chance
            if count:  # A draft that reaches the end of the text repeats, as a loop would.
                following = sequence.tokens[match.source : match.source + count].tolist()
                drafts[sequence] = (following * count)[:count]
        return drafts

    def _follow(self, sequence: Sequence) -> Match | None:
        """The match that has held since the last step, or else a new one."""
        tokens, match = sequence.tokens, self._matches.pop(sequence, None)
        while match and match.end < len(tokens):
            right, run = tokens[match.source] == tokens[match.end], min(match.run, LONGEST_RUN)
            self._outcomes[run] = min(self._outcomes[run] + 1, MEMORY)
            self._chances[run] += (right - self._chances[run]) / self._outcomes[run]
            match = Match(match.source + 1, match.end + 1, match.run + 1) if right else None
        if match := match or self._search(tokens):
            self._matches[sequence] = match
        return match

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
