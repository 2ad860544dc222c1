"""Rotary embedding and the write to the KV cache, in one launch that finds its own slots."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from core.plugin import Attention
from core_gpu_kernels.kernels.fp8_cache import store_codes
from core_gpu_kernels.tuning import Tuning, padded, tiles

SEARCH = tl.constexpr(256)
"""How many sequences a program scans at a time to find its own."""


class Sequences(NamedTuple):
    """A step's sequences, on the device, as int32. Tokens from `starts[-1]` on are padding."""

    starts: Tensor
    lengths: Tensor
    """Each sequence's context length, this step's tokens included."""
    table: Tensor


class Cache(NamedTuple):
    """A layer's cache. With scales, its keys and values are FP8 codes."""

    keys: Tensor
    values: Tensor
    key_scales: Tensor | None = None
    value_scales: Tensor | None = None


@triton.jit
def _rotated(heads, inside, cos, sin, token, real, PAIRS: tl.constexpr, COLUMNS: tl.constexpr):
    """Load the heads at these addresses and apply RoPE to each pair (i, i + PAIRS)."""
    column = tl.arange(0, COLUMNS)[None, None, :]
    x = tl.load(heads + column, inside, 0.0)
    if PAIRS > 0:
        paired, angle = column < 2 * PAIRS, token * PAIRS + column % PAIRS
        partner = tl.load(heads + (column + PAIRS) % (2 * PAIRS), inside & paired, 0.0)
        along = tl.load(cos + angle, real & paired, 1.0)
        across = tl.load(sin + angle, real & paired, 0.0)
        across = tl.where(column < PAIRS, -across, across)
        x = x.to(tl.float32) * along + partner.to(tl.float32) * across
    return x


@triton.jit(do_not_specialize=["starts", "lengths", "table", "tokens", "sequences", "table_stride"])
def _write(
    out, rotated, keys, values, key_scales, value_scales, q, k, v, cos, sin, starts, lengths, table,
    tokens, sequences, table_stride, q_stride, k_stride, v_stride,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAIRS: tl.constexpr,
    BLOCK: tl.constexpr, TOKENS: tl.constexpr, SOME: tl.constexpr, SOME_KV: tl.constexpr,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    index = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    sequence = tl.full((TOKENS,), 0, tl.int32)
    for first in range(1, sequences, SEARCH):
        each = first + tl.arange(0, SEARCH)
        begins = tl.load(starts + each, each < sequences, 0x7FFFFFFF)
        sequence += tl.sum((begins[None, :] <= index[:, None]).to(tl.int32), 1)
    token, sequence = index.to(tl.int64)[:, None, None], sequence.to(tl.int64)[:, None, None]
    end = tl.load(starts + 1 + sequence)
    real, position = token < end, tl.load(lengths + sequence) - (end - token)
    block = tl.load(table + sequence * table_stride + position // BLOCK, real, 0)
    slot = block.to(tl.int64) * BLOCK + position % BLOCK

    column = tl.arange(0, COLUMNS)[None, None, :]
    head = (tl.program_id(1) * SOME_KV + tl.arange(0, SOME_KV))[None, :, None]
    inside = real & (head < KV_HEADS) & (column < SIZE)
    key = _rotated(
        k + token * k_stride + head * SIZE, inside, cos, sin, token, real, PAIRS, COLUMNS
    )
    value = tl.load(v + token * v_stride + head * SIZE + column, inside, 0.0)
    row = slot * KV_HEADS + head
    place = row * SIZE + column
    if key_scales is None:
        tl.store(keys + place, key, inside)
        tl.store(values + place, value, inside)
    else:
        kept = real & (head < KV_HEADS)
        # The key is first rounded as RoPE alone would leave it, so that fusing changes no code.
        store_codes(keys + place, key_scales + row, key.to(value.dtype), inside, kept)
        store_codes(values + place, value_scales + row, value, inside, kept)

    head = (tl.program_id(1) * SOME + tl.arange(0, SOME))[None, :, None]
    inside = (token < tokens) & (head < HEADS) & (column < SIZE)
    place = (token * HEADS + head) * SIZE + column
    tl.store(out + place, 0.0, inside & (token >= end))
    if PAIRS > 0:
        heads = q + token * q_stride + head * SIZE
        query = _rotated(heads, inside, cos, sin, token, real, PAIRS, COLUMNS)
        tl.store(rotated + place, query, inside)


def write(
    tuning: Tuning,
    op: Attention,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cache: tuple[Tensor, ...],
    sequences: Sequences,
    cos: Tensor | None,
    sin: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Cache k and v. Returns q after RoPE, and an output buffer with its padding rows zeroed."""
    stores, (starts, lengths, table) = Cache(*cache), sequences
    count, out = q.shape[0], q.new_empty(q.shape)
    rotated = None if cos is None else q.new_empty(q.shape)
    columns = padded(op.head_size)
    some = min(padded(op.heads), max(tuning.elements // 2 // columns, 1))
    tokens = tuning.rows(count, max(2 * some * columns, SEARCH.value))
    _write[tiles(count, tokens), tiles(op.heads, some)](
        out, rotated, *stores, q, k, v, cos, sin, starts, lengths, table,
        count, lengths.shape[0], table.stride(0), q.stride(0), k.stride(0), v.stride(0),
        op.heads, op.kv_heads, op.head_size, 0 if cos is None else cos.shape[1],
        stores.keys.shape[1], tokens, some, min(some, padded(op.kv_heads)), columns,
        **tuning.options(tokens * some * columns),
    )  # fmt: skip
    return q if rotated is None else rotated, out
