"""Every kind of attention, for any mix of prefill and decode, from a list of work.

Each row sees one range of keys, and the kinds differ in little else. A program takes a tile of rows
through some of their keys with an online softmax. Of the programs that share a tile, the last to
arrive merges all the parts, so no second launch is needed and no program ever waits.

With a `segment`, the softmax starts afresh at each multiple of it, and the segments are folded from
left to right. Whether one program does that in its registers or many meet in memory, a row then has
the same sums in the same order, however its tokens were batched or chunked.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from core_gpu_kernels.kernels.chaining import chained, follow
from core_gpu_kernels.kernels.fp8_cache import load_codes
from core_gpu_kernels.kernels.functions import tanh
from core_gpu_kernels.kernels.paging import Cache
from core_gpu_kernels.tuning import SMALLEST_DOT, Tile, Tuning, padded

LOG2_E = tl.constexpr(math.log2(math.e))
NOTHING = tl.constexpr(-1e30)
"""The initial running maximum. Finite, so that a row that has seen no key gives zeros, not NaN."""
FAR = 1 << 30
"""Further than any context reaches."""
SMALL_PART = 2048
"""A merge fetches parts of up to so many elements ahead, into shared memory."""
LARGEST_HEAD = 512
"""Beyond this, even the smallest tile outgrows a GPU's shared memory."""


class Sight(NamedTuple):
    """How many positions a token sees on each side, and the chunk that it cannot see out of."""

    before: int = FAR
    after: int = 0
    chunk: int = 0

    @property
    def span(self) -> int:
        """The furthest that a token sees back."""
        return self.chunk or self.before


class Schedule(NamedTuple):
    """One launch. Its grid has so many `programs` for each KV head, and `slots` for their parts."""

    tile: Tile
    programs: int
    slots: int
    segment: int | None


class Item(NamedTuple):
    """A tile of a sequence's rows, and its keys from `low` to `high`: one of so many `parts`."""

    sequence: Any
    row: Any
    low: Any
    high: Any
    part: Any
    parts: Any
    slot: Any
    """Where the tile's first part goes, if it has several."""


class Work(NamedTuple):
    """A step's `meta`, all int32."""

    slots: Tensor
    """Each token's place in the cache, or -1 for padding."""
    sequences: Tensor
    """A row each for their first tokens, numbers of tokens, cached tokens and places in `table`."""
    table: Tensor
    arrivals: Tensor
    """Zeros, which each launch counts up and leaves as zeros."""
    short: Tensor
    """The list for the short tile. An empty one means no launch."""
    long: Tensor


class Rows(NamedTuple):
    """A kernel's argument for a matrix whose rows hold a vector of SIZE for each head."""

    start: Any = None
    STRIDE: Any = tl.constexpr(0)
    SIZE: Any = tl.constexpr(0)
    COLUMNS: Any = tl.constexpr(0)
    scales: Any = None
    """With these, the entries are FP8 codes."""


class Scoring(NamedTuple):
    """A kernel's argument for what turns a product into a score, and which scores count."""

    scale: Any
    reach: Rows
    """Each token's own `after`, or its `before` and `after`."""
    bias: Rows
    sinks: Any
    # Last, since Triton 3.6 loses the constants of a tuple that follows the last one.
    BEFORE: Any
    AFTER: Any
    CHUNK: Any
    CAP: Any


SEQUENCE, ROW, LOW, HIGH, PART, PARTS, SLOT, ITEM = map(tl.constexpr, range(len(Item._fields) + 1))


