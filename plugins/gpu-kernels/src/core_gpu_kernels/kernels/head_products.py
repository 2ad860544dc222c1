"""A product in which each head has a matrix of its own, as in latent attention."""

import triton
import triton.language as tl
from torch import Tensor

from core_gpu_kernels.tuning import SMALLEST_DOT, Tuning, padded, tiles


@triton.jit(do_not_specialize=["rows"])
def _by_head(
    out, x, weight, rows, x_stride,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, INPUT_STRIDE: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column, head = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :], tl.program_id(2)
    across, down = tl.arange(0, DEPTH)[None, :], tl.arange(0, DEPTH)[:, None]
    left = x + row * x_stride + head * INPUTS + across
    right = weight + head * (INPUTS * OUTPUTS) + down * INPUT_STRIDE + column * OUTPUT_STRIDE
    total = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for done in range(0, INPUTS, DEPTH):
        a = tl.load(left + done, (row < rows) & (across < INPUTS - done), 0.0)
        b = tl.load(right + done * INPUT_STRIDE, (down < INPUTS - done) & (column < OUTPUTS), 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
    place = (row * tl.num_programs(2) + head) * OUTPUTS + column
    tl.store(out + place, total, (row < rows) & (column < OUTPUTS))


def by_head(tuning: Tuning, x: Tensor, weight: Tensor) -> Tensor:
    """`weight` is [heads, inputs, outputs], and contiguous but for the order of the last two."""
    count, (heads, inputs, outputs), tile = x.shape[0], weight.shape, tuning.product
    out = x.new_empty((count, heads * outputs))
    columns = max(min(tile.columns, padded(outputs)), SMALLEST_DOT)
    depth = tuning.depth // (4 if x.element_size() > 2 else 1)
    _by_head[tiles(count, tile.rows), tiles(outputs, columns), heads](
        out, x, weight, count, x.stride(0), inputs, outputs, *weight.stride()[1:],
        tile.rows, columns, max(min(depth, padded(inputs)), SMALLEST_DOT), **tile.options,
    )  # fmt: skip
    return out
