"""Where a weight's values come from, through any format or rounding."""

from __future__ import annotations

from dataclasses import fields, is_dataclass, replace
from pathlib import Path

from core.weights.in_memory import InMemory
from core.weights.quant.rounded import Rounded
from core.weights.weight import Weight, cut


def files_of(weight: Weight) -> set[Path]:
    """The files that reading it would open. There are none if it is in memory."""
    files, unseen = set(), list[object]([weight._stored.source])
    while unseen:
        value = unseen.pop()
        if isinstance(value, Path):
            files.add(value)
        elif isinstance(value, tuple):
            unseen += value
        elif is_dataclass(value):
            unseen += (getattr(value, field.name) for field in fields(value))
    return files


def trimmed(weight: Weight) -> Weight:
    """An equal weight, whose pickle holds only what it needs of a matrix that it rounds.

    Every other view is pickled so by itself.
    """
    source = weight._stored.source
    if not isinstance(source, Rounded):
        return weight
    floats, (rows, columns) = source.weight, weight._window(source)
    needed = cut(cut(floats, 0, rows), 1, source.whole_groups(columns))._stored
    if not isinstance(needed.source, InMemory):
        return weight
    part = needed.source.part(needed.offset, needed.shape, needed.strides)
    source = replace(source, weight=replace(floats, _stored=replace(floats._stored, source=part)))
    return replace(weight, _stored=replace(weight._stored, source=source))
