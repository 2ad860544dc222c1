"""Tracing a model again over other tensors, which shows the weights that they change.

A family may cut, reorder or combine tensors in any way, so only its own code can tell.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from core.graph import ops
from core.graph.nodes import Graph
from core.models.pooler import Pooler
from core.weights.checkpoint import Checkpoint
from core.weights.stored import Stored
from core.weights.weight import Weight


class Traced(NamedTuple):
    """All that a model makes of its checkpoint."""

    graphs: tuple[Graph, ...]
    pooler: Pooler | None = None


@dataclass(frozen=True)
class Tracing:
    """How a model was traced."""

    checkpoint: Checkpoint
    trace: Callable[[Checkpoint], Traced]
    first: Traced
    """What `trace` gave for `checkpoint`."""
    settings: Mapping[str, Any]
    """config.json, with its defaults."""
    is_tied: bool

    @cached_property
    def weights(self) -> list[Weight]:
        """Those of all graphs, each once, in the same order in every process."""
        return list(dict.fromkeys(each for graph in self.first.graphs for each in graph.weights))

    @cached_property
    def tensors(self) -> dict[str, Stored]:
        """The checkpoint's, or the ones that a dummy checkpoint made up."""
        return self.checkpoint.tensors | self.checkpoint.taken

    @cached_property
    def viewed(self) -> set[str]:
        """The names of the tensors that are weights of a graph."""
        return {weight.name for weight in self.weights} & self.tensors.keys()

    @cached_property
    def read(self) -> set[str]:
        """The names of all the tensors that the model uses."""
        return self.viewed | self.checkpoint.taken.keys()

    def again(
        self, tensors: Mapping[str, Stored], aliases: Mapping[str, str]
    ) -> tuple[list[Weight], Pooler | None]:
        """What takes the place of each of `weights`, with `tensors` in place of the checkpoint's.

        Each key of `aliases` names a copy of the tensor that its value names.
        """
        latest = self.tensors | dict(tensors)
        latest |= {copy: latest[original] for copy, original in aliases.items()}
        faults = self.checkpoint.faults
        traced = self.trace(_Overlay(latest, used=set(latest), faults=faults, aliases=aliases))
        found: dict[Weight, Weight] = {}
        for pair in _pairs(self.first, traced):
            if pair is None or found.setdefault(*pair) != pair[1]:
                raise self._unchangeable(tensors)
        return [found[weight] for weight in self.weights], traced.pooler

    def _unchangeable(self, tensors: Mapping[str, Stored]) -> ValueError:
        names = [name for name in tensors if name not in self.viewed] or list(tensors)
        return ValueError(
            f"The values of {names[0]}{' and its like' * (len(names) > 1)} become part of the "
            "model's structure as it loads, so they cannot change; leave such tensors out, or "
            "save the model and load it anew"
        )


@dataclass(frozen=True, kw_only=True)
class _Overlay(Checkpoint):
    aliases: Mapping[str, str]

    def _take(self, leaf: str, shape: tuple[int, ...]) -> Weight:
        """A copy is equal to its original, so that a model need not compare their values."""
        weight = super()._take(leaf, shape)
        original = self.aliases.get(weight.name)
        return replace(weight, name=original) if original else weight


def _pairs(before: Traced, after: Traced) -> Iterator[tuple[Weight, Weight] | None]:
    """Each weight with its successor, and None wherever anything else differs."""
    old, new = ([n.op for graph in each.graphs for n in graph.nodes] for each in (before, after))
    if len(old) != len(new):
        yield None
    for one, other in zip(old, new, strict=False):
        if one != other and _without_weights(one) != _without_weights(other):
            yield None
        yield from zip(ops.weights_of(one), ops.weights_of(other), strict=False)


def _without_weights(op: ops.Op) -> ops.Op:
    return ops.change_weights(op, lambda each: Weight.zeros("", each.shape), ops.weight_fields(op))
