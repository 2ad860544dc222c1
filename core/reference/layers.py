"""Finds what repeats in a graph, so that a compiler sees each kind of layer once.

A graph has no notion of a layer. `cut` ends a piece after each attention or recurrence, and
`Layers` gives one function to all the pieces that differ only in their tensors.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from core.graph.ops import as_tuple, weight_fields
from core.plugin import Graph, Node, Op, Scale, ScaleColumns, Shape, Weight
from core.reference.attention import in_runs
from core.reference.caches import split_sections
from core.reference.compact import Compact
from core.reference.device_weights import Held
from core.reference.fusion import KernelCall
from core.reference.packed import Packed
from core.reference.program import Forward, Segment, Values

SHORTEST_LAYER, FEWEST_LAYERS = 4, 3
"""For layers with no cache. Shorter or fewer repeats are parts of one, such as its q, k and v."""
MOST_FACTORS = 3
"""A model whose layers are alike has no more: those of its embedding, residuals and logits."""


def with_factors_as_weights(graph: Graph) -> Graph:
    """If each layer is scaled by a number of its own, make those weights, so that layers repeat."""
    if len({node.op for node in graph.nodes if isinstance(node.op, Scale)}) <= MOST_FACTORS:
        return graph
    moved: dict[Node, Node] = {}
    for node in graph.nodes:
        if isinstance(op := node.op, Scale):
            op = ScaleColumns(Weight.from_array("factor", np.full(node.width, op.factor)))
        moved[node] = dataclasses.replace(node, op=op, inputs=tuple(moved[x] for x in node.inputs))
    return Graph(*(tuple(moved[node] for node in nodes) for nodes in (graph.body, graph.head)))


@dataclasses.dataclass(frozen=True)
class Pieces:
    """How a step is cut for `capture`."""

    layers: int = 1
    """How many are joined into one piece, for a device on which each call is costly."""
    apart: bool = False
    """Whether the calls that have a cache are cut off from the others, before any are joined."""

    def __call__(self, calls: list[KernelCall]) -> Iterator[list[KernelCall]]:
        for joined in in_runs(list(cut(calls, self.apart)), self.layers):
            yield [call for piece in joined for call in piece]


def cut(calls: list[KernelCall], apart: bool) -> Iterator[list[KernelCall]]:
    """The calls in pieces, in an order in which they can run.

    A call with a cache waits until its result is needed. So a recurrence and its convolutions make
    one piece, although their projections lie between them.

    With `apart`, those calls are not joined to the stretch before them. That then does not depend
    on the context, and is compiled once for each number of tokens. But the calls double.
    """

    def pieces() -> list[list[KernelCall]]:
        *most, last = _at_repeats(stretch) or [[]]
        return [*most, *filter(None, [last, cached] if apart else [last + cached])]

    stretch: list[KernelCall] = []
    cached: list[KernelCall] = []
    awaited: set[Node] = set()
    for call in calls:
        if call.outputs[0].op.cache:
            cached.append(call)
            awaited.update(call.outputs)
        elif not cached or (awaited.isdisjoint(call.inputs) and not call.outputs[0].picked):
            stretch.append(call)
        else:
            yield from pieces()
            stretch, cached, awaited = [call], [], set()
    yield from pieces()


def _at_repeats(calls: list[KernelCall]) -> list[list[KernelCall]]:
    """Cut a stretch where the same calls follow each other again and again."""
    numbers: dict[Hashable, int] = {}
    kinds = [numbers.setdefault((c.name, _op_form(c.op)), len(numbers)) for c in calls]
    saved = first = size = 0
    for period in range(SHORTEST_LAYER, len(calls) // FEWEST_LAYERS + 1):
        start = 0
        for same, run in itertools.groupby(map(int.__eq__, kinds, kinds[period:])):
            length = len(list(run))
            repeats = length // period if same else 0
            if repeats + 1 >= FEWEST_LAYERS and repeats * period > saved:
                saved, first, size = repeats * period, start, period
            start += length
    if not saved:
        return [calls] if calls else []
    stop = first + saved + size
    layers = [calls[start : start + size] for start in range(first, stop, size)]
    return [*_at_repeats(calls[:first]), *layers, *_at_repeats(calls[stop:])]


class Layers:
    """The functions that a program's segments share."""

    def __init__(self) -> None:
        self._kinds: dict[Hashable, _Kind] = {}
        self._held: dict[Segment, tuple[_Kind, Values]] = {}
        self._bound: dict[Segment, dict[Shape, tuple[Forward, list[int], Values]]] = {}

    def shared(self, segment: Segment, shape: Shape, inputs: Values) -> tuple[Forward, Values]:
        """A function and its arguments, which together do what `segment(*inputs)` does."""
        known = self._bound.setdefault(segment, {})
        if (bound := known.get(shape)) is None:
            kind, held = self._held.get(segment) or self._meet(segment)
            bound = known[shape] = *kind.function(inputs, held), held
        forward, places, held = bound
        return forward, (*[inputs[place] for place in places], *held)

    def _meet(self, segment: Segment) -> tuple[_Kind, Values]:
        tensors = _Tensors()
        fields: Any = segment.tables, segment.caches, segment.weights
        layout = tuple(tuple(tuple(map(tensors.add, each)) for each in field) for field in fields)
        # A call's kernel follows from its name, its op and the layout of its weights.
        key = segment.wiring, tuple(_op_form(call.op) for call in segment.calls), layout
        self._held[segment] = self._kinds.setdefault(key, _Kind(segment, layout)), (*tensors.all,)
        return self._held[segment]


