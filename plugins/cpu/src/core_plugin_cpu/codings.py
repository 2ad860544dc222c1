"""Which matrices are quantised, and how. `csrc/coding.h` has the formats."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from core.plugin import (
    Activation,
    Embed,
    Experts,
    GatedDelta,
    Graph,
    LatentAttention,
    Linear,
    Multiply,
    Node,
    Paged,
    RoutedExperts,
    SsmScan,
    Weight,
)
from core_plugin_cpu import native

SLAB = 256
"""Inputs that may share a scale."""

BITS = {
    "int8": {"vocabulary": 8, "qkv": 8, "down": 8, "other": 8},
    "int4": {"vocabulary": 6, "qkv": 5, "down": 5, "other": 4},
}
"""Bits by the matrix's role. Roles whose errors move the logits most get more bits."""

LEVELS = {
    "MXFP4": (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12),
    "IQ4_NL": (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),
}
"""The only integers that these encodings have, so that each is stored as an index of 4 bits."""


@dataclass(frozen=True)
class Coding:
    """A matrix's quantisation format, as in `api.h`. The default is unquantised."""

    bits: int = 0
    group: int = 0
    rotated: bool = False
    minimums: bool = False
    factored: bool = False
    shared: bool = False
    levels: tuple[int, ...] = ()

    def native(self) -> native.Coding:
        *fields, levels = astuple(self)
        return native.Coding(*fields, bool(levels), levels)


FLOATS = Coding()


def choose_codings(graph: Graph, quantization: str | None) -> dict[Weight, Coding]:
    """The quantisation format of every matrix in the graph."""
    codings = {
        weight: _coding(weight, BITS[quantization][role] if quantization and role else None)
        for weight, role in reversed([*_roles(graph)])  # A tied matrix keeps its first role.
    }
    for op in (node.op for node in graph.nodes if isinstance(node.op, Experts | RoutedExperts)):
        # The experts of a layer are two matrices, and both take the same kind of input.
        matrices = {"other": (op.gate or ()) + op.up, "down": op.down}
        parts = [{codings[weight] for weight in part} for part in matrices.values()]
        if any(len(part) > 1 or FLOATS in part for part in parts):
            for role, part in matrices.items():
                coding = _quantized(BITS[quantization][role]) if quantization else FLOATS
                codings.update(dict.fromkeys(part, coding))
    return codings


def head_matrices(op: LatentAttention) -> tuple[list[Weight], list[Weight]]:
    """Each head's matrix from its query to the latent's width, and from that to its value."""
    keys, values = (
        [weight.rows(head * size, (head + 1) * size) for head in range(op.heads)]
        for weight, size in ((op.key_up, op.key_size), (op.value_up, op.value_size))
    )
    return [weight.transposed() for weight in keys], values


def _roles(graph: Graph) -> Iterator[tuple[Weight, str | None]]:
    """Each matrix's key in `BITS`; None for tables of positions, routers and a scan's gates.

    Those are too small to gain from quantising, and an error in them changes a whole layer.
    """
    fed = {_linear_behind(x): role for node in graph.nodes for x, role in _input_roles(node)}
    heads = [node for node in graph.nodes if node.picked and isinstance(node.op, Linear)][-1:]
    for node in graph.nodes:
        match op := node.op:
            case Embed():
                yield op.table, "vocabulary" if op.by == "token" else None
            case Linear() if node in fed:
                yield op.weight, fed[node]
            case Linear() if node in heads:
                yield op.weight, "vocabulary"
            case Linear():
                narrows = isinstance(node.inputs[0].op, Activation | Multiply)
                yield op.weight, "down" if narrows else "other"
            case Experts() | RoutedExperts():
                yield from ((weight, "other") for weight in (op.gate or ()) + op.up)
                yield from ((weight, "down") for weight in op.down)
            case LatentAttention():
                yield from ((weight, "qkv") for each in head_matrices(op) for weight in each)


def _input_roles(node: Node) -> Iterator[tuple[Node, str | None]]:
    """The inputs of `node` that give a role to the linear layer behind them."""
    match node.op:
        case Experts() | RoutedExperts():
            yield node.inputs[1], None
        case GatedDelta():
            yield from zip(node.inputs, ("qkv", "qkv", "qkv", None, None), strict=True)
        case SsmScan():
            yield from zip(node.inputs, ("qkv", None, "qkv", "qkv"), strict=True)
        case op if isinstance(op.cache, Paged):
            yield from ((source, "qkv") for source in node.inputs)


def _linear_behind(node: Node) -> Node:
    while node.inputs and not isinstance(node.op, Linear):
        node = node.inputs[0]
    return node


def _quantized(bits: int) -> Coding:
    return Coding(bits, SLAB, rotated=True)


def _coding(weight: Weight, wanted: int | None) -> Coding:
    """Keep a checkpoint's own quantisation, unless fewer bits are wanted."""
    given, inputs = weight.encoding, weight.shape[1]
    levels = LEVELS.get(given.name, ()) if given else ()
    if given is None or inputs % 32 or (4 if levels else given.bits) > (wanted or 8):
        return _quantized(wanted) if wanted else FLOATS
    shared = given.has_factors and not given.regrouped and inputs % SLAB == 0
    return Coding(
        given.bits, given.group, False, given.has_minimums, given.has_factors, shared, levels
    )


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
