"""The references of the attention ops that no attention backend sees, on a cache of core's own.

Each of an op's cache tensors is [blocks, block_size, width]. `kv_storage` says what FP8 adds.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from core.plugin import (
    Batch,
    ChunkedAttention,
    LatentAttention,
    LookaheadAttention,
    Paged,
    Settings,
    SinkAttention,
)
from core.reference import kv_storage
from core.reference.attention import MASKED, MAX_GATHERED, MAX_PAIRS, in_runs
from core.reference.rectangles import rectangles, token_order

Tensors = tuple[Tensor, ...]


def prepare_pages(batch: Batch, window: int | None) -> tuple[NDArray[Any], ...]:
    """The `meta` of an op with a `Paged` cache.

    It holds each token's block and offset and the permutation that restores token order. Then come
    four arrays for each rectangle: its rows and their positions, both [sequences, count], the
    blocks that they read, and the position at which each sequence's first such block starts.
    """
    size, positions, widest = batch.block_size, batch.positions(), batch.block_table.shape[1]
    used = -(-(batch.cached + np.diff(batch.starts)) // size)
    groups: list[NDArray[Any]] = []
    for members, rows in rectangles(batch, [n.bit_length() for n in used.tolist()]):
        width = widest if batch.shape else int(used[members].max())
        first = np.zeros(len(members), np.int32)
        if window is not None:
            width = min(width, (window + rows.shape[1] - 2) // size + 2)
            first = np.clip((batch.cached[members] - window + 1) // size, 0, widest - width)
        table = batch.block_table[members[:, None], first[:, None] + np.arange(width)]
        keys, count = width * size, rows.shape[1]
        together = min(MAX_GATHERED // keys, MAX_PAIRS // (count * keys))
        for some in in_runs(np.arange(len(members)), together):
            for offsets in in_runs(np.arange(count), MAX_PAIRS // keys):
                part = rows[some[:, None], offsets]
                groups += [part, positions[part], table[some], first[some] * size]
    return *np.divmod(batch.slots(), size), token_order(groups[::4]), *groups


def pages_working_bytes(heads: int, cache: Paged, settings: Settings) -> int:
    """The most scratch memory that these references need."""
    tokens = max([settings.max_num_batched_tokens, *(shape.tokens for shape in settings.shapes)])
    sequences = max([settings.max_num_seqs, *(shape.sequences for shape in settings.shapes)])
    context = max(
        [settings.max_model_len, *(s.blocks * settings.block_size for s in settings.shapes)]
    )
    context = min(context, (cache.window or context) + tokens + 2 * settings.block_size)
    pairs = min(tokens * context, max(MAX_PAIRS, context))
    keys = min(sequences * context, max(MAX_GATHERED, context))
    return 4 * (3 * heads * pairs + (3 * keys + 3 * tokens * heads) * sum(cache.widths))


def sink_attention(
    op: SinkAttention, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, cache: Tensors, meta: Tensors
) -> Tensor:
    _store(cache, (k, v), meta)
    queries = q.reshape(q.shape[0], op.kv_heads, -1, op.head_size).float() * op.scale
    sinks = sinks.reshape(op.kv_heads, -1, 1, 1)
    return _attend(queries, cache, (0,), 1, meta, op.window, None, sinks).to(q.dtype)


def chunked_attention(
    op: ChunkedAttention, q: Tensor, k: Tensor, v: Tensor, cache: Tensors, meta: Tensors
) -> Tensor:
    _store(cache, (k, v), meta)
    queries = q.reshape(q.shape[0], op.kv_heads, -1, op.head_size).float() * op.scale
    return _attend(queries, cache, (0,), 1, meta, None, op.chunk, None).to(q.dtype)


def lookahead_attention(
    op: LookaheadAttention,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    ahead: Tensor,
    cache: Tensors,
    meta: Tensors,
) -> Tensor:
    _store(cache, (k, v), meta)
    queries = q.reshape(q.shape[0], op.kv_heads, -1, op.head_size).float() * op.scale
    return _attend(queries, cache, (0,), 1, meta, op.window, None, None, ahead).to(q.dtype)


def latent_attention(
    op: LatentAttention,
    q: Tensor,
    q_rope: Tensor,
    latent: Tensor,
    k_rope: Tensor,
    key_up: Tensor,
    value_up: Tensor,
    cache: Tensors,
    meta: Tensors,
) -> Tensor:
    """Absorbs both matrices into the queries' side, so that all heads attend to the latents."""
    _store(cache, (latent, k_rope), meta)
    rows, size = q.shape[0], latent.shape[1]
    q = q.reshape(rows, op.heads, -1)
    absorbed = torch.einsum("thk,hkl->thl", q, key_up.reshape(op.heads, -1, size))
    queries = torch.cat([absorbed, q_rope.reshape(rows, op.heads, -1)], -1).float() * op.scale
    mixed = _attend(queries[:, None], cache, (0, 1), 0, meta, None, None, None).to(q.dtype)
    mixed, value_up = mixed.reshape(rows, op.heads, size), value_up.reshape(op.heads, -1, size)
    return torch.einsum("thl,hvl->thv", mixed, value_up).reshape(rows, -1)


def _store(cache: Tensors, values: Tensors, meta: Tensors) -> None:
    for i, new in enumerate(values):
        kv_storage.write(cache, i, meta[0], meta[1], new)


def _attend(
    queries: Tensor,
    cache: Tensors,
    key_stores: tuple[int, ...],
    value_store: int,
    meta: Tensors,
    window: int | None,
    chunk: int | None,
    sinks: Tensor | None,
    ahead: Tensor | None = None,
) -> Tensor:
    """`queries` are scaled, and [tokens, kv_heads, group, size].

    The stores are indices into `cache`. A key spans all of `key_stores`.
    """
    kv_heads, outputs = queries.shape[1], []
    for i in range(3, len(meta), 4):
        rows, positions, table, first = meta[i : i + 4]
        q = queries.index_select(0, rows.reshape(-1)).reshape(*rows.shape, *queries.shape[1:])
        k = torch.cat([kv_storage.read(cache, store, table, kv_heads) for store in key_stores], -1)
        v = kv_storage.read(cache, value_store, table, kv_heads)
        keys = first[:, None] + torch.arange(k.shape[1], dtype=first.dtype, device=q.device)
        ages = positions[..., None] - keys[:, None]  # [sequences, count, keys]
        if ahead is None:
            visible = ages >= 0
        else:
            reach = ahead.index_select(0, rows.reshape(-1)).reshape(*rows.shape, 1)
            visible = ages >= -reach.to(ages.dtype)
        if window is not None:
            visible = visible & (ages < window)
        if chunk is not None:
            visible = visible & (ages <= positions[..., None] % chunk)
        # Slots that are not yet written may hold NaN, which a weight of zero would not cancel.
        v = torch.where(visible.any(1)[..., None, None], v, torch.zeros_like(v))

        scores = torch.einsum("sqhgd,skhd->shgqk", q, k)
        scores = torch.where(visible[:, None, None], scores, torch.full_like(scores, MASKED))
        if sinks is not None:
            scores = torch.cat([scores, sinks.expand(*scores.shape[:-1], 1)], -1)
        weights = scores.softmax(-1)[..., : k.shape[1]]
        outputs.append(torch.einsum("shgqk,skhd->sqhgd", weights, v).flatten(0, 1).flatten(1))
    return torch.cat(outputs).index_select(0, meta[2])
