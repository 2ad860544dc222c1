"""LoRA as two matmuls, in which a tile of rows meets only the adapters that its rows use.

Rows are not sorted: a prompt's tile has one adapter, and a tile of decodes has its adapters shared
out among several programs. The tiles depend on the weights alone. The long sum over the inputs is
cut at fixed places, and its pieces are added in order whether one program or several made them, so
a row gets the same bits in any batch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from core.plugin import Lora
from core_gpu_kernels.tuning import SMALLEST_DOT, Tuning, padded, tiles

MOST_PIECES = 8


@triton.jit(do_not_specialize=["rows"])
def _lora_down(
    narrow, x, slots, down, rows, x_stride, slots_stride,
    SLOTS: tl.constexpr, RANK: tl.constexpr, INPUTS: tl.constexpr, PIECE: tl.constexpr,
    SPLITS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """`narrow` is [rows, SPLITS, RANK]. A split is either one piece, or all of them."""
    SHARE: tl.constexpr = INPUTS if SPLITS == 1 else PIECE
    row, column, slot = _place(slots, rows, slots_stride, SLOTS, RANK, ROWS, COLUMNS)
    split, pending = tl.program_id(1), _share(slot, 2)
    across, along = tl.arange(0, DEPTH)[None, :], tl.arange(0, DEPTH)[:, None]
    adapter = tl.max(pending)
    while adapter > 0:
        uses = pending == adapter
        left = x + row * x_stride + across
        right = down + ((adapter - 1).to(tl.int64) * RANK + column) * INPUTS + along
        total = tl.full((ROWS, COLUMNS), 0, tl.float32)
        for first in range(0, SHARE, PIECE):
            piece = tl.full((ROWS, COLUMNS), 0, tl.float32)
            for step in range(0, PIECE, DEPTH):
                done = split * PIECE + first + step
                a = tl.load(left + done, uses & (across < INPUTS - done), 0.0)
                b = tl.load(right + done, (column < RANK) & (along < INPUTS - done), 0.0)
                piece = tl.dot(a, b, piece, input_precision="ieee")
            total += piece
        tl.store(narrow + (row * SPLITS + split) * RANK + column, total, uses & (column < RANK))
        pending = tl.where(uses, 0, pending)
        adapter = tl.max(pending)


@triton.jit(do_not_specialize=["rows"])
def _lora_up(
    out, y, narrow, slots, up, rows, y_stride, slots_stride,
    SLOTS: tl.constexpr, RANK: tl.constexpr, OUTPUTS: tl.constexpr,
    SPLITS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    row, column, slot = _place(slots, rows, slots_stride, SLOTS, OUTPUTS, ROWS, COLUMNS)
    inside, pending = column < OUTPUTS, _share(slot, 1)
    if tl.program_id(1) == 0:
        plain = (slot == 0) & (row < rows) & inside
        tl.store(out + row * OUTPUTS + column, tl.load(y + row * y_stride + column, plain), plain)
    across, along = tl.arange(0, DEPTH)[None, :], tl.arange(0, DEPTH)[:, None]
    adapter = tl.max(pending)
    while adapter > 0:
        uses = pending == adapter
        left = narrow + row * (SPLITS * RANK) + across
        right = up + ((adapter - 1).to(tl.int64) * OUTPUTS + column) * RANK + along
        total = tl.full((ROWS, COLUMNS), 0, tl.float32)
        for done in range(0, RANK, DEPTH):
            a = tl.full((ROWS, DEPTH), 0, tl.float32)
            for split in tl.static_range(SPLITS):
                a += tl.load(left + split * RANK + done, uses & (across < RANK - done), 0.0)
            b = tl.load(right + done, inside & (along < RANK - done), 0.0)
            total = tl.dot(a.to(b.dtype), b, total, input_precision="ieee")
        total += tl.load(y + row * y_stride + column, uses & inside, 0.0).to(tl.float32)
        tl.store(out + row * OUTPUTS + column, total, uses & inside)
        pending = tl.where(uses, 0, pending)
        adapter = tl.max(pending)


@triton.jit
def _place(
    slots, rows, stride,
    SLOTS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A program's rows and columns, and the rows' slots. One that does not exist counts as 0."""
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    row = ((tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    slot = tl.load(slots + row * stride, row < rows, 0.0).to(tl.float32)
    return row, column, tl.where((slot > 0) & (slot <= SLOTS), slot, 0.0).to(tl.int32)


@triton.jit
def _share(slot, AXIS: tl.constexpr):
    """The slots that fall to this program, of those along the grid's AXIS, and 0 for the rest."""
    return tl.where(slot % tl.num_programs(AXIS) == tl.program_id(AXIS), slot, 0)


def lora(
    tuning: Tuning, op: Lora, y: Tensor, x: Tensor, slot: Tensor, down: Tensor, up: Tensor
) -> Tensor:
    (slots, rank, inputs), (count, outputs) = down.shape, y.shape
    tile, depth = tuning.product, tuning.depth
    if x.element_size() > 2:  # Without matrix units, operands pass through registers.
        tile, depth = tile._replace(rows=tile.rows // 2, stages=min(tile.stages, 2)), depth // 4

    def side(most: int, size: int) -> int:
        return max(min(most, padded(size)), SMALLEST_DOT)

    def sharers(programs: int) -> int:
        """Among how many programs a tile's adapters are shared out: enough to fill the device."""
        return max(min(8 * tuning.processors // programs, slots), 1)

    rows = side(tile.rows, count if tuning.fitted else tile.rows)
    columns, step = side(tile.columns, rank), side(depth, inputs)
    # A piece of one step would have its product fused with the addition, and round otherwise.
    piece = step * max(tiles(inputs, step * MOST_PIECES), min(tiles(inputs, step), 4))
    programs = tiles(count, rows) * tiles(rank, columns)
    splits = tiles(inputs, piece) if 4 * programs <= tuning.processors else 1
    narrow = x.new_empty((count, splits, rank), dtype=torch.float32)
    _lora_down[programs, splits, sharers(programs * splits)](
        narrow, x, slot, down, count, x.stride(0), slot.stride(0),
        slots, rank, inputs, piece, splits, rows, columns, step, **tile.options,
    )  # fmt: skip

    out, columns = y.new_empty((count, outputs)), side(tile.columns, outputs)
    programs = tiles(count, rows) * tiles(outputs, columns)
    _lora_up[programs, sharers(programs)](
        out, y, narrow, slot, up, count, y.stride(0), slot.stride(0),
        slots, rank, outputs, splits, rows, columns, side(depth // 2, rank),
        **tile._replace(stages=1).options,
    )  # fmt: skip
    return out
