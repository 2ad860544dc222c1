"""The inner loop of every matmul, for a matrix of floats or a packed one.

Packed weights are expanded in registers, to the very values of `core.reference.unpack`, and meet
the activations in the model's dtype. They are converted by their bits, so the GPU needs no FP8 or
FP4 type.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from core.reference import Packed
from core_gpu_kernels.kernels.functions import e4m3_over_256
from core_gpu_kernels.tuning import SMALLEST_DOT, Tile, padded

DOUBLED_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


class Field(NamedTuple):
    """A tensor with so many entries for each row of a matrix."""

    start: Any = None
    COUNT: Any = tl.constexpr(0)


class Matrix(NamedTuple):
    """A kernel's argument for a `Packed`, whose fields it has, or for floats, which are `codes`."""

    INPUTS: Any
    OUTPUTS: Any
    DEPTH: Any
    """The inputs that are multiplied at a time: the K side of a tile."""
    codes: Field
    NUMBERS: Any = tl.constexpr("float")
    ZERO: Any = tl.constexpr(0)
    HIGH_BITS: Any = tl.constexpr(0)
    high_bits: Field = Field()
    scales: Field = Field()
    zeros: Field = Field()
    factors: Field = Field()
    minimums: Field = Field()
    minimum_factors: Field = Field()
    row_scales: Field = Field()
    levels: Field = Field()
    # A constant comes last: in a loop, Triton 3.6 forgets those of any tuple that follows it.
    RUN: Any = tl.constexpr(0)
    """The inputs of a tile that are sure to be in one group."""


