"""Rotary embedding and the write to the KV cache, in one launch."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from core_gpu_kernels.kernels.fp8_cache import store_codes
from core_gpu_kernels.kernels.rope import head_tile, rotate, rotated
from core_gpu_kernels.tuning import Tuning, padded, tiles


class Cache(NamedTuple):
    """A layer's cache. With scales, its keys and values are FP8 codes."""

    keys: Tensor
    values: Tensor
    key_scales: Tensor | None = None
    value_scales: Tensor | None = None


@triton.jit
def _keep(store, scales, x, entry, kept, SIZE: tl.constexpr):
    column = tl.arange(0, x.shape[2])[None, None, :]
    place, inside = store + entry * SIZE + column, kept & (column < SIZE)
    if scales is None:
        tl.store(place, x, inside)
    else:
        store_codes(place, scales + entry, x, inside, kept)


@triton.jit(do_not_specialize=["tokens"])
def _write(
    queries, keys, values, key_scales, value_scales, q, k, v, cos, sin, slots,
    tokens, q_stride, k_stride, v_stride,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, V_SIZE: tl.constexpr,
    PAIRS: tl.constexpr, TOKENS: tl.constexpr, SOME: tl.constexpr, SOME_KV: tl.constexpr,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    token = (tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS))[:, None, None]
    slot = tl.load(slots + token, token < tokens, -1).to(tl.int64)
    head = (tl.program_id(1) * SOME_KV + tl.arange(0, SOME_KV))[None, :, None]
    column, real = tl.arange(0, COLUMNS)[None, None, :], slot >= 0
    kept, entry = real & (head < KV_HEADS), slot * KV_HEADS + head

    heads = k + token * k_stride + head * SIZE
    key = rotated(heads, kept & (column < SIZE), cos, sin, token, real, PAIRS, COLUMNS)
    value = tl.load(v + token * v_stride + head * V_SIZE + column, kept & (column < V_SIZE), 0.0)
    # The key is first rounded as RoPE alone would leave it, so that fusing changes no FP8 code.
    _keep(keys, key_scales, key.to(value.dtype), entry, kept, SIZE)
    _keep(values, value_scales, value, entry, kept, V_SIZE)
    if PAIRS > 0:
        rotate(queries, q, cos, sin, token, real, q_stride, HEADS, SIZE, PAIRS, SOME, COLUMNS)


def write(
    tuning: Tuning,
    kv_heads: int,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cache: Cache,
    slots: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
) -> Tensor:
    """Cache k and v, and return q. With `cos` and `sin`, RoPE is first applied to q and k."""
    count, size, v_size = k.shape[0], k.shape[1] // kv_heads, v.shape[1] // kv_heads
    queries = None if cos is None else q.new_empty(q.shape)
    heads = kv_heads if cos is None else q.shape[1] // size
    tokens, some, columns = head_tile(tuning, count, heads, max(size, v_size))
    _write[tiles(count, tokens), tiles(heads, some)](
        queries, *cache, q, k, v, cos, sin, slots, count, q.stride(0), k.stride(0), v.stride(0),
        heads, kv_heads, size, v_size, 0 if cos is None else cos.shape[1],
        tokens, some, min(some, padded(kv_heads)), columns,
        **tuning.options(tokens * some * columns),
    )  # fmt: skip
    return q if queries is None else queries
