"""Which replica a request goes to: the one where it would start soonest."""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence

SPAN = 32
"""Prefixes are compared in steps of this many tokens."""
SEQUENCE_COST = 64
"""A sequence that is under way counts as this many prompt tokens still to compute."""
SLACK = 4
"""For a prefix's sake a replica takes half again as many sequences as the idlest, plus this."""


def prefix_keys(tokens: Sequence[int], salt: Hashable) -> list[int]:
    """One for each span, covering all before it. A collision only sends a request astray."""
    spans = (tuple(tokens[end - SPAN : end]) for end in range(SPAN, len(tokens) + 1, SPAN))
    return list(itertools.accumulate(spans, lambda *pair: hash(pair), initial=hash(salt)))[1:]


class Backlog:
    """An estimate of what one replica has to do, and of the prefixes in its cache."""

    def __init__(self, cache_tokens: int) -> None:
        self.work = 0
        """In prompt tokens."""
        self.sequences = 0
        self._room = cache_tokens // SPAN
        self._prefixes: OrderedDict[int, None] = OrderedDict()

    def uncached(self, length: int, keys: list[int]) -> int:
        return length - SPAN * sum(
            1 for _ in itertools.takewhile(self._prefixes.__contains__, keys)
        )

    def remember(self, keys: list[int]) -> None:
        for key in reversed(keys):  # So that a prefix outlives what follows it.
            self._prefixes[key] = None
            self._prefixes.move_to_end(key)
        while len(self._prefixes) > self._room:
            self._prefixes.popitem(last=False)


def choose(backlogs: Mapping[int, Backlog], length: int, keys: list[int]) -> tuple[int, int]:
    """A replica for a prompt, and how many of its tokens that one will have to compute."""
    most = 1.5 * min(each.sequences for each in backlogs.values()) + SLACK
    uncached = {i: b.uncached(length, keys) for i, b in backlogs.items() if b.sequences <= most}
    index = min(uncached, key=lambda index: backlogs[index].work + uncached[index])
    return index, uncached[index]
