"""The recurrence over long sequences, a chunk at a time, on matrix units.

The first launch works out all that does not depend on the state, for every chunk at once. The
second carries each state through its sequence's chunks in registers, so none is stored for a chunk.
With S the state before a chunk, and a factor for each row in capitals:

    u = STRENGTH * (v - RECALL * (k @ S))
    output = READ * (q @ S) + GAIN * (scores @ u)
    S = KEEP * S + k.T @ (WRITE * (inverse @ u))

`inverse` accounts for what the chunk's earlier tokens wrote. Mamba 2 has neither it nor RECALL.

In a model of 16 bits, q and k are exact operands. The state, `u` and `inverse` are each split into
two numbers of 16 bits: where keys repeat, the errors of rounding them to one would add up.
"""

import triton
import triton.language as tl
from torch import Tensor

from core_gpu_kernels.kernels.recurrence import (
    Recurrence,
    gates,
    inverse_norm,
    read,
    read_shared,
)
from core_gpu_kernels.kernels.states import CHUNK, Meta, span
from core_gpu_kernels.tuning import SMALLEST_DOT, Tile, Tuning, padded, tiles

STRENGTH, RECALL, READ, GAIN, KEEP, WRITE, FACTORS = map(tl.constexpr, range(7))


@triton.jit
def _solve_chunks(
    factors, matrices, op, chunks,
    MATRICES: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """For each token and head, its factors, and its row of `scores` and of `inverse`'s parts."""
    chunk, head = chunks + tl.program_id(0) // op.HEADS * 2, tl.program_id(0) % op.HEADS
    first, count = tl.program_id(1) * ROWS, tl.load(chunk + 1)
    if first >= count:
        return
    each, key = tl.arange(0, ROWS), tl.arange(0, KEYS)[None, :]
    i, j = each[:, None], each[None, :]
    row, live = tl.load(chunk).to(tl.int64) + first + each, first + each < count
    k = read_shared(op, op.k, row[:, None], head, key, live[:, None])
    decay, strength = gates(op, row, head, live)
    factors += (row * op.HEADS + head) * FACTORS
    tl.store(factors + STRENGTH, strength, live)
    if op.DELTA:  # Decays commute with inverting, and take fewer registers afterwards.
        k_scale = inverse_norm(k)
        overlap = tl.dot(k, tl.trans(k), input_precision="ieee") * k_scale[None, :]
        inverse = _inverse(overlap * (strength * k_scale)[:, None], i, j, k.dtype)

    # Plain running totals would lose the small decays that follow a large one. So each is kept as
    # a coarse part, whose sums are exact, and the rest. Nothing is left after a decay of -128.
    decay = tl.where(decay < -128, -128.0, decay)
    rounded = tl.floor(decay * 1024) * (1 / 1024)
    coarse, fine = tl.cumsum(rounded, 0), tl.cumsum(decay - rounded, 0)
    all_coarse, all_fine = tl.sum(rounded), tl.sum(decay - rounded)
    between = (coarse[:, None] - coarse[None, :]) + (fine[:, None] - fine[None, :])
    left = tl.exp(tl.where(i >= j, between, -float("inf")))  # How much of token j is left at i.
    reads, writes = tl.exp(coarse + fine), tl.exp((all_coarse - coarse) + (all_fine - fine))
    tl.store(factors + KEEP, tl.exp(all_coarse + all_fine), live)
    matrices += (row[:, None] * op.HEADS + head) * (MATRICES * ROWS) + j
    if op.DELTA:
        inverse *= left
        high, low = _split(inverse, k.dtype)
        tl.store(matrices + ROWS, high, live[:, None])
        if MATRICES > 2:
            tl.store(matrices + 2 * ROWS, low, live[:, None])
        tl.store(factors + RECALL, reads * k_scale, live)
        writes *= k_scale
    tl.store(factors + WRITE, writes, live)

    q = read_shared(op, op.q, row[:, None], head, key, live[:, None])
    scores = tl.dot(q, tl.trans(k), input_precision="ieee") * left
    if op.DELTA:
        q_scale = inverse_norm(q)
        scores = _bounded_product(scores * q_scale[:, None] * k_scale[None, :], inverse, k.dtype)
        scores, reads = scores * op.KEYS**-0.5, reads * q_scale * op.KEYS**-0.5
    gain = _largest(scores, 1)
    tl.store(matrices, scores * (1 / gain)[:, None], live[:, None])
    tl.store(factors + GAIN, gain, live)
    tl.store(factors + READ, reads, live)


@triton.jit
def _inverse(matrix, i, j, DTYPE: tl.constexpr):
    """`(I + L) ** -1` for the L below the diagonal, by merging diagonal blocks in pairs, in place.

    Unlike a power series, this stays accurate when keys repeat, and no entry exceeds 1.
    """
    matrix = tl.where(i > j, tl.where((i ^ 1) == j, -matrix, matrix), tl.where(i == j, 1.0, 0.0))
    size = 2
    while size < matrix.shape[0]:
        own, pair = i & -size, i & -2 * size  # Where a row's block begins, and its pair of blocks.
        inverted, is_joining = tl.where(j >= own, matrix, 0.0), (j >= pair) & (j < own)
        joined = _bounded_product(inverted, tl.where(is_joining, matrix, 0.0), DTYPE)
        matrix = tl.where(is_joining, -_bounded_product(joined, inverted, DTYPE), matrix)
        size *= 2
    return matrix


@triton.jit
def _scan_chunks(
    out, factors, matrices, op, store, spans, long,
    MATRICES: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Some columns of one head, in each of the long sequences that fall to this program."""
    WIDTH: tl.constexpr = op.HEADS * op.VALUES
    across: tl.constexpr = (op.VALUES + COLUMNS - 1) // COLUMNS
    head, key = tl.program_id(0) // across, tl.arange(0, KEYS)
    value = (tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    column, inside = head * op.VALUES + value, value < op.VALUES
    cells = (head * op.KEYS + key[:, None]) * op.VALUES + value
    held = inside & (key[:, None] < op.KEYS)
    i, j = tl.arange(0, ROWS)[:, None], tl.arange(0, ROWS)[None, :]

    for turn in range(tl.program_id(1), tl.load(long), tl.num_programs(1)):
        start, count, source, target = span(spans, tl.load(long + 1 + turn), True)
        state = tl.load(store + source * (op.KEYS * WIDTH) + cells, held & (source >= 0), 0.0)
        for first in range(0, count, ROWS):
            row, live = start + first + i, first + i < count
            entry = (start + first) * op.HEADS + head
            own = factors + entry * FACTORS + i * (op.HEADS * FACTORS)
            matrix = matrices + entry * (MATRICES * ROWS) + (i * (op.HEADS * MATRICES * ROWS) + j)
            q = read_shared(op, op.q, row, head, key[None, :], live)
            k = read_shared(op, op.k, row, head, key[None, :], live)
            v = read(op.v, row, column, live & inside).to(tl.float32)

            result = tl.load(own + READ, live, 0.0) * _product(q, state)
            if op.DELTA:
                v -= tl.load(own + RECALL, live, 0.0) * _product(k, state)
            else:
                result += tl.load(op.skip + head) * v
            u = tl.load(own + STRENGTH, live, 0.0) * v
            result += tl.load(own + GAIN, live, 0.0) * _product(tl.load(matrix, live, 0.0), u)
            tl.store(out + row * WIDTH + column, result, live & inside)

            written = u
            if op.DELTA:
                written = _product(tl.load(matrix + ROWS, live, 0.0), u)
                if MATRICES > 2:
                    written += _product(tl.load(matrix + 2 * ROWS, live, 0.0), u)
            written *= tl.load(own + WRITE, live, 0.0)
            state *= tl.load(factors + entry * FACTORS + KEEP)
            state += _product(tl.trans(k), written)
        tl.store(store + target * (op.KEYS * WIDTH) + cells, state, held)


@triton.jit
def _product(a, b):
    """`a` is in the model's dtype, and `b` in float32."""
    if a.dtype == tl.float32:  # Operands pass through registers, which only short sums fit.
        PARTS: tl.constexpr = a.shape[1] // 16
        a = tl.permute(tl.reshape(a, a.shape[0], PARTS, 16), 1, 0, 2)
        total = tl.sum(tl.dot(a, tl.reshape(b, PARTS, 16, b.shape[1]), input_precision="ieee"), 0)
    elif a.dtype == tl.float16:  # A state need not be within its range.
        scale = _largest(b, 0)[None, :] / 16384
        high, low = _split(b * (1 / scale), a.dtype)
        total = tl.dot(a, high, tl.dot(a, low)) * scale
    else:
        high, low = _split(b, a.dtype)
        total = tl.dot(a, high, tl.dot(a, low))
    return total


@triton.jit
def _bounded_product(a, b, DTYPE: tl.constexpr):
    """Of float32 matrices with small entries, to 22 bits, or to all 24 in a float32 model."""
    if tl.float32 == DTYPE:
        total = tl.dot(a, b, input_precision="ieee")
    else:
        a_high, a_low = _split(a, tl.float16)
        b_high, b_low = _split(b, tl.float16)
        total = tl.dot(a_high, b_high, tl.dot(a_high, b_low, tl.dot(a_low, b_high)))
    return total


@triton.jit
def _split(x, DTYPE: tl.constexpr):
    high = x.to(DTYPE)
    return high, (x - high.to(tl.float32)).to(DTYPE)


@triton.jit
def _largest(x, AXIS: tl.constexpr):
    """A divisor that brings `x` within 1."""
    return tl.maximum(tl.max(tl.abs(x), AXIS), 1e-30)


def scan_in_chunks(tuning: Tuning, out: Tensor, op: Recurrence, store: Tensor, meta: Meta) -> None:
    """Fills the rows of `out` that belong to long sequences, and writes their states."""
    (heads, keys, values), tokens = store.shape[1:], len(out)
    keys, is_narrow = max(padded(keys), SMALLEST_DOT), out.element_size() == 2
    tile = _tile(tuning, heads, keys, values, is_narrow)
    count = 2 + is_narrow if op.DELTA else 1
    factors = store.new_empty((tokens, heads, FACTORS.value))
    matrices = out.new_empty((tokens, heads, count, tile.rows))
    _solve_chunks[len(meta.chunks) * heads, CHUNK // tile.rows](
        factors, matrices, op, meta.chunks, count, tile.rows, keys, **tile.options
    )
    # Most steps have few long sequences, and a program for each that there might be would idle.
    programs = heads * tiles(values, tile.columns)
    abreast = min(max(8 * tuning.processors // programs, 1), len(meta.long) - 1)
    _scan_chunks[programs, abreast](
        out, factors, matrices, op, store, meta.spans, meta.long,
        count, tile.rows, keys, tile.columns, **tile.options,
    )  # fmt: skip


def _tile(tuning: Tuning, heads: int, keys: int, values: int, is_narrow: bool) -> Tile:
    """A chunk's tokens by a state's columns."""
    if tuning.fitted:
        return Tile(CHUNK, max(padded(values), SMALLEST_DOT), warps=1, stages=1)
    # Whole chunks fit in registers only where matrix units read their operands from shared memory,
    # as those with the widest matmul tile do. Float32 has no matrix units.
    rows = min(CHUNK, tuning.bulk.columns // 2 * 128 // max(keys, 128)) if is_narrow else 0
    # One prompt has only its heads and their columns to fill the device with.
    is_wide = is_narrow and keys <= 128 and heads * values // 32 >= 0.9 * tuning.processors
    stages = max(tuning.product.stages // 2, 1)
    return Tile(max(rows, SMALLEST_DOT), 32 if is_wide else SMALLEST_DOT, 4, stages)
