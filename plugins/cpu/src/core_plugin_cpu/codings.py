"""Which matrices are quantised, and how. `csrc/coding.h` has the formats."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping
from dataclasses import astuple, dataclass, replace

from core.plugin import (
    Embed,
    Encoding,
    Experts,
    Graph,
    LatentAttention,
    Linear,
    RoutedExperts,
    Weight,
    matrix_roles,
)
from core_plugin_cpu import native

log = logging.getLogger(__name__)

SLAB = 256
"""Inputs that may share a scale."""
SMALLEST_GROUP = 16
STRETCH, SPLIT_STRETCH = 32, 128
"""The most activations that share a scale, if each takes one byte and if each takes two."""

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
    stretch: int = 0
    split: bool = False
    rotated: bool = False
    bounding: bool = False
    minimums: bool = False
    factored: bool = False
    shared: bool = False
    zeros: bool = False
    row_scales: bool = False
    fp8: bool = False
    paired: bool = False
    scale_dtype: str = "float16"
    levels: tuple[int, ...] = ()

    @property
    def integer(self) -> bool:
        """Whether the integer kernels multiply it. They read and write only float32."""
        return bool(self.bits) and not self.fp8

    @property
    def index_bits(self) -> int:
        return 0 if not self.levels else 3 if len(self.levels) <= 8 else 4

    @property
    def stored_bits(self) -> int:
        return self.index_bits or self.bits

    def native(self) -> native.Coding:
        *fields, scale_dtype, levels = astuple(self)
        return native.Coding(*fields, native.FORMATS[scale_dtype], self.index_bits, levels)


FLOATS = Coding()
PAIRED = Coding(paired=True)
FEWEST_PAIRED = 96
"""With fewer inputs, preparing them costs more than pairs save."""
BOUNDS = Coding(6, SLAB, SLAB, rotated=True, bounding=True, scale_dtype="bfloat16")
"""The copy of an output head that screens its rows. With fewer bits, most rows pass."""
BOUNDS_SHARE = 0.2
"""The most that it may add to the size of the checkpoint's matrices."""


def choose_codings(graph: Graph, quantization: str | None, dtype: str) -> dict[Weight, Coding]:
    """The quantisation format of every matrix in the graph."""
    roles = matrix_roles(graph)
    encodings = {weight: weight.encoding for weight in roles}
    for node in graph.nodes:
        if isinstance(op := node.op, LatentAttention):
            for whole, split in (op.key_up, split_keys), (op.value_up, split_values):
                heads = split(op.heads, whole)
                encodings.pop(whole, None)
                encodings |= {head: head.encoding for head in heads}
                roles |= dict.fromkeys(heads, roles[whole])
        elif isinstance(op, Experts | RoutedExperts) and op.gate:
            for pair in zip(op.gate, op.up, strict=True):  # They share each strip.
                encodings |= dict.fromkeys(pair, _common(*(encodings[weight] for weight in pair)))

    codings = {}
    for weight, given in encodings.items():
        wanted = BITS[quantization][role] if quantization and (role := roles[weight]) else None
        kept = given and _kept(given, weight.shape[1], exact=dtype == "float32")
        if kept and kept.stored_bits <= (wanted or 8):
            codings[weight] = kept
        else:
            codings[weight] = rotated(wanted) if wanted else FLOATS
    if lost := [weight for weight in codings if codings[weight] is FLOATS and weight.encoding]:
        log.warning(
            "The cpu plugin holds %d quantised matrices, such as %s, in %s, where they take %.1f "
            "MiB. It keeps only groups that are whole rows or multiples of %d, and only experts "
            "whose gate and up matrices are of one kind",
            *(len(lost), lost[0].name, dtype),
            sum(weight.size for weight in lost) * (4 if dtype == "float32" else 2) / 2**20,
            SMALLEST_GROUP,
        )
    return codings


def paired_matrices(graph: Graph, codings: Mapping[Weight, Coding]) -> dict[Weight, Coding]:
    """An encoder's unquantised layers. A decoder mostly waits for memory, so it would not gain."""
    layers = {node.op.weight for node in graph.nodes if isinstance(node.op, Linear)}
    tables = {node.op.table for node in graph.nodes if isinstance(node.op, Embed)}
    return {
        weight: PAIRED
        for weight in (layers - tables if graph.is_encoder else ())
        if codings[weight] is FLOATS and weight.shape[1] >= FEWEST_PAIRED
    }


def is_screened(head: Weight, codings: Mapping[Weight, Coding], dtype: str) -> bool:
    """Whether a head gets `BOUNDS`, which have under half of the bytes of one in floats."""
    if codings[head] is not FLOATS or dtype not in (head.dtype, "float32"):
        return False
    if dtype != "bfloat16" and not any(coding.bits for coding in codings.values()):
        return False  # Only bfloat16 is compressed, which makes room for the copy.
    bits = sum(w.size * (c.stored_bits or 16) for w, c in codings.items())
    return BOUNDS.bits * head.size <= BOUNDS_SHARE * bits


def split_values(heads: int, whole: Weight) -> list[Weight]:
    """In latent attention, each head's matrix from the latent's width to its value."""
    size = whole.shape[0] // heads
    return [whole.rows(head * size, (head + 1) * size) for head in range(heads)]


def split_keys(heads: int, whole: Weight) -> list[Weight]:
    """Each head's matrix from its query to the latent's width."""
    return [weight.transposed() for weight in split_values(heads, whole)]


def rotated(bits: int) -> Coding:
    return Coding(bits, SLAB, SLAB, rotated=True, scale_dtype="bfloat16")


def _common(a: Encoding | None, b: Encoding | None) -> Encoding | None:
    """An encoding that holds the numbers of both exactly, if there is one."""
    if a is None or b is None or a == b:
        return a and b
    if {a.kind, b.kind} not in ({"int"}, {"fp4"}, {"int", "fp4"}, {"fp8"}):
        return None
    alike = (a.bits, a.levels) == (b.bits, b.levels)
    return replace(
        a if alike else replace(a, kind="int", bits=8, levels=()),
        group=math.gcd(a.group, b.group),
        has_zeros=a.has_zeros or b.has_zeros,
        has_row_scales=a.has_row_scales or b.has_row_scales,
        scale_dtype=a.scale_dtype if a.scale_dtype == b.scale_dtype else "float32",
    )


def _kept(given: Encoding, inputs: int, exact: bool) -> Coding | None:
    """The coding that keeps a checkpoint's own numbers, if there is one."""
    if given.kind in ("gguf", "gguf_low_bit"):
        return Coding(
            *(given.bits, given.group, given.group),
            minimums=given.has_minimums,
            factored=given.has_factors,
            shared=given.has_factors and not given.regrouped and inputs % SLAB == 0,
            row_scales=given.has_row_scales,
            levels=given.levels,
        )
    group = SLAB if given.group == inputs else math.gcd(given.group, SLAB)
    if group < SMALLEST_GROUP:
        return None
    if given.kind == "fp8":
        return Coding(8, group, group, fp8=True, scale_dtype="float32")
    # Activations of one byte would err about as much as weights of one byte do.
    split = exact or given.bits == 8
    return Coding(
        *(given.bits, group, min(group, SPLIT_STRETCH if split and not exact else STRETCH), split),
        zeros=given.has_zeros,
        row_scales=given.has_row_scales,
        scale_dtype=given.scale_dtype,
        levels=given.levels,
    )