@triton.jit(do_not_specialize=["count", "tokens", "programs"])
def _attend(
    out, q, q_rope, keys, values, scoring, sequences, table, work, arrivals, totals, weights,
    count, tokens, programs,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr, SEGMENT: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, MERGE_STAGES: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """With `q_rope`, the keys are the values too, and `values` holds the rest of each key."""
    LATENT: tl.constexpr = q_rope.SIZE > 0
    follow(CHAINED)
    # Neighbours read the same blocks, each for its own head.
    program, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    # Hoisted out of this loop, the merge's addresses would hold registers all through the keys.
    for index in tl.range(tl.load(work + program), tl.load(work + program + 1), disable_licm=True):
        item = work + programs + 1 + index * ITEM
        sequence = sequences + tl.load(item + SEQUENCE)
        start, own = tl.load(sequence), tl.load(sequence + count)
        cached = tl.load(sequence + 2 * count)
        blocks = start if BLOCK is None else table + tl.load(sequence + 3 * count)

        row = tl.load(item + ROW) + tl.arange(0, ROWS)
        real, head = row < own * GROUP, kv_head * GROUP + row % GROUP
        offset = tl.minimum(row // GROUP, own - 1)
        token, position = (start + offset).to(tl.int64), cached + offset
        first, last = _visible(scoring, scoring.reach, token, position, cached + own)
        low = tl.maximum(tl.min(first), tl.load(item + LOW))
        high = tl.minimum(tl.max(last) + 1, tl.load(item + HIGH))
        query = tl.load(*_places(q, token, head, real), 0.0)
        rest = tl.load(*_places(q_rope, token, head, real), 0.0) if LATENT else query
        rows = query, rest, head, position, first, last, blocks, kv_head

        if SEGMENT is None:
            state = _softmax(rows, keys, values, scoring, low, high, LATENT, KV_HEADS, BLOCK, KEYS)
        else:
            state = _empty(query)
            for edge in range(low // SEGMENT * SEGMENT, high, SEGMENT):
                begin, end = tl.maximum(edge, low), tl.minimum(edge + SEGMENT, high)
                new = _softmax(
                    rows, keys, values, scoring, begin, end, LATENT, KV_HEADS, BLOCK, KEYS
                )
                state = _fold(state, new)

        parts = tl.load(item + PARTS)
        if parts == 1:
            _finish(out, state, scoring, token, head, real)
        else:
            slot = tl.load(item + SLOT) * KV_HEADS + kv_head
            _store_part(totals, weights, slot + tl.load(item + PART) * KV_HEADS, real, state)
            tl.debug_barrier()  # One thread announces what all have stored.
            if tl.atomic_add(arrivals + slot, 1, sem="acq_rel") == parts - 1:
                tl.store(arrivals + slot, 0)
                merged = _empty(query)
                for part in tl.range(parts, num_stages=MERGE_STAGES):
                    stored = _load_part(totals, weights, slot + part * KV_HEADS, real, q.COLUMNS)
                    merged = _fold(merged, stored)
                _finish(out, merged, scoring, token, head, real)

    used = tl.load(sequences + count - 1) + tl.load(sequences + 2 * count - 1)
    for padding in range(used * GROUP + program * 16, tokens * GROUP, programs * 16):
        each = padding + tl.arange(0, 16)
        spare, real_row = (each // GROUP).to(tl.int64), each < tokens * GROUP
        place, inside = _places(out, spare, kv_head * GROUP + each % GROUP, real_row)
        tl.store(place, 0.0, inside)


@triton.jit
def _places(matrix, row, head, real):
    column = tl.arange(0, matrix.COLUMNS)[None, :]
    first = matrix.start + row * matrix.STRIDE + head * matrix.SIZE
    return first[:, None] + column, real[:, None] & (column < matrix.SIZE)


@triton.jit
def _visible(scoring, reach, token, position, length):
    """The first and the last key of each row."""
    first, last = position - scoring.BEFORE, position + scoring.AFTER
    if scoring.CHUNK:
        first = position // scoring.CHUNK * scoring.CHUNK
    if reach.SIZE:
        last = position + tl.load(reach.start + token * reach.STRIDE + reach.SIZE - 1).to(tl.int32)
    if reach.SIZE == 2:
        first = position - tl.load(reach.start + token * reach.STRIDE).to(tl.int32)
    return tl.maximum(first, 0), tl.minimum(last, length - 1)


@triton.jit
def _empty(query):
    """The state of a softmax: each row's highest score, its sum of weights, and that of values."""
    peak = tl.full((query.shape[0],), NOTHING, tl.float32)
    return peak, tl.full(peak.shape, 0, tl.float32), tl.full(query.shape, 0, tl.float32)


@triton.jit
def _softmax(
    rows, keys, values, scoring, low, high,
    LATENT: tl.constexpr, KV_HEADS: tl.constexpr, BLOCK: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    query, rest, head, position, first, last, blocks, kv_head = rows
    peak, mass, total = _empty(query)
    seen_from, seen_to = tl.max(first), tl.min(last)
    for begin in range(low // KEYS * KEYS, high, KEYS):
        key = begin + tl.arange(0, KEYS)
        # Other slots may hold NaN, which a weight of zero would not cancel.
        written = (key >= low) & (key < high)
        if BLOCK is None:
            slot = (blocks + key).to(tl.int64)
        else:
            slot = tl.load(blocks + key // BLOCK, written, 0).to(tl.int64) * BLOCK + key % BLOCK
        k_places, k_wanted = _places(keys, slot, kv_head, written)
        v_places, v_wanted = _places(values, slot, kv_head, written)
        if keys.scales is None:
            k, v = tl.load(k_places, k_wanted, 0.0), tl.load(v_places, v_wanted, 0.0)
            score = tl.dot(query, tl.trans(k), input_precision="ieee")
            if LATENT:
                score = tl.dot(rest, tl.trans(v), score, input_precision="ieee")
            value = k if LATENT else v
        else:
            entry = slot * KV_HEADS + kv_head
            k, k_factor = load_codes(k_places, keys.scales + entry, k_wanted, written)
            v, v_factor = load_codes(v_places, values.scales + entry, v_wanted, written)
            score = _product(query, k) * k_factor[None, :]
            if LATENT:
                score += _product(rest, v) * v_factor[None, :]
            # A factor on the weights instead of the values could underflow in float16.
            codes, factor = (k, k_factor) if LATENT else (v, v_factor)
            value = (codes.to(tl.float32) * factor[:, None]).to(query.dtype)

        score = _scored(score, scoring, head, key[None, :] - position[:, None])
        if (begin < seen_from) | (begin + KEYS > seen_to + 1):
            visible = (key[None, :] >= first[:, None]) & (key[None, :] <= last[:, None])
            score = tl.where(visible, score, -float("inf"))
        higher = tl.maximum(peak, tl.max(score, 1))
        weight, decay = tl.exp2(score - higher[:, None]), tl.exp2(peak - higher)
        peak, mass = higher, mass * decay + tl.sum(weight, 1)
        total *= decay[:, None]
        total = tl.dot(weight.to(value.dtype), value, total, input_precision="ieee")
    return peak, mass, total


@triton.jit
def _product(query, codes):
    return tl.dot(query, tl.trans(codes.to(query.dtype)), input_precision="ieee")


@triton.jit
def _scored(product, scoring, head, distance):
    """In units of log 2."""
    if scoring.CAP != 0:
        score = tanh(product * (scoring.scale / scoring.CAP)) * (scoring.CAP * LOG2_E)
    else:
        score = product * (scoring.scale * LOG2_E)
    if scoring.bias.SIZE:
        radius: tl.constexpr = scoring.bias.SIZE // 2
        column = tl.minimum(tl.maximum(distance, -radius), radius) + radius
        bias = tl.load(scoring.bias.start + (head[:, None] * scoring.bias.STRIDE + column))
        score += bias.to(tl.float32) * LOG2_E
    return score


@triton.jit
def _fold(left, right):
    """Explicit FMAs, since the compiler might fuse the other product in another copy of this."""
    peak = tl.maximum(left[0], right[0])
    old, new = tl.exp2(left[0] - peak), tl.exp2(right[0] - peak)
    mass = tl.fma(left[1], old, right[1] * new)
    return peak, mass, tl.fma(left[2], old[:, None], right[2] * new[:, None])


@triton.jit
def _store_part(totals, weights, slot, real, state):
    peak, mass, total = state
    row = slot * total.shape[0] + tl.arange(0, total.shape[0])
    tl.store(weights + 2 * row, peak, real)
    tl.store(weights + 2 * row + 1, mass, real)
    place = row[:, None] * total.shape[1] + tl.arange(0, total.shape[1])[None, :]
    tl.store(totals + place, total, real[:, None])


@triton.jit
def _load_part(totals, weights, slot, real, COLUMNS: tl.constexpr):
    row = slot * real.shape[0] + tl.arange(0, real.shape[0])
    peak, mass = tl.load(weights + 2 * row, real, 0.0), tl.load(weights + 2 * row + 1, real, 0.0)
    place = row[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return peak, mass, tl.load(totals + place, real[:, None], 0.0)


@triton.jit
def _finish(out, state, scoring, token, head, real):
    peak, mass, total = state
    if scoring.sinks is not None:
        mass += tl.exp2(tl.fma(tl.load(scoring.sinks + head).to(tl.float32), LOG2_E, -peak))
    place, inside = _places(out, token, head, real)
    tl.store(place, total * (1 / tl.where(mass == 0, 1.0, mass))[:, None], inside)


def columns(size: int) -> int:
    return max(padded(size), SMALLEST_DOT)


def rows_of(x: Tensor | None, heads: int = 1, scales: Tensor | None = None) -> Rows:
    """`x` is a matrix, or a cache, whose rows are its slots."""
    if x is None:
        return Rows()
    row = 0 if x.dim() == 2 else 1
    size = math.prod(x.shape[row + 1 :]) // heads
    return Rows(x, *map(tl.constexpr, (x.stride(row), size, columns(size))))._replace(scales=scales)


def scoring(
    scale: float,
    sight: Sight,
    cap: float | None = None,
    reach: Tensor | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Scoring:
    constants = map(tl.constexpr, (*sight, cap or 0))
    return Scoring(float(scale), rows_of(reach), rows_of(bias), sinks, *constants)


def attend(
    tuning: Tuning,
    schedules: tuple[Schedule, Schedule],
    heads: tuple[int, int],
    scores: Scoring,
    q: Tensor,
    source: Cache,
    work: Work,
    q_rope: Tensor | None = None,
) -> Tensor:
    """`heads` are the queries' and the keys'. `source` is a cache, or the step's own k and v."""
    (count, kv_heads), out = heads, q.new_empty(q.shape)
    block = source.keys.shape[1] if source.keys.dim() > 2 else None
    given = (
        *(rows_of(x, count) for x in (out, q, q_rope)),
        rows_of(source.keys, kv_heads, source.key_scales),
        rows_of(source.values, kv_heads, source.value_scales),
    )
    tokens, width = q.shape[0], given[1].COLUMNS.value
    options = chained(tuning) | ({"maxnreg": tuning.registers} if tuning.registers else {})
    for schedule, items in zip(schedules, (work.short, work.long), strict=True):
        if not items.numel():
            continue
        tile, programs, slots, segment = schedule
        totals = q.new_empty((slots * kv_heads * tile.rows, width), dtype=torch.float32)
        weights = totals.new_empty((totals.shape[0], 2))
        merge_stages = tile.stages if tile.rows * width <= SMALL_PART else 1
        _attend[(programs * kv_heads,)](
            *given, scores, work.sequences, work.table if block else None, items, work.arrivals,
            totals, weights, work.sequences.shape[1], tokens, programs,
            kv_heads, count // kv_heads, block, segment,
            tile.rows, tile.columns, merge_stages, **tile.options, **options,
        )  # fmt: skip
        tokens = 0  # The first launch has zeroed the padding.
    return out
