"""The rewrite that gives a model's linear layers slots for LoRA adapters, and filling them."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from core.errors import suggestion
from core.graph import ops
from core.graph.functions import named_input, pick
from core.graph.nodes import Graph, Node
from core.graph.ops.lora import ADAPTER
from core.weights.fused import rows_of_parts
from core.weights.weight import Weight

AS_MODEL = "pass the adapter itself as the model, which merges it"
"""The remedy for whatever slots cannot do."""
HEAD = "lm_head"
PACKED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
"""vLLM's names for layers that it joins."""


class LowRank(NamedTuple):
    """What an adapter adds to a matrix: `up @ down`."""

    down: NDArray[np.float32]
    up: NDArray[np.float32]


class Readable(Protocol):
    def read(self, modules: Collection[str]) -> Mapping[str, LowRank]:
        """The factors for those of `modules` that the adapter changes."""


@dataclass(frozen=True)
class LinearModule:
    """A `torch.nn.Linear`. A graph has a node for each projection that is fused in it."""

    nodes: tuple[Node, ...]
    matrices: tuple[Weight, ...]

    @cached_property
    def rows(self) -> list[NDArray[np.intp]]:
        """For each node, its outputs among the module's."""
        return rows_of_parts(self.matrices)

    @cached_property
    def shape(self) -> tuple[int, int]:
        return 1 + max(int(rows.max()) for rows in self.rows), self.matrices[0].shape[1]


def linear_modules(graph: Graph, targets: Sequence[str] | None = None) -> dict[str, LinearModule]:
    """By their names in the checkpoint. With `targets`, only those whose names end in one."""
    tables = {node.op.table for node in graph.nodes if isinstance(node.op, ops.Embed)}
    found: dict[str, dict[Node, Weight]] = {}
    for node in graph.nodes:
        if isinstance(op := node.op, ops.Linear) and op.weight.name.endswith(".weight"):
            name = HEAD if op.weight in tables else op.weight.name.removesuffix(".weight")
            found.setdefault(name, {})[node] = op.weight
    return {
        name: LinearModule(tuple(found[name]), tuple(found[name].values()))
        for name in (found if targets is None else _targeted(found, targets))
    }


def _targeted(names: Collection[str], targets: Sequence[str]) -> list[str]:
    chosen = set()
    for target in targets:
        ends = tuple(f".{each}" for each in (target, *PACKED.get(target, ())))
        if not (matches := {name for name in names if f".{name}".endswith(ends)}):
            known = sorted({name.rpartition(".")[2] for name in names})
            raise ValueError(
                f"lora_target_modules names {target!r:.100}, but this model's linear layers are "
                f"{', '.join(known)}{suggestion(target, known)}"
            )
        chosen |= matches
    return [name for name in names if name in chosen]


@dataclass(frozen=True)
class AdapterSlots:
    """The weights that hold a graph's adapters."""

    modules: Mapping[str, LinearModule]
    slots: Mapping[Node, ops.Lora]

    def changes(self, adapter: Readable, slot: int) -> dict[Weight, Weight]:
        """New values for all of a slot, counted from 1. They are zeros where `adapter` has none."""
        factors, changes = adapter.read(self.modules), dict[Weight, Weight]()
        for name, module in self.modules.items():
            for node, rows in zip(module.nodes, module.rows, strict=True):
                down, up = self.slots[node].down[slot - 1], self.slots[node].up[slot - 1]
                if (own := factors.get(name)) is None:
                    changes |= {down: down, up: up}
                else:
                    changes |= {down: _filled(down, own.down), up: _filled(up, own.up[rows])}
        return changes


def _filled(slot: Weight, values: NDArray[np.float32]) -> Weight:
    padded = np.zeros(slot.shape, np.float32)
    padded[: values.shape[0], : values.shape[1]] = values
    return Weight.holding(slot.name, padded)


def with_adapter_slots(
    graph: Graph, slots: int, rank: int, targets: Sequence[str] | None = None
) -> tuple[Graph, AdapterSlots]:
    """The graph with a `Lora` after each linear layer among `targets`. Its slots are empty."""
    if any(isinstance(node.op, ops.Transformers) for node in graph.nodes):
        raise ValueError(
            "enable_lora needs one of core's own model families, and this model runs through "
            f"transformers; {AS_MODEL}"
        )
    modules = linear_modules(graph, targets or None)
    empty = {
        node: _empty(f"{name}.{part}", matrix.shape, slots, rank)
        for name, module in modules.items()
        for part, (node, matrix) in enumerate(zip(module.nodes, module.matrices, strict=True))
    }
    slot = named_input(ADAPTER, 1)
    picked_slot = pick(slot)
    moved: dict[Node, Node] = {}
    for node in graph.nodes:
        moved[node] = y = replace(node, inputs=tuple(moved[source] for source in node.inputs))
        if node in empty:
            inputs = y, y.inputs[0], picked_slot if node.picked else slot
            moved[node] = replace(y, op=empty[node], inputs=inputs)
    return Graph.ending_at(moved[graph.output]), AdapterSlots(modules, empty)


def _empty(name: str, shape: tuple[int, ...], slots: int, rank: int) -> ops.Lora:
    (outputs, inputs), numbers = shape, range(1, slots + 1)
    return ops.Lora(
        tuple(Weight.zeros(f"{name}.lora_down.{slot}", (rank, inputs)) for slot in numbers),
        tuple(Weight.zeros(f"{name}.lora_up.{slot}", (outputs, rank)) for slot in numbers),
    )
