"""A batch-invariant matmul: a row gets the same bits in any batch.

The vendors' libraries choose tiles, and split the sum, by the number of rows. Here the weight alone
decides, and one program adds up the whole of each output, in order.
"""

import triton
import triton.language as tl
from torch import Tensor

from core.plugin import Linear
from core_gpu_kernels.tuning import SMALLEST_DOT, Tile, Tuning, padded, tiles

BAND = tl.constexpr(8)
"""Tiles of rows that go through the weight together, so that its tiles are found in the cache."""


@triton.jit(do_not_specialize=["rows"])
def _linear(
    out, x, weight, bias, rows, x_stride,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    per_band: tl.constexpr = BAND * ((OUTPUTS + COLUMNS - 1) // COLUMNS)
    first, place = tl.program_id(0) // per_band * BAND, tl.program_id(0) % per_band
    height = tl.minimum((rows + ROWS - 1) // ROWS - first, BAND)
    row = ((first + place % height).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = ((place // height).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS))[None, :]

    across, down = tl.arange(0, DEPTH)[None, :], tl.arange(0, DEPTH)[:, None]
    left, right = x + row * x_stride + across, weight + column * INPUTS + down
    total = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for done in range(0, INPUTS, DEPTH):
        a = tl.load(left + done, (row < rows) & (across < INPUTS - done), 0.0)
        b = tl.load(right + done, (column < OUTPUTS) & (down < INPUTS - done), 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + column, column < OUTPUTS, 0.0).to(tl.float32)
    tl.store(out + row * OUTPUTS + column, total, (row < rows) & (column < OUTPUTS))


def fit(tile: Tile, depth: int, weight: Tensor) -> tuple[Tile, int]:
    """A tile and its depth, cut down for a weight of [..., outputs, inputs]."""
    outputs, inputs = weight.shape[-2:]
    if weight.element_size() > 2:  # Without matrix units, operands pass through registers.
        tile = tile._replace(rows=max(tile.rows // 2, SMALLEST_DOT), stages=min(tile.stages, 2))
        depth //= 4
    columns = max(min(tile.columns, padded(outputs)), SMALLEST_DOT)
    return tile._replace(columns=columns), max(min(depth, padded(inputs)), SMALLEST_DOT)


def linear(tuning: Tuning, op: Linear, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    count, (outputs, inputs) = x.shape[0], weight.shape
    out = x.new_empty((count, outputs))
    tile, depth = fit(tuning.product, tuning.depth, weight)
    _linear[(tiles(count, tile.rows) * tiles(outputs, tile.columns),)](
        out, x, weight, bias, count, x.stride(0),
        inputs, outputs, tile.rows, tile.columns, depth, **tile.options,
    )  # fmt: skip
    return out
