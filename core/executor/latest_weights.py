"""Follows a model's weights from the graph that was traced to the one that its worker loaded."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from core.config import EngineConfig
from core.executor.lowering import simplify
from core.executor.quantization import WeightForms
from core.graph import ops
from core.graph.nodes import Graph
from core.graph.rewrites import with_weights
from core.plugin import Capabilities, Weight
from core.weights.digests import stamp
from core.weights.origins import files_of

Changes = Mapping[Weight, Weight]


class LatestWeights:
    """The current value of each weight. Changes are keyed by the weights of the traced `graph`."""

    def __init__(self, graph: Graph, capabilities: Capabilities, config: EngineConfig) -> None:
        self._graph, self._capabilities, self._config = graph, capabilities, config
        weights = graph.weights
        shared = Counter(weight.name for weight in weights)
        # Equal weights are stored once, so two that got the same values need different names.
        self._names = {
            weight: weight.name if shared[weight.name] == 1 else f"{weight.name}[{index}]"
            for index, weight in enumerate(weights)
        }
        self._stamps = {path: _stamp(path) for path in set().union(*map(files_of, weights))}
        self.updated: Changes = {}
        """The weights that no longer have their first values."""
        self._loaded: Changes = {}
        """`updated`, as it was when the worker loaded its graph."""
        self._lowered: tuple[Graph, WeightForms, set[Weight]] | None = None

    def update(self, changes: Changes) -> None:
        """Record those of `changes` that belong to this model."""
        updated = dict(self.updated)
        for old, new in self._own(changes).items():
            if new == old:
                updated.pop(old, None)
            else:
                updated[old] = replace(new, name=self._names[old])
        self.updated = updated

    def check_neighbours(self, changes: Changes) -> None:
        """A worker may read again what it packed with a changed weight. Adapters lie apart."""
        if any(map(files_of, self._own(changes))):
            self.check_files()

    def check_files(self) -> None:
        """Raise unless the latest value of every weight can still be read."""
        if not (stale := {path for path, known in self._stamps.items() if _stamp(path) != known}):
            return
        for weight in self._names:
            if paths := files_of(self.updated.get(weight, weight)) & stale:
                raise ValueError(
                    f"{min(paths)} has been changed or removed since the model was loaded, so "
                    f"{weight.name} cannot be read from it again; pass every tensor to "
                    "update_weights, or start again"
                )

    def unloaded(self) -> None:
        """Let go of the values that only the closed worker still had."""
        self._loaded, self._lowered = {}, None

    def graph_to_load(self) -> Graph:
        """The graph for a new worker, which later changes are then relative to."""
        self._loaded, self._lowered = self.updated, None
        simple, forms, _ = self._lowering()
        return with_weights(simple, lambda weight: forms(weight, weight))

    def for_worker(self, changes: Changes, before: Changes) -> Changes | None:
        """Recorded `changes` as the worker must get them, or None if it needs another graph.

        `before` is what `updated` was without them.
        """
        own = [w for w in self._own(changes) if before.get(w) != self.updated.get(w)]
        if not own:
            return {}
        simple, forms, decomposed = self._lowering()
        pairs: Changes | None = {self._loaded.get(w, w): self.updated.get(w, w) for w in own}
        if not decomposed.isdisjoint(own):
            pairs = _differences(simple, self._simplified(before), self._simplified(self.updated))
        if pairs is None:
            return None
        formed = {forms(old, old): forms(old, new) for old, new in pairs.items()}
        return formed if all(old.encoding == new.encoding for old, new in formed.items()) else None

    def _own(self, changes: Changes) -> Changes:
        return {old: new for old, new in changes.items() if old in self._names}

    def _simplified(self, values: Changes) -> Graph:
        graph = with_weights(self._graph, lambda weight: values.get(weight, weight))
        return simplify(graph, self._capabilities)

    def _lowering(self) -> tuple[Graph, WeightForms, set[Weight]]:
        """The loaded graph before rounding, the rounding, and the weights of decomposed ops."""
        if self._lowered is None:
            simple = self._simplified(self._loaded)
            decomposed = {
                weight
                for node in self._graph.nodes
                if node.op.decompose and node.op.name not in self._capabilities.ops
                for weight in ops.weights_of(node.op)
            }
            forms = WeightForms(simple, self._capabilities, self._config)
            self._lowered = simple, forms, decomposed
        return self._lowered


def _stamp(path: Path) -> object:
    return stamp(path) if path.exists() else None


def _differences(loaded: Graph, before: Graph, after: Graph) -> Changes | None:
    """The weights that differ between `before` and `after`, keyed by those of `loaded`.

    A decomposition may compute anything from an op's weights. None if more than weights differ.
    """
    if not len(loaded.nodes) == len(before.nodes) == len(after.nodes):
        return None
    values: dict[Weight, Weight] = {}
    changed = set()
    for nodes in zip(loaded.nodes, before.nodes, after.nodes, strict=True):
        first, _, last = (node.op for node in nodes)
        for key, old, new in zip(*(ops.weights_of(node.op) for node in nodes), strict=False):
            if values.setdefault(key, new).shape != key.shape:
                return None
            if old != new:
                changed.add(key)
        if ops.change_weights(first, lambda w: values.get(w, w), ops.weight_fields(first)) != last:
            return None
    return {key: values[key] for key in changed}
