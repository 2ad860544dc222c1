"""Paged attention for any mix of prefill and decode.

A row is one token's query for one head. The rows of a sequence that share a KV head are cut into
tiles, so that grouped queries fill the matrix units even in decode, whatever their ratio. A program
takes one such tile through the keys with an online softmax.

Tiles of keys lie at fixed positions, and the splits of a context take them round-robin. So the
launch needs no lengths from the host, and with a fixed number of splits a row meets the same keys
in the same order however its tokens were batched or chunked.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from core.plugin import Attention
from core_gpu_kernels.kernels.fp8_cache import load_codes
from core_gpu_kernels.kernels.functions import tanh
from core_gpu_kernels.kernels.paging import SEARCH, Cache, Sequences
from core_gpu_kernels.tuning import SMALLEST_DOT, Tile, Tuning, padded, tiles

LOG2_E = tl.constexpr(math.log2(math.e))
NOTHING = tl.constexpr(-1e30)
"""The initial running maximum. Finite, so that a row that has seen no key gives zeros, not NaN."""

PROGRAMS_A_PROCESSOR = 4
LARGEST_HEAD = 512
"""Beyond this, even the smallest tile outgrows a GPU's shared memory."""


@triton.jit(do_not_specialize=["starts", "lengths", "table", "sequences", "table_stride"])
def _attend(
    out, masses, q, keys, values, key_scales, value_scales, starts, lengths, table, ahead,
    sequences, table_stride, q_stride, scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr,
    WINDOW: tl.constexpr, CAP: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """With `masses`, each split writes its own result to `out`, and its log2 weight to `masses`."""
    # The last tiles of a prompt have the most keys, so they start first. Neighbours read the
    # same blocks, each for its own head.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    tile, kv_head = program // KV_HEADS, program % KV_HEADS
    split, splits = tl.program_id(1), tl.num_programs(1)

    # Sequence s begins at tile (starts[s] * GROUP + s * (ROWS - 1)) // ROWS, which leaves each
    # enough tiles, and at most one to spare.
    sequence = tl.full((), 0, tl.int32)
    for some in range(1, sequences, SEARCH):
        each = some + tl.arange(0, SEARCH)
        begins = (tl.load(starts + each, each < sequences, 0) * GROUP + each * (ROWS - 1)) // ROWS
        sequence += tl.sum(((each < sequences) & (begins <= tile)).to(tl.int32), 0)
    start, length = tl.load(starts + sequence), tl.load(lengths + sequence)
    count = tl.load(starts + sequence + 1) - start
    first_row = (tile - (start * GROUP + sequence * (ROWS - 1)) // ROWS) * ROWS
    if first_row >= count * GROUP:
        return

    row = first_row + tl.arange(0, ROWS)
    real, head = row < count * GROUP, kv_head * GROUP + row % GROUP
    token, position = (start + row // GROUP).to(tl.int64), (length - count + row // GROUP)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = real[:, None] & (column < SIZE)
    query = tl.load(q + (token * q_stride + head * SIZE)[:, None] + column, inside, 0.0)

    low, high = 0, tl.minimum(length - count + (first_row + ROWS - 1) // GROUP + 1, length)
    last = position
    if ahead is not None:
        last += tl.load(ahead + token, real, 0.0).to(tl.int32)[:, None]
        high = tl.minimum(tl.max(last) + 1, length)
    if WINDOW is not None:
        low = tl.maximum(length - count + first_row // GROUP - WINDOW + 1, 0)
    stride = splits * KEYS
    first = split * KEYS + (low + stride - (split + 1) * KEYS) // stride * stride
    blocks = table + sequence.to(tl.int64) * table_stride

    peak = tl.full((ROWS,), NOTHING, tl.float32)
    mass = tl.full((ROWS,), 0, tl.float32)
    total = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for turn in range((high - first + stride - 1) // stride):
        key = first + turn * stride + tl.arange(0, KEYS)
        # Other slots may hold NaN, which a weight of zero would not cancel.
        written = (key >= low) & (key < high)
        slot = tl.load(blocks + key // BLOCK, written, 0).to(tl.int64) * BLOCK + key % BLOCK
        entry = slot * KV_HEADS + kv_head
        place = (entry * SIZE)[:, None] + column
        wanted = written[:, None] & (column < SIZE)
        if key_scales is None:
            k, v = tl.load(keys + place, wanted, 0.0), tl.load(values + place, wanted, 0.0)
        else:
            k, k_factor = load_codes(keys + place, key_scales + entry, wanted, written)
            v, v_factor = load_codes(values + place, value_scales + entry, wanted, written)
            # A factor on the weights instead of the values could underflow in float16.
            k, v = k.to(query.dtype), (v.to(tl.float32) * v_factor[:, None]).to(query.dtype)

        score = tl.dot(query, tl.trans(k), input_precision="ieee")
        if key_scales is not None:
            score *= k_factor[None, :]
        if CAP is not None:
            score = tanh(score * (scale / CAP)) * (CAP * LOG2_E)
        else:
            score *= scale * LOG2_E
        visible = key[None, :] <= last
        if WINDOW is not None:
            visible &= key[None, :] > position - WINDOW
        score = tl.where(visible, score, -float("inf"))

        higher = tl.maximum(peak, tl.max(score, 1))
        weight, decay = tl.exp2(score - higher[:, None]), tl.exp2(peak - higher)
        peak, mass = higher, mass * decay + tl.sum(weight, 1)
        total = tl.dot(weight.to(v.dtype), v, total * decay[:, None], input_precision="ieee")

    mass = tl.where(mass == 0, 1.0, mass)
    result = (token * (KV_HEADS * GROUP) + head) * splits + split
    tl.store(out + result[:, None] * SIZE + column, total / mass[:, None], inside)
    if masses is not None:
        tl.store(masses + result, peak + tl.log2(mass), real)


@triton.jit(do_not_specialize=["starts", "sequences", "splits"])
def _merge(
    out, parts, masses, starts, sequences, splits,
    HEADS: tl.constexpr, SIZE: tl.constexpr,
    ROWS: tl.constexpr, SPLITS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None, None]
    split, column = tl.arange(0, SPLITS)[None, :, None], tl.arange(0, COLUMNS)[None, None, :]
    real = row < tl.load(starts + sequences).to(tl.int64) * HEADS
    part, made = row * splits + split, real & (split < splits)
    mass = tl.load(masses + part, made, NOTHING)
    value = tl.load(parts + part * SIZE + column, made & (column < SIZE), 0.0)
    weight = tl.exp2(mass - tl.max(mass, 1, keep_dims=True))
    mean = tl.sum(value * weight, 1, keep_dims=True) / tl.sum(weight, 1, keep_dims=True)
    tl.store(out + row * SIZE + column, mean, real & (column < SIZE))


def attend(
    tuning: Tuning,
    batch_invariant: bool,
    op: Attention,
    q: Tensor,
    cache: tuple[Tensor, ...],
    sequences: Sequences,
    out: Tensor,
    ahead: Tensor | None = None,
) -> None:
    """Fill the rows of `out` that are not padding. Only shapes decide the launches.

    `ahead` is contiguous, and gives the number of later positions that each token sees.
    """
    stores, (starts, lengths, table) = Cache(*cache), sequences
    block_size = stores.keys.shape[1]
    tokens, count, group = q.shape[0], lengths.shape[0], op.heads // op.kv_heads
    columns = max(padded(op.head_size), SMALLEST_DOT)
    short = batch_invariant or tokens * group <= 2 * count * tuning.decode.rows
    tile = _fit(tuning.decode if short else tuning.prefill, columns, q.element_size())
    programs = (tokens * group + count * (tile.rows - 1)) // tile.rows * op.kv_heads

    if batch_invariant:
        splits = most = tuning.fixed_splits
    else:
        most, context = tuning.most_splits, op.window or table.shape[1] * block_size
        spare = PROGRAMS_A_PROCESSOR * tuning.processors // programs
        splits = max(min(spare, most, tiles(context, tile.columns)), 1)
    parts, masses = out, None
    if splits > 1:
        parts = q.new_empty((tokens, op.heads, splits, op.head_size), dtype=torch.float32)
        masses = q.new_empty((tokens, op.heads, splits), dtype=torch.float32)

    _attend[programs, splits](
        parts, masses, q, *stores, starts, lengths, table, ahead,
        count, table.stride(0), q.stride(0), float(op.scale),
        op.kv_heads, group, op.head_size, block_size, op.window, op.soft_cap,
        tile.rows, tile.columns, columns, **tile.options,
    )  # fmt: skip
    if splits > 1:
        rows = tuning.rows(tokens * op.heads, most * columns)
        _merge[(tiles(tokens * op.heads, rows),)](
            out, parts, masses, starts, count, splits,
            op.heads, op.head_size, rows, most, columns, **tuning.options(rows * most * columns),
        )  # fmt: skip


def _fit(tile: Tile, columns: int, itemsize: int) -> Tile:
    """Shrink the tile for wider heads and float32, which need more registers and shared memory."""
    excess = max(columns // 128, 1) * (4 if itemsize > 2 else 1)
    rows, keys = (max(side // excess, SMALLEST_DOT) for side in tile[:2])
    stages = min(tile.stages, 2) if columns * itemsize > 1024 else tile.stages
    return Tile(rows, keys, max(tile.warps, 8) if columns > 128 else tile.warps, stages)
