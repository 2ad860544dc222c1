"""What native memory was made from which weights, so that it can be made again from new values."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from core.plugin import Weight

Current = Callable[[Weight], Weight]
"""Gives the latest values of one of the graph's weights."""
Write = Callable[[Current], object]
Split = Callable[[Weight], Sequence[Weight]]


def as_loaded(weight: Weight) -> Weight:
    return weight


class Updates:
    def __init__(self) -> None:
        self._writes: dict[Weight, list[Write]] = defaultdict(list)
        self._splits: dict[Weight, list[Split]] = defaultdict(list)
        self._latest: dict[Weight, Weight] = {}
        """Only for weights that are written together with others, as gate and up are."""

    def watch(self, weights: Iterable[Weight], write: Write) -> None:
        """Call `write` whenever some of `weights` change."""
        sources = set(weights)
        for weight in sources:
            self._writes[weight].append(write)
            if len(sources) > 1:
                self._latest[weight] = weight

    def split(self, whole: Weight, split: Split) -> Sequence[Weight]:
        """`split(whole)`, which then change whenever `whole` does."""
        self._splits[whole].append(split)
        return split(whole)

    def apply(self, given: Mapping[Weight, Weight]) -> None:
        changes = dict(given)
        for old, new in given.items():
            if old not in self._writes and old not in self._splits:
                raise ValueError(f"{old} is not a weight of the graph that was loaded")
            if (new.shape, new.encoding) != (old.shape, old.encoding):
                raise ValueError(f"{new} does not have the shape and the encoding of {old}")
            for split in self._splits.get(old, ()):
                changes.update(zip(split(old), split(new), strict=True))
        self._latest |= {old: new for old, new in changes.items() if old in self._latest}
        for write in dict.fromkeys(write for old in changes for write in self._writes.get(old, ())):
            write(lambda weight: changes.get(weight) or self._latest[weight])
