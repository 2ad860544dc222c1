"""A sigmoid, and scales by the column or by the position: one launch each, for any batch alike."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from core.plugin import ScaleByPosition, ScaleColumns, Sigmoid
from core_gpu_kernels.tuning import Tuning, padded, tiles


@triton.jit(do_not_specialize=["positions", "rows"])
def _scale(
    out, x, rows, stride, weight, positions,
    PERIOD: tl.constexpr, STRENGTH: tl.constexpr, OFFSET: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (row < rows) & (column < WIDTH)
    y = tl.load(x + row * stride + column, inside, 0.0).to(tl.float32)
    if weight is not None:
        y *= tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
    elif positions is not None:
        periods = (tl.load(positions + row, row < rows, 0) + OFFSET) // PERIOD
        y *= 1 + STRENGTH * tl.log(1 + periods.to(tl.float32))
    else:
        y = 1 / (1 + tl.exp(-y))
    tl.store(out + row * WIDTH + column, y, inside)


def scale(
    tuning: Tuning,
    op: Sigmoid | ScaleColumns | ScaleByPosition,
    x: Tensor,
    by: Tensor | None = None,
) -> Tensor:
    """`by` is the weight or the positions."""
    count, width = x.shape
    out = x.new_empty((count, width))
    how: tuple[Any, ...] = by, None, 0, 0, 0
    if isinstance(op, ScaleByPosition):
        how = None, by, op.period, op.strength, op.offset
    columns = min(padded(width), tuning.elements)
    rows = tuning.rows(count, columns)
    _scale[tiles(count, rows), tiles(width, columns)](
        out, x, count, x.stride(0), *how, width, rows, columns, **tuning.options(rows * columns)
    )
    return out
