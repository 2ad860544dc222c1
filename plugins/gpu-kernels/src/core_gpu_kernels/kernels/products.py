"""The matmul of packed weights, and of any where a row must get the same bits in every batch.

The vendors' libraries choose tiles, and split the sum, by the number of rows. Here one program adds
up the whole of each output, in order, and for batch-invariant results the tile is always the same.
"""

import triton
import triton.language as tl
from torch import Tensor

from core.plugin import Linear
from core.reference import Packed
from core_gpu_kernels.kernels.matrices import fit, product
from core_gpu_kernels.tuning import Tuning, tiles

BAND = tl.constexpr(8)
"""Tiles of rows that go through the weight together, so that its tiles are found in the cache."""


@triton.jit(do_not_specialize=["rows"])
def _linear(out, x, weight, bias, rows, x_stride, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    OUTPUTS: tl.constexpr = weight.OUTPUTS
    per_band: tl.constexpr = BAND * ((OUTPUTS + COLUMNS - 1) // COLUMNS)
    first, place = tl.program_id(0) // per_band * BAND, tl.program_id(0) % per_band
    height = tl.minimum((rows + ROWS - 1) // ROWS - first, BAND)
    row = ((first + place % height).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = ((place // height).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS))[None, :]

    total = product(x + row * x_stride, row < rows, weight, column, column < OUTPUTS)
    if bias is not None:
        total += tl.load(bias + column, column < OUTPUTS, 0.0).to(tl.float32)
    tl.store(out + row * OUTPUTS + column, total, (row < rows) & (column < OUTPUTS))


def linear(
    tuning: Tuning,
    batch_invariant: bool,
    op: Linear,
    x: Tensor,
    weight: Tensor | Packed,
    bias: Tensor | None,
) -> Tensor:
    count, outputs = x.shape[0], weight.shape[0]
    out = x.new_empty((count, outputs))
    tile = tuning.product if batch_invariant else tuning.product_for(count)
    tile, matrix = fit(tile, tuning.depth, x, weight)
    _linear[(tiles(count, tile.rows) * tiles(outputs, tile.columns),)](
        out, x, matrix, bias, count, x.stride(0), tile.rows, tile.columns, **tile.options
    )
    return out
