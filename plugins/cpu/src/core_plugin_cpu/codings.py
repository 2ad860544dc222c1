"""Which matrices are quantised, and how. `csrc/coding.h` has the formats."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from core.plugin import Activation, Embed, Experts, Graph, Linear, Multiply, Node, Weight
from core_plugin_cpu import native

SLAB = 256
"""Inputs that may share a scale."""

BITS = {
    "int8": {"vocabulary": 8, "qkv": 8, "down": 8, "other": 8},
    "int4": {"vocabulary": 6, "qkv": 5, "down": 5, "other": 4},
}
"""Bits by the matrix's role. Roles whose errors move the logits most get more bits."""


@dataclass(frozen=True)
class Coding:
    """A matrix's quantisation format, as in `api.h`. The default is unquantised."""

    bits: int = 0
    group: int = 0
    rotated: bool = False
    minimums: bool = False
    factored: bool = False
    shared: bool = False

    def native(self) -> native.Coding:
        return native.Coding(*astuple(self))


FLOATS = Coding()


def choose_codings(graph: Graph, quantization: str | None) -> dict[Weight, Coding]:
    """The quantisation format of every matrix in the graph."""
    codings = {
        weight: _coding(weight, BITS[quantization][role] if quantization and role else None)
        for weight, role in reversed([*_roles(graph)])  # A tied matrix keeps its first role.
    }
    for op in (node.op for node in graph.nodes if isinstance(node.op, Experts)):
        # The experts of a layer are two matrices, and both take the same kind of input.
        parts = [{codings[weight] for weight in part} for part in (op.gate + op.up, op.down)]
        if any(len(part) > 1 or FLOATS in part for part in parts):
            for role, part in ("other", op.gate + op.up), ("down", op.down):
                coding = _quantized(BITS[quantization][role]) if quantization else FLOATS
                codings.update(dict.fromkeys(part, coding))
    return codings


def _roles(graph: Graph) -> Iterator[tuple[Weight, str | None]]:
    """Each matrix's key in `BITS`; None for position tables and routers, too small to quantise."""
    routers = {node.inputs[1] for node in graph.nodes if isinstance(node.op, Experts)}
    qkv = {_linear_behind(source) for node in graph.attentions for source in node.inputs}
    heads = [node for node in graph.nodes if node.picked and isinstance(node.op, Linear)][-1:]
    for node in graph.nodes:
        match op := node.op:
            case Embed():
                yield op.table, "vocabulary" if op.by == "token" else None
            case Linear() if node in routers:
                yield op.weight, None
            case Linear() if node in heads:
                yield op.weight, "vocabulary"
            case Linear() if node in qkv:
                yield op.weight, "qkv"
            case Linear():
                narrows = isinstance(node.inputs[0].op, Activation | Multiply)
                yield op.weight, "down" if narrows else "other"
            case Experts():
                yield from ((weight, "other") for weight in op.gate + op.up)
                yield from ((weight, "down") for weight in op.down)


def _linear_behind(node: Node) -> Node:
    while node.inputs and not isinstance(node.op, Linear):
        node = node.inputs[0]
    return node


def _quantized(bits: int) -> Coding:
    return Coding(bits, SLAB, rotated=True)


def _coding(weight: Weight, wanted: int | None) -> Coding:
    """Keep a checkpoint's own quantisation, unless fewer bits are wanted."""
    given, inputs = weight.encoding, weight.shape[1]
    if given is None or inputs % 32 or given.bits > (wanted or 8):
        return _quantized(wanted) if wanted else FLOATS
    shared = given.has_factors and inputs % SLAB == 0
    return Coding(given.bits, given.group, False, given.has_minimums, given.has_factors, shared)


def given_rows(weight: Weight, coding: Coding) -> NDArray[Any]:
    """The rows of an already quantised weight, in the layout that `cpu_pack` takes."""
    numbers = weight.read_quantized()
    fields: Sequence[NDArray[Any] | None] = (
        *(numbers.integers, numbers.scales, numbers.factors),
        *(numbers.minimums, numbers.minimum_factors),
    )
    for halves in numbers.scales, numbers.minimums:
        if coding.shared and halves is not None:
            slabs = halves.view(np.uint16).reshape(len(halves), -1, SLAB // coding.group)
            if (slabs != slabs[..., :1]).any():
                raise ValueError(
                    f"{weight.name} is cut inside its blocks of {SLAB} columns; "
                    "use another tensor_parallel_size"
                )
    return np.hstack([field.view(np.uint8) for field in fields if field is not None])
