"""Searches a text for stop strings as it grows, in time linear in the text (Aho-Corasick)."""

from __future__ import annotations

import bisect
import operator
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

SYMBOLS = range(0xD800, 0xE000)
"""Surrogates, which no decoded text holds. Each can stand for one special token."""


@dataclass(slots=True, eq=False)
class State:
    """The longest suffix of the text that begins some stop string."""

    length: int
    candidates: range
    """The stop strings that the suffix begins, as indices in sorted order."""
    fallback: State | None = None
    """The state of the next longest such suffix."""
    match: str | None = None
    """The spelling that the text ends in; of several, the first that the user listed."""
    after: dict[str, State] = field(default_factory=dict)
    """The transitions computed so far, by character."""


class StopStrings:
    """States are made as texts reach them, so thousands of long stop strings cost only a sort.

    Args:
        skipped: The special tokens that are left out of the text, with their names.
    """

    def __init__(self, stops: list[str], skipped: Mapping[int, str]) -> None:
        joined = "\0".join(stops)
        named = {token: name for token, name in skipped.items() if name in joined}
        if len(named) > len(SYMBOLS):
            raise ValueError(f"stop names more than {len(SYMBOLS)} special tokens; name fewer")
        self.symbols = dict(zip(named, map(chr, SYMBOLS), strict=False))
        """What is searched in place of each skipped token that a stop string names."""
        symbol_of = {name: self.symbols[token] for token, name in named.items()}
        names = re.compile("|".join(map(re.escape, sorted(symbol_of, key=len)[::-1])) or "(?!)")
        self.spellings: dict[str, str] = {}
        """Each stop string, by its own text and by that text with symbols for the tokens."""
        for stop in stops:
            self.spellings |= {stop: stop, names.sub(lambda m: symbol_of[m[0]], stop): stop}
        self._places = {spelling: place for place, spelling in enumerate(self.spellings)}
        self._sorted = sorted(self._places)
        self.start = State(0, range(len(self._sorted)))

    def step(self, state: State, character: str) -> State:
        unknown, current = [], state
        while character not in current.after:
            unknown.append(current)
            if current.fallback is None:
                break
            current = current.fallback
        reached = current.after.get(character, self.start)
        for each in reversed(unknown):
            if candidates := self._continued_by(each, character):
                shortest, length = self._sorted[candidates[0]], each.length + 1
                completed = shortest if len(shortest) == length else None
                matches = filter(None, [completed, reached.match])
                match = min(matches, key=self._places.__getitem__, default=None)
                reached = State(length, candidates, reached, match)
            each.after[character] = reached
        return reached

    def shown(self, spelling: str) -> int:
        """How many characters of `spelling` are in the text: all but the symbols."""
        return sum(ord(character) not in SYMBOLS for character in spelling)

    def _continued_by(self, state: State, character: str) -> range:
        ends = state.candidates.start, state.candidates.stop
        key = operator.itemgetter(slice(state.length, state.length + 1))
        return range(
            bisect.bisect_left(self._sorted, character, *ends, key=key),
            bisect.bisect_right(self._sorted, character, *ends, key=key),
        )