def fit(tile: Tile, depth: int, x: Tensor, weight: Tensor | Packed) -> tuple[Tile, Matrix]:
    """A tile that is cut down for a weight of [..., outputs, inputs], and that as an argument."""
    outputs, inputs = weight.shape[-2:]
    if x.element_size() > 2:  # Without matrix units, operands pass through registers.
        tile = tile._replace(rows=max(tile.rows // 2, SMALLEST_DOT), stages=min(tile.stages, 2))
        depth //= 4
    tile = tile._replace(columns=max(min(tile.columns, padded(outputs)), SMALLEST_DOT))
    tensors = weight.tensors if isinstance(weight, Packed) else {"codes": weight}
    stored = tensors["codes"].shape[-1]
    if stored < inputs and tile.rows > depth:  # A byte makes two operands, which would spill.
        depth //= 2
    depth = max(min(depth, padded(stored)), SMALLEST_DOT)
    constants: dict[str, Any] = {"INPUTS": inputs, "OUTPUTS": outputs, "DEPTH": depth}
    if isinstance(weight, Packed):
        encoding = weight.encoding
        numbers = "e4m3" if encoding.kind == "fp8" else "level" if encoding.levels else "integer"
        constants |= {
            "NUMBERS": "e2m1" if encoding.levels == DOUBLED_E2M1 else numbers,
            "ZERO": weight.zero,
            "HIGH_BITS": 0 if weight.high_bits is None else encoding.bits - 4,
            "RUN": depth if encoding.group == inputs else math.gcd(depth, encoding.group, stored),
        }
    fields = {name: Field(each, tl.constexpr(each.shape[-1])) for name, each in tensors.items()}
    arguments: dict[str, Any] = {name: tl.constexpr(each) for name, each in constants.items()}
    return tile, Matrix(**arguments, **fields)


@triton.jit
def product(x, real, weight, row, inside):
    """Rows that start at the pointers `x`, [rows, 1], times the weight's `row`s, [1, columns]."""
    STORED: tl.constexpr = weight.codes.COUNT
    across, down = tl.arange(0, weight.DEPTH)[None, :], tl.arange(0, weight.DEPTH)[:, None]
    left, right = x + across, weight.codes.start + row * STORED + down
    total = tl.full((x.shape[0], row.shape[1]), 0, tl.float32)
    for done in range(0, STORED, weight.DEPTH):
        codes = tl.load(right + done, inside & (down < STORED - done), 0)
        a = tl.load(left + done, real & (across < STORED - done), 0.0)
        if weight.NUMBERS == "float":
            b = codes
        elif weight.INPUTS == STORED:
            b = expand(weight, codes, row, inside, done).to(a.dtype)
        else:  # Each byte has an input of the row's first half, and one of its second.
            b = expand(weight, codes & 15, row, inside, done).to(a.dtype)
            total = tl.dot(a, b, total, input_precision="ieee")
            a = tl.load(left + STORED + done, real & (across < weight.INPUTS - STORED - done), 0.0)
            b = expand(weight, codes >> 4, row, inside, STORED + done).to(a.dtype)
        total = tl.dot(a, b, total, input_precision="ieee")
    return total


@triton.jit
def expand(weight, codes, row, inside, first):
    """In float32, for the tile of inputs from `first` on. Tiles may be stacked on a first axis."""
    codes = codes.to(tl.int32)
    if weight.HIGH_BITS:
        BYTES: tl.constexpr = weight.high_bits.COUNT
        column = first + tl.arange(0, weight.DEPTH)[:, None]
        high = tl.load(weight.high_bits.start + row * BYTES + column % BYTES, inside, 0)
        shift = tl.minimum(column // BYTES * weight.HIGH_BITS, 8)
        codes += (high.to(tl.int32) >> shift & 2**weight.HIGH_BITS - 1) << 4

    scales = _by_run(weight, weight.scales, row, inside, first)
    if weight.factors.COUNT:
        scales *= _by_run(weight, weight.factors, row, inside, first)
    if weight.row_scales.COUNT:
        scales *= tl.load(weight.row_scales.start + row, inside, 0.0)
    if weight.NUMBERS == "e4m3":
        values = e4m3_over_256(codes).to(tl.float32) * 256
    elif weight.NUMBERS == "e2m1":  # As a float16, the same fields are 2**-14 of the number.
        bits = ((codes & 8) << 12 | (codes & 7) << 9).to(tl.uint16)
        values = bits.to(tl.float16, bitcast=True).to(tl.float32) * 32768
    elif weight.NUMBERS == "level":
        values = tl.load(weight.levels.start + codes)
    else:  # The last bit of 2**23 is worth 1. A GPU's own conversion is several times slower.
        values = (codes | 0x4B000000).to(tl.float32, bitcast=True)
        if weight.zeros.COUNT:
            values -= _spread(weight, 8388608 + _by_run(weight, weight.zeros, row, inside, first))
        else:
            values -= 8388608 + weight.ZERO
    values *= _spread(weight, scales)
    if weight.minimums.COUNT:
        minimums = _by_run(weight, weight.minimums, row, inside, first)
        if weight.minimum_factors.COUNT:
            minimums *= _by_run(weight, weight.minimum_factors, row, inside, first)
        values += _spread(weight, minimums)
    return values


@triton.jit
def _by_run(weight, field, row, inside, first):
    column = first + tl.arange(0, weight.DEPTH // weight.RUN)[:, None] * weight.RUN
    place = field.start + row * field.COUNT + column // (weight.INPUTS // field.COUNT)
    return tl.load(place, inside & (column < weight.INPUTS), 0).to(tl.float32)


@triton.jit
def _spread(weight, runs):
    if weight.RUN < weight.DEPTH:
        if len(runs.shape) == 2:
            each = tl.broadcast_to(runs[:, None, :], runs.shape[0], weight.RUN, runs.shape[1])
            runs = tl.reshape(each, weight.DEPTH, runs.shape[1])
        else:
            each = runs[:, :, None, :]
            each = tl.broadcast_to(each, runs.shape[0], runs.shape[1], weight.RUN, runs.shape[2])
            runs = tl.reshape(each, runs.shape[0], weight.DEPTH, runs.shape[2])
    return runs