class _Kind:
    """The segments that compute what `first` does, from other tensors in the same `layout`."""

    def __init__(self, first: Segment, layout: Any) -> None:
        self._first, self._layout = first, layout
        self._functions: dict[Hashable, Forward] = {}

    def function(self, inputs: Values, held: Values) -> tuple[Forward, list[int]]:
        """The function for such tensors, and which of `inputs` it takes ahead of `held`.

        It takes only those that it reads, so shapes that differ in the others share it.
        """
        first, (wanted, sections) = self._first, self._first.reads
        places = list(itertools.compress(range(3), wanted))
        start, given, lengths = 3, len(inputs) - len(first.inputs), []
        for index, section in enumerate(split_sections(inputs[3:given], first.markers)):
            start += index < first.markers
            lengths.append(len(section) if index in sections else 0)
            places += range(start, start + lengths[-1])
            start += len(section)
        places += range(given, len(inputs))

        arguments = [*(inputs[place] for place in places), *held]
        ids = [id(x) for x in arguments]  # A tracer takes a tensor that is given twice for one.
        key = *lengths, *((x.shape, x.stride(), x.dtype, ids.index(id(x))) for x in arguments)
        return self._functions.setdefault(key, self._forward(wanted, lengths)), places

    def _forward(self, wanted: list[bool], lengths: list[int]) -> Forward:
        first, layout, count = self._first, self._layout, len(self._first.inputs)

        def forward(*tensors: Tensor) -> Values:
            step: list[Any] = []
            metas, start = [], 0
            for is_read in wanted:
                step.append(tensors[start] if is_read else None)
                start += 1 if is_read else 0
            for length in lengths:
                metas.append(tensors[start : start + length])
                start += length
            given, own = tensors[start : start + count], tensors[start + count :]
            held = [[tuple([_built(x, own) for x in each]) for each in field] for field in layout]
            results = first.compute(step[0], step[1], step[2], metas, given, held)
            return tuple([x.contiguous() for x in results])  # Slices of a merged product are not.

        return forward


class _Tensors:
    """Takes weights apart into a flat list. `_built` puts them together again."""

    def __init__(self) -> None:
        self.all: list[Tensor] = []
        self._places: dict[int, int] = {}

    def add(self, held: Held | Packed | None) -> Hashable:
        """Returns the layout of `held`: all that is known of it, with a place for each tensor."""
        if isinstance(held, Compact):
            return "compact", tuple(map(self.add, held.parts)), held.dtype, held.device
        if isinstance(held, Packed):
            fields = tuple((name, self.add(x)) for name, x in held.tensors.items())
            return "packed", fields, held.encoding, held.columns, held.zero
        if held is None:
            return None
        if id(held) not in self._places:
            self._places[id(held)] = len(self.all)
            self.all.append(held)
        return self._places[id(held)]


def _built(layout: Any, tensors: Sequence[Tensor]) -> Any:
    if layout is None:
        return None
    if isinstance(layout, int):
        return tensors[layout]
    if layout[0] == "compact":
        return Compact([_built(part, tensors) for part in layout[1]], layout[2], layout[3])
    fields: dict[str, Any] = {name: tensors[place] for name, place in layout[1]}
    return Packed(layout[2], layout[3], zero=layout[4], **fields)


def _op_form(op: object) -> object:
    """All of an op but the values of the weights that its kernel is given."""
    if isinstance(op, tuple):
        return tuple(map(_op_form, op))
    if not isinstance(op, Op):
        return op  # A projection, whose kernel holds its weights.
    fields = _attributes(op)
    for name, field in weight_fields(op).items():
        fields[name] = tuple((w.shape, w.dtype, w.encoding) for w in as_tuple(field))
    return type(op), _form(tuple(fields.items()))


def _form(value: object) -> object:
    """Stricter than equality, for which 1 is 1.0, and a dataclass may ignore some of its fields."""
    if isinstance(value, tuple | list):
        return type(value), *map(_form, value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return type(value), _form(tuple(_attributes(value).items()))
    if isinstance(value, float):
        return type(value), value.hex()
    return type(value), value if isinstance(value, Hashable) else id(value)


def _attributes(value: Any) -> dict[str, object]:
    fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return fields | getattr(value, "__dict__", {})
