"""The definitions of the attention ops, in memory that does not grow with the context.

In every kind a query sees one range of its sequence's positions. So all of them share an online
softmax, which takes a tile of queries and a tile of keys at a time, as FlashAttention does.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from core.graph.ops import GroupedQuery
from core.numpy_reference.ops import Array, in_heads
from core.plugin import (
    Attention,
    Batch,
    ChunkedAttention,
    EncoderAttention,
    LatentAttention,
    LookaheadAttention,
    RangeAttention,
    SinkAttention,
)

Cache = tuple[Array, ...]
Read = Callable[[Array], tuple[Array, Array]]
"""Gives the keys and the values at some positions of a sequence, each [positions, width]."""

QUERY_TILE = 128
TILE_VALUES = 1 << 20
"""The most scores in a tile, and the most values of keys that it reads."""


class Tile(NamedTuple):
    """Consecutive queries of one sequence."""

    sequence: int
    rows: slice
    positions: Array
    end: int
    """The position of the sequence's last token in this step."""


def attention(op: Attention, q: Array, k: Array, v: Array, cache: Cache, batch: Batch) -> Array:
    def capped(scores: Array, queries: Array, keys: Array) -> None:
        scores /= op.soft_cap
        np.tanh(scores, out=scores)
        scores *= op.soft_cap

    edit = None if op.soft_cap is None else capped
    _store(cache, batch, k, v)
    return _each_tile(op, q, batch, _paged(cache, batch), _behind(op.window), edit=edit)


def sink_attention(
    op: SinkAttention, q: Array, k: Array, v: Array, sinks: Array, cache: Cache, batch: Batch
) -> Array:
    _store(cache, batch, k, v)
    return _each_tile(op, q, batch, _paged(cache, batch), _behind(op.window), sinks=sinks)


def chunked_attention(
    op: ChunkedAttention, q: Array, k: Array, v: Array, cache: Cache, batch: Batch
) -> Array:
    _store(cache, batch, k, v)
    return _each_tile(op, q, batch, _paged(cache, batch), lambda t: (t.positions % op.chunk, 0))


def lookahead_attention(
    op: LookaheadAttention, q: Array, k: Array, v: Array, ahead: Array, cache: Cache, batch: Batch
) -> Array:
    def reach(tile: Tile) -> Reach:
        return _behind(op.window)(tile)[0], ahead[tile.rows, 0].astype(np.int64)

    _store(cache, batch, k, v)
    return _each_tile(op, q, batch, _paged(cache, batch), reach)


def encoder_attention(
    op: EncoderAttention,
    q: Array,
    k: Array,
    v: Array,
    bias: Array | None,
    cache: Cache,
    batch: Batch,
) -> Array:
    def biased(scores: Array, queries: Array, keys: Array) -> None:
        assert bias is not None
        furthest = bias.shape[1] // 2
        columns = (keys - queries[:, None]).clip(-furthest, furthest) + furthest
        scores += bias[:, columns].reshape(scores.shape)

    radius = len(q) if op.radius is None else min(op.radius, len(q))
    edit = None if bias is None else biased
    return _each_tile(op, q, batch, _in_step(k, v, batch), lambda _: (radius, radius), edit=edit)


def range_attention(
    op: RangeAttention, q: Array, k: Array, v: Array, reach: Array, cache: Cache, batch: Batch
) -> Array:
    before, after = reach.astype(np.int64).T
    return _each_tile(
        op, q, batch, _in_step(k, v, batch), lambda t: (before[t.rows], after[t.rows])
    )


def latent_attention(
    op: LatentAttention,
    q: Array,
    q_rope: Array,
    latent: Array,
    k_rope: Array,
    key_up: Array,
    value_up: Array,
    cache: Cache,
    batch: Batch,
) -> Array:
    """Absorbs both matrices into the queries' side, so that all heads attend to the latents."""

    def read(sequence: int, positions: Array) -> tuple[Array, Array]:
        latents, rotated = _paged(cache, batch)(sequence, positions)
        return np.hstack([latents, rotated]), latents

    _store(cache, batch, latent, k_rope)
    key_up, value_up = (each.reshape(op.heads, -1, op.latent_size) for each in (key_up, value_up))
    output = np.zeros((len(q), op.heads, op.value_size), np.float32)
    for tile in _tiles(batch):
        absorbed = _by_head(q[tile.rows], op.heads) @ key_up
        queries = np.concatenate([absorbed, _by_head(q_rope[tile.rows], op.heads)], -1)
        queries *= op.scale
        own = functools.partial(read, tile.sequence)
        (mixed,) = _attend(queries[None], tile, (tile.positions, 0), own)
        output[tile.rows] = (mixed @ value_up.swapaxes(1, 2)).swapaxes(0, 1)
    return output.reshape(len(q), op.heads * op.value_size)


