"""The reference of attention that looks both ways, and so needs no cache."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from core.graph.ops import GroupedQuery
from core.plugin import Batch, EncoderAttention, RangeAttention, Settings
from core.reference.attention import MASKED, MAX_PAIRS, in_runs
from core.reference.rectangles import rectangles, token_order

Tensors = tuple[Tensor, ...]


def prepare_sequences(batch: Batch) -> tuple[NDArray[Any], ...]:
    """The `meta` of an op whose cache is `WholeSequence`.

    It holds the permutation that restores token order. Then come three arrays for each rectangle:
    the rows of its queries and those of its keys, and each sequence's length without padding.
    """
    lengths = np.diff(batch.starts)
    groups: list[NDArray[Any]] = []
    for members, rows in rectangles(batch):
        count = rows.shape[1]
        for some in in_runs(np.arange(len(members)), MAX_PAIRS // count**2):
            groups += [rows[some], rows[some], lengths[members[some]]]
    return token_order(groups[::3]), *groups


def encoder_working_bytes(
    op: EncoderAttention | RangeAttention, tokens: int, settings: Settings
) -> int:
    """The most scratch memory that the reference needs in a step of so many tokens."""
    length = tokens if settings.shapes else settings.max_model_len
    at_once = length  # The pairs of one query, or of one block of them.
    if isinstance(op, RangeAttention):
        length, at_once = 3 * op.longest, 3 * op.longest**2
    pairs = min(tokens * length, max(MAX_PAIRS, at_once))
    return 4 * op.heads * (4 * pairs + 6 * tokens * op.head_size)


def encoder_attention(
    op: EncoderAttention,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    cache: Tensors,
    meta: Tensors,
) -> Tensor:
    outputs = []
    for i in range(1, len(meta), 3):
        queries, keys, lengths = meta[i : i + 3]
        own, others, values = _heads(op, q, queries), _heads(op, k, keys), _heads(op, v, keys)
        present = (keys - keys[:, :1] < lengths[:, None])[:, None]
        step, parts = max(MAX_PAIRS // keys.shape[1], 1), []
        for start in range(0, queries.shape[1], step):
            distances = keys[0, None, :] - queries[0, start : start + step, None]
            visible, added = present, None
            if op.radius is not None:
                visible = visible & (distances.abs() <= min(op.radius, keys.shape[1]))
            if bias is not None:
                reach = bias.shape[1] // 2
                columns = (distances.clamp(-reach, reach) + reach).reshape(-1)
                added = bias.index_select(1, columns).reshape(op.kv_heads, -1, *distances.shape)
            parts.append(_mixed(op, own[:, start : start + step], others, values, visible, added))
        outputs.append(torch.cat(parts, 1).flatten(0, 1))
    return torch.cat(outputs).index_select(0, meta[0]).to(q.dtype)


def range_attention(
    op: RangeAttention,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    reach: Tensor,
    cache: Tensors,
    meta: Tensors,
) -> Tensor:
    """Cuts the rows into blocks of `op.longest`, each of which sees itself and its neighbours."""
    rows, size = q.shape[0], op.longest
    step, outputs = max(MAX_PAIRS // (3 * size * size), 1) * size, []
    for start in range(0, rows, step):
        firsts = torch.arange(
            start, min(start + step, rows), size, dtype=torch.int32, device=q.device
        )
        keys = firsts[:, None] + torch.arange(-size, 2 * size, dtype=torch.int32, device=q.device)
        queries = keys[:, size : 2 * size].clamp(max=rows - 1)
        limits = reach.index_select(0, queries.reshape(-1)).reshape(-1, size, 2).to(keys.dtype)
        distances = keys[:, None] - queries[..., None]
        visible = (distances >= -limits[..., :1]) & (distances <= limits[..., 1:])
        keys = keys.clamp(0, rows - 1)
        heads = _heads(op, q, queries), _heads(op, k, keys), _heads(op, v, keys)
        outputs.append(_mixed(op, *heads, visible, None).flatten(0, 1).to(q.dtype))
    return torch.cat(outputs)[:rows]


def _heads(op: GroupedQuery, x: Tensor, rows: Tensor) -> Tensor:
    """[sequences, rows of each, KV heads, the heads that share one, head size], in float32."""
    chosen = x.index_select(0, rows.reshape(-1))
    return chosen.reshape(*rows.shape, op.kv_heads, -1, op.head_size).float()


def _mixed(
    op: GroupedQuery, q: Tensor, k: Tensor, v: Tensor, visible: Tensor, bias: Tensor | None
) -> Tensor:
    """[sequences, queries, width]. `visible` broadcasts to [sequences, queries, keys]."""
    scores = torch.einsum("sqhgd,skhd->shgqk", q * op.scale, k[:, :, :, 0])
    if bias is not None:
        scores = scores + bias.float()
    scores = torch.where(visible[:, None, None], scores, torch.full_like(scores, MASKED))
    return torch.einsum("shgqk,skhd->sqhgd", scores.softmax(-1), v[:, :, :, 0]).flatten(2)
