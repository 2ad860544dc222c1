"""RoPE by each row's own coordinates, as in a vision tower and in M-RoPE."""

import triton
import triton.language as tl
from torch import Tensor

from core.plugin import AxialRope
from core_gpu_kernels.tuning import Tuning, padded, tiles


@triton.jit(do_not_specialize=["rows"])
def _axial_rope(
    out, x, coordinates, frequencies, rows, x_stride, coordinates_stride,
    HEADS: tl.constexpr, SIZE: tl.constexpr, PAIRS: tl.constexpr, AXES: tl.constexpr,
    ROWS: tl.constexpr, SOME: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None, None]
    head = (tl.program_id(1) * SOME + tl.arange(0, SOME))[None, :, None]
    column = tl.arange(0, COLUMNS)[None, None, :]
    paired, inside = column < 2 * PAIRS, (row < rows) & (head < HEADS) & (column < SIZE)
    angle = tl.full((ROWS, 1, COLUMNS), 0, tl.float32)
    for axis in tl.static_range(AXES):
        along = tl.load(coordinates + row * coordinates_stride + axis, row < rows, 0.0)
        angle += along * tl.load(frequencies + axis * PAIRS + column % PAIRS, paired, 0.0)

    heads = x + row * x_stride + head * SIZE
    own = tl.load(heads + column, inside, 0.0).to(tl.float32)
    partner = tl.load(heads + (column + PAIRS) % (2 * PAIRS), inside & paired, 0.0).to(tl.float32)
    turned = own * tl.cos(angle) + partner * tl.sin(tl.where(column < PAIRS, -angle, angle))
    tl.store(out + (row * HEADS + head) * SIZE + column, turned, inside)


def axial_rope(
    tuning: Tuning, op: AxialRope, x: Tensor, coordinates: Tensor, frequencies: Tensor
) -> Tensor:
    count, heads, out = x.shape[0], x.shape[1] // op.head_size, x.new_empty(x.shape)
    columns = padded(op.head_size)
    some = min(padded(heads), max(tuning.elements // 2 // columns, 1))
    rows = tuning.rows(count, 2 * some * columns)
    _axial_rope[tiles(count, rows), tiles(heads, some)](
        out, x, coordinates, frequencies, count, x.stride(0), coordinates.stride(0),
        heads, op.head_size, frequencies.shape[0] // op.axes, op.axes, rows, some, columns,
        **tuning.options(rows * some * columns),
    )  # fmt: skip
    return out