Reach = tuple[Array | int, Array | int]
"""How many positions before its own each query sees, and how many after."""
Edit = Callable[[Array, Array, Array], None]
"""Changes scaled scores in place, given the positions of their queries and of their keys."""
Source = Callable[[int, Array], tuple[Array, Array]]
"""A `Read` for any sequence of the step, which it takes first."""


def _behind(window: int | None) -> Callable[[Tile], Reach]:
    return lambda tile: (tile.positions if window is None else window - 1, 0)


def _store(cache: Cache, batch: Batch, *values: Array) -> None:
    blocks, offsets = np.divmod(batch.slots(), batch.block_size)
    for store, new in zip(cache, values, strict=True):
        store[blocks, offsets] = new


def _paged(cache: Cache, batch: Batch) -> Source:
    def read(sequence: int, positions: Array) -> tuple[Array, Array]:
        index, offsets = np.divmod(positions, batch.block_size)
        blocks = batch.block_table[sequence, index]
        return cache[0][blocks, offsets], cache[1][blocks, offsets]

    return read


def _in_step(k: Array, v: Array, batch: Batch) -> Source:
    def read(sequence: int, positions: Array) -> tuple[Array, Array]:
        rows = positions + batch.starts[sequence]
        return k[rows], v[rows]

    return read


def _tiles(batch: Batch) -> Iterator[Tile]:
    starts = batch.starts.tolist()
    for sequence, cached in enumerate(batch.cached.tolist()):
        first, stop = starts[sequence : sequence + 2]
        for start in range(first, stop, QUERY_TILE):
            rows, shift = slice(start, min(start + QUERY_TILE, stop)), cached - first
            yield Tile(sequence, rows, np.arange(rows.start, rows.stop) + shift, stop - 1 + shift)


def _by_head(x: Array, heads: int) -> Array:
    """[heads, rows, size]."""
    return in_heads(x, x.shape[1] // heads).swapaxes(0, 1)


def _each_tile(
    op: GroupedQuery,
    q: Array,
    batch: Batch,
    source: Source,
    reach: Callable[[Tile], Reach],
    *,
    edit: Edit | None = None,
    sinks: Array | None = None,
) -> Array:
    output = np.zeros((len(q), op.heads, op.head_size), np.float32)
    for tile in _tiles(batch):
        shape = op.kv_heads, op.heads // op.kv_heads, -1, op.head_size
        queries = np.multiply(_by_head(q[tile.rows], op.heads), op.scale, order="C").reshape(shape)
        read = functools.partial(source, tile.sequence)
        mixed = _attend(queries, tile, reach(tile), read, edit, sinks)
        output[tile.rows] = mixed.reshape(op.heads, -1, op.head_size).swapaxes(0, 1)
    return output.reshape(q.shape)


def _attend(
    queries: Array,
    tile: Tile,
    reach: Reach,
    read: Read,
    edit: Edit | None = None,
    sinks: Array | None = None,
) -> Array:
    """`queries` are scaled, and [KV heads, the heads that share one, rows, size], as is the result.

    It reads no position that all of the queries are blind to, since such a slot may hold NaN.
    """
    kv_heads, group, count, size = queries.shape
    first = np.maximum(tile.positions - reach[0], 0)[:, None]
    last = np.minimum(tile.positions + reach[1], tile.end)[:, None]
    peak = np.full((kv_heads, group, count, 1), np.finfo(np.float32).min, np.float32)
    total, mixed = np.zeros_like(peak), np.zeros_like(peak)
    if sinks is not None:
        peak[:], total[:] = sinks.reshape(kv_heads, group, 1, 1), 1

    stop, step = last.max() + 1, max(TILE_VALUES // (kv_heads * max(group * count, size)), 1)
    for start in range(first.min(), stop, step):
        keys = np.arange(start, min(start + step, stop))
        k, v = (_by_head(each, kv_heads) for each in read(keys))
        flat = queries.reshape(kv_heads, -1, size) @ k.swapaxes(1, 2)
        scores = flat.reshape(kv_heads, group, count, len(keys))  # A view.
        if edit:
            edit(scores, tile.positions, keys)
        if keys[0] < first.max() or keys[-1] > last.min():
            np.copyto(scores, -np.inf, where=(keys < first) | (keys > last))
        earlier, peak = peak, np.maximum(peak, scores.max(-1, keepdims=True))
        scores -= peak
        np.exp(scores, out=scores)
        kept = np.exp(earlier - peak)
        total = total * kept + scores.sum(-1, keepdims=True)
        mixed = mixed * kept + (flat @ v).reshape(kv_heads, group, count, -1)
    mixed /= total
    return mixed
