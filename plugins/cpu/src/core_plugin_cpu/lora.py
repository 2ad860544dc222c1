"""LoRA. Adapters join the products of their layers, so the rest is lowered as the base model is."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from core.plugin import Graph, Input, Linear, Lora, Node, Pick, Weight
from core_plugin_cpu import native
from core_plugin_cpu.builder import Builder
from core_plugin_cpu.updates import Current, as_loaded


@dataclass(frozen=True)
class Adapted:
    """A graph whose linear layers are without their `Lora` nodes."""

    graph: Graph
    ops: dict[Node, Lora]
    """For each linear layer that had one."""
    slots: dict[bool, Node]
    """Each row's slot, in the body and in the head. They come first there."""


def detach_adapters(graph: Graph) -> Adapted:
    """A `Lora` stays a node unless it alone reads a linear layer, and has the usual slots."""
    sources = (_named_input(node.inputs[2]) for node in graph.nodes if isinstance(node.op, Lora))
    if (named := next(filter(None, sources), None)) is None:
        return Adapted(graph, {}, {})
    every = Node(named, (), 1, picked=False)
    slots = {False: every, True: Node(Pick(), (every,), 1, picked=True)}
    moved: dict[Node, Node] = {}
    ops: dict[Node, Lora] = {}
    for node in graph.nodes:
        moved[node] = replace(node, inputs=tuple(moved[source] for source in node.inputs))
        if isinstance(node.op, Lora):
            y, x, slot = node.inputs
            is_own = isinstance(y.op, Linear) and y.inputs == (x,) and graph.users[y] == [node]
            if is_own and _named_input(slot) == named:
                moved[node], ops[moved[y]] = moved[y], node.op
    base = Graph.ending_at(moved[graph.output])
    head = (slots[True], *base.head) if base.head else ()
    return Adapted(Graph((every, *base.body), head), ops, slots)


def _named_input(slot: Node) -> Input | None:
    op = (slot.inputs[0] if isinstance(slot.op, Pick) else slot).op
    return op if isinstance(op, Input) else None


def add_adapters(
    builder: Builder, ops: Sequence[Lora | None], widths: Sequence[int], gated: bool = False
) -> int:
    """The slots of the layers of one product, which have so many outputs."""
    downs = [op.down if op else () for op in ops]
    layers = (native.AdaptedLayer * len(ops))()
    for layer, width, down in zip(layers, widths, downs, strict=True):
        layer.outputs, layer.rank = width, max((weight.shape[0] for weight in down), default=0)
    slots, inputs = max(map(len, downs)), next(filter(None, downs))[0].shape[1]
    adapters = builder.engine.call("cpu_adapters", slots, inputs, gated, layers, len(layers))
    for index, op in enumerate(ops):
        for is_up, weights in enumerate((op.down, op.up) if op else ()):
            for slot, weight in enumerate(weights, 1):
                fill = partial(_fill, builder.engine, (adapters, index, slot, is_up), weight)
                builder.updates.watch([weight], fill)
                if not _is_empty(weight):
                    fill(as_loaded)
    return adapters


def _is_empty(weight: Weight) -> bool:
    return weight == Weight.zeros(weight.name, weight.shape, weight.dtype)


def _fill(engine: native.Engine, place: tuple[int, ...], key: Weight, current: Current) -> None:
    weight = current(key)
    values = weight.view() if weight.dtype == "float32" else weight.read_float32()
    engine.call("cpu_fill_adapter", *place, values.ctypes.data, values.size)
