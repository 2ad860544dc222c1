"""The product of a few rows with a matrix, with the sum and the norm before it.

Such a product is bound by reading the matrix, so every processor needs a tile of it, however narrow
that makes them. A narrow tile would leave one warp with one long chain of multiplications. So each
warp takes a slice of the inputs, and their sums are added in a fixed order at the end.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from core.plugin import LayerNorm, RmsNorm
from core.reference import Packed
from core_gpu_kernels.kernels.chaining import LINE, chained, follow, prefetch
from core_gpu_kernels.kernels.matrices import Matrix, expand, fit
from core_gpu_kernels.tuning import FEW_ROWS, SMALLEST_DOT, Tuning, padded, tiles

ROWS = tl.constexpr(FEW_ROWS)
PREFETCHED = tl.constexpr(32 << 10)
"""The bytes of its tile that a program asks for while the earlier kernel ends."""
FULL = 0.9
"""The share of the processors that will do: 128 programs fill 132."""
BUFFERED = 80 << 10
"""The shared memory for a program's loads in flight. On Hopper, two kernels' fit together."""


class Source(NamedTuple):
    """The rows to multiply: `x` or its `picked` rows, plus any `addend`, after any norm."""

    x: Any
    x_stride: Any
    picked: Any = None
    addend: Any = None
    addend_stride: Any = 0
    total: Any = None
    """Receives the sum."""
    gain: Any = None
    shift: Any = None
    """Makes it a layer norm."""
    EPS: Any = tl.constexpr(0.0)
    OFFSET: Any = tl.constexpr(0.0)


def source_of(
    x: Tensor,
    picked: Tensor | None,
    addend: Tensor | None,
    norm: RmsNorm | LayerNorm | None,
    gain: Tensor | None = None,
    shift: Tensor | None = None,
) -> Source:
    source = Source(x, x.stride(0), picked, gain=gain, shift=shift)
    if addend is not None:
        total = x.new_empty(x.shape)
        source = source._replace(addend=addend, addend_stride=addend.stride(0), total=total)
    if norm:
        offset = float(norm.offset) if isinstance(norm, RmsNorm) else 0.0
        source = source._replace(EPS=tl.constexpr(float(norm.eps)), OFFSET=tl.constexpr(offset))
    return source


def fit_short(
    tuning: Tuning, source: Source, weight: Tensor | Packed, outputs: int
) -> tuple[int, Matrix, dict[str, Any]]:
    """The columns of a tile, for so many `outputs`; the weight as an argument; and the keywords."""
    # Expanding weights takes registers and time, so two smaller programs share a processor.
    tile, sharing = tuning.product_for(FEW_ROWS), 2 if isinstance(weight, Packed) else 1
    terms = 1 if source.addend is None else 2
    # With two stages there are no asynchronous copies, and the next tile waits in registers.
    is_tight = sharing > 1 or terms > 1 or tile.stages == 2
    widest = tile.columns // 2 if is_tight else tile.columns
    columns = max(min(widest, padded(outputs)), SMALLEST_DOT)
    while columns > SMALLEST_DOT and tiles(outputs, columns) < FULL * sharing * tuning.processors:
        columns //= 2
    tile, matrix = fit(tile, tuning.depth // sharing, source.x, weight)
    if tile.stages > 2:  # The GPU copies asynchronously, and a narrow tile needs more in flight.
        codes = matrix.codes.start
        halves = tiles(weight.shape[1], codes.shape[1])
        inputs = halves * FEW_ROWS * source.x.element_size() * terms
        weights = columns * (codes.element_size() + halves * bool(matrix.HIGH_BITS.value))
        buffers = BUFFERED // sharing // ((inputs + weights) * tile.warps * matrix.DEPTH.value)
        tile = tile._replace(stages=1 + min(max(buffers, 2), 5))
    return columns, matrix, {"SLICES": tile.warps, **tile.options, **chained(tuning)}


@triton.jit
def short_product(
    source, count, weight, bias, row, inside, SLICES: tl.constexpr, CHAINED: tl.constexpr
):
    """`count` rows times the weight's `row`s, as [ROWS, columns] in the rows' dtype.

    It follows the earlier kernel, so a caller touches no memory before it.
    """
    INPUTS: tl.constexpr = weight.INPUTS
    STORED: tl.constexpr = weight.codes.COUNT
    STRIDE: tl.constexpr = SLICES * weight.DEPTH
    dtype: tl.constexpr = source.x.dtype.element_ty
    row = row.to(tl.int64)
    if CHAINED:
        APART: tl.constexpr = LINE * 8 // weight.codes.start.dtype.element_ty.primitive_bitwidth
        line = tl.minimum(tl.arange(0, PREFETCHED // LINE // row.shape[0]) * APART, STORED - 1)
        prefetch(weight.codes.start + tl.where(inside, row, 0)[:, None] * STORED + line[None, :])
    follow(CHAINED)

    token = tl.arange(0, ROWS)
    real = (token < count)[None, :, None]
    if source.picked is not None:
        token = tl.load(source.picked + token, token < count, 0)
    token = token.to(tl.int64)[None, :, None]
    first = tl.arange(0, SLICES)[:, None, None] * weight.DEPTH
    across = first + tl.arange(0, weight.DEPTH)[None, None, :]
    down = first + tl.arange(0, weight.DEPTH)[None, :, None]
    # An RMS norm's factor can wait for the end, which saves a pass, unless float16 would overflow.
    LATE: tl.constexpr = source.gain is not None and source.shift is None and dtype != tl.float16
    mean, factor = 0.0, 1.0
    if source.gain is not None and not LATE:
        if source.shift is not None:
            mean = _mean(source, token, across, real, mean, INPUTS, False)
        factor = tl.rsqrt(_mean(source, token, across, real, mean, INPUTS, True) + source.EPS)

    rows, wanted = row[None, None, :], inside[None, None, :]
    sums = tl.full((SLICES, ROWS, row.shape[0]), 0, tl.float32)
    squares = tl.full((SLICES, ROWS, weight.DEPTH), 0, tl.float32)
    for done in range(0, STORED, STRIDE):
        place = weight.codes.start + rows * STORED + down + done
        codes = tl.load(place, wanted & (down < STORED - done), 0)
        # A byte may have an input of the row's first half, and one of its second.
        for half in tl.static_range(1 if INPUTS == STORED else 2):
            column = half * STORED + done + across
            within = (across < STORED - done) & (column < INPUTS)
            a = _load(source, token, column, real & within)
            if source.gain is not None:
                a = a.to(tl.float32)
                gain = tl.load(source.gain + column, within, 0.0).to(tl.float32) + source.OFFSET
                if LATE:
                    squares += a * a
                    a *= gain
                else:
                    a = (a - mean) * factor * gain
                    if source.shift is not None:
                        a += tl.load(source.shift + column, within, 0.0).to(tl.float32)
            if weight.NUMBERS == "float":
                b = codes
            else:
                own = codes if INPUTS == STORED else codes >> 4 * half & 15
                b = expand(weight, own, rows, wanted, half * STORED + done + first).to(dtype)
            sums = tl.dot(a.to(dtype), b, sums, input_precision="ieee")

    y = tl.sum(sums, 0)
    if LATE:
        y *= tl.rsqrt(tl.sum(tl.sum(squares, 2), 0) / INPUTS + source.EPS)[:, None]
    if bias is not None:
        y += tl.load(bias + row, inside, 0.0).to(tl.float32)[None, :]
    if source.addend is not None:
        for done in range(tl.program_id(0) * STRIDE, INPUTS, tl.num_programs(0) * STRIDE):
            kept = real & (across < INPUTS - done)
            total = _load(source, token, done + across, kept)
            tl.store(source.total + token * INPUTS + done + across, total, kept)
    return y.to(dtype)


@triton.jit
def _load(source, token, column, inside):
    x = tl.load(source.x + token * source.x_stride + column, inside, 0.0)
    if source.addend is not None:
        addend = tl.load(source.addend + token * source.addend_stride + column, inside, 0.0)
        x = (x.to(tl.float32) + addend.to(tl.float32)).to(x.dtype)
    return x


@triton.jit
def _mean(source, token, across, real, centre, INPUTS: tl.constexpr, SQUARED: tl.constexpr):
    """Of each row's distances from `centre`, or of their squares."""
    sums = tl.full((across.shape[0], ROWS, across.shape[2]), 0, tl.float32)
    for done in tl.range(0, INPUTS, across.shape[0] * across.shape[2], loop_unroll_factor=4):
        within = across < INPUTS - done
        x = _load(source, token, done + across, real & within).to(tl.float32)
        x = tl.where(within, x - centre, 0.0)
        sums += x * x if SQUARED else x
    return tl.sum(tl.sum(sums, 2, keep_dims=True), 0, keep_dims=True) / INPUTS
