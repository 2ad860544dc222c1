"""Prefix-aware load balancing: a request goes to the replica where it would start soonest."""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from core.models.vision.prompt_image import PromptImage

SPAN = 32
"""Prefixes are compared in steps of this many tokens."""
SEQUENCE_COST = 64
"""A running sequence counts as this many tokens of prefill."""
SLACK = 4
"""For a prefix-cache hit, a replica may have 1.5 times the idlest one's sequences, plus this."""


def prefix_keys(
    tokens: Sequence[int], salt: Hashable, images: Sequence[PromptImage] = ()
) -> list[int]:
    """A chained hash for each span of tokens. A collision only misroutes a request."""
    spans: list[Any] = [tuple(tokens[i : i + SPAN]) for i in range(0, len(tokens) - SPAN + 1, SPAN)]
    for image in images:  # All images have the same tokens, so each marks the span where it starts.
        if (index := int(image.positions[0]) // SPAN) < len(spans):
            spans[index] += (image.digest,)
    return list(itertools.accumulate(spans, lambda *pair: hash(pair), initial=hash(salt)))[1:]


class Backlog:
    """An estimate of what one replica has to do, and of the prefixes in its cache."""

    def __init__(self, cache_tokens: int) -> None:
        self.work = 0
        """Outstanding work, in tokens of prefill."""
        self.sequences = 0
        self._max_spans = cache_tokens // SPAN
        self._prefixes: OrderedDict[int, None] = OrderedDict()

    def uncached(self, length: int, keys: list[int]) -> int:
        hits = sum(1 for _ in itertools.takewhile(self._prefixes.__contains__, keys))
        return length - SPAN * hits

    def remember(self, keys: list[int]) -> None:
        for key in reversed(keys):  # Reversed, so that a prompt's end is evicted before its start.
            self._prefixes[key] = None
            self._prefixes.move_to_end(key)
        while len(self._prefixes) > self._max_spans:
            self._prefixes.popitem(last=False)

    def forget_prefixes(self) -> None:
        self._prefixes.clear()


def choose(backlogs: Mapping[int, Backlog], length: int, keys: list[int]) -> tuple[int, int]:
    """Pick a replica for a prompt. Also returns how many tokens it will have to prefill."""
    most = 1.5 * min(each.sequences for each in backlogs.values()) + SLACK
    uncached = {i: b.uncached(length, keys) for i, b in backlogs.items() if b.sequences <= most}
    index = min(uncached, key=lambda index: backlogs[index].work + uncached[index])
    return index, uncached[index]
