"""The graph of each rank, and how to cut new values of a weight as that weight was cut."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from core.graph.nodes import Graph
from core.graph.rewrites import with_weights
from core.graph.sharding import shard
from core.weights.origins import trimmed
from core.weights.weight import Weight, cut

ELEMENTS_AT_ONCE = 1 << 26
"""Bounds the copies that new values take on their way to the ranks."""

Cuts = tuple[tuple[int, range], ...]


class Place(NamedTuple):
    rank: int
    index_in_graph: int
    """In the rank's `Graph.weights`. A weight that is in memory is too large to send as a key."""
    cuts: Cuts


class Shards:
    def __init__(self, graph: Graph, tensor_size: int = 1, pipeline_size: int = 1) -> None:
        self._origins: dict[Weight, tuple[Weight, Cuts]] = {}
        graphs = shard(graph, tensor_size, pipeline_size, self._cut)
        self.graphs = [with_weights(each, trimmed) for each in graphs]

    def divide(self, changes: Mapping[Weight, Weight]) -> Iterator[list[dict[int, Weight]]]:
        """Each rank's part of `changes`, by the place in its graph, in one round or more."""
        parts: list[dict[int, Weight]] = [{} for _ in self.graphs]
        elements = 0
        for old, new in changes.items():
            if elements > ELEMENTS_AT_ONCE:
                yield parts
                parts, elements = [{} for _ in self.graphs], 0
            for rank, index, cuts in self._places.get(old, ()):
                part = new
                for axis, span in cuts:
                    part = cut(part, axis, span)
                parts[rank][index] = trimmed(part)
                elements += part.size
        yield parts

    def _cut(self, weight: Weight, axis: int, span: range) -> Weight:
        part = cut(weight, axis, span)
        whole, earlier = self._origins.get(weight, (weight, ()))
        self._origins.setdefault(part, (whole, (*earlier, (axis, span))))
        return part

    @functools.cached_property
    def _places(self) -> dict[Weight, list[Place]]:
        places: dict[Weight, list[Place]] = {}
        for rank, graph in enumerate(self.graphs):
            for index, weight in enumerate(graph.weights):
                whole, cuts = self._origins.get(weight, (weight, ()))
                places.setdefault(whole, []).append(Place(rank, index, cuts))
        return places
