"""Paged attention in plain torch: gather each sequence's blocks, then two matrix products."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from core.plugin import Attention, Batch, CacheTensor, Settings
from core.reference import kv_storage
from core.reference.rectangles import rectangles, token_order

Tensors = tuple[Tensor, ...]

MASKED = -1e30  # Finite, since infinities turn into NaN on some devices.

# Without static shapes, a group is split at these sizes, which bounds scratch memory.
MAX_PAIRS = 1 << 22  # Query-key pairs.
MAX_GATHERED = 1 << 16  # Keys gathered from the cache.


class TorchAttention:
    """The KV cache is two tensors, each [blocks, block_size, kv_heads, head_size].

    With `kv_cache_dtype="fp8"` they hold E4M3 codes as uint8, and two more hold their float32
    scales, each [blocks, block_size, kv_heads]. A step reads its own keys and values as rounded.

    Sequences are attended in rectangular groups. `meta` holds each token's block and offset, the
    permutation that restores token order, and then each group's rows, positions and block table.
    """

    def cache(self, op: Attention, blocks: int, settings: Settings) -> tuple[CacheTensor, ...]:
        shape = (blocks, settings.block_size, op.kv_heads, op.head_size)
        plain = (CacheTensor(shape, settings.dtype),) * 2
        return kv_storage.in_fp8(plain, op.kv_heads) if settings.kv_cache_dtype == "fp8" else plain

    def prepare(self, batch: Batch) -> tuple[NDArray[Any], ...]:
        positions, slots = batch.positions(), np.divmod(batch.slots(), batch.block_size)
        if shape := batch.shape:  # Already rectangular: one prefill chunk, or all decodes.
            rows = np.arange(shape.tokens, dtype=np.int32).reshape(shape.sequences, -1)
            return *slots, rows.ravel(), rows, positions[rows], batch.block_table

        blocks = -(-(batch.cached + np.diff(batch.starts)) // batch.block_size)
        groups = []
        # A rectangle's contexts are within a factor of two.
        for members, all_rows in rectangles(batch, [n.bit_length() for n in blocks.tolist()]):
            count, width = all_rows.shape[1], blocks[members].max()
            keys = width * batch.block_size
            for some in in_runs(members, min(MAX_GATHERED // keys, MAX_PAIRS // (count * keys))):
                for offsets in in_runs(np.arange(count, dtype=np.int32), MAX_PAIRS // keys):
                    rows = batch.starts[some, None] + offsets
                    groups += [rows, positions[rows], batch.block_table[some, :width]]
        return *slots, token_order(groups[::3]), *groups

    def attend(
        self, op: Attention, q: Tensor, k: Tensor, v: Tensor, cache: Tensors, meta: Tensors
    ) -> Tensor:
        block, offset, order, *groups = meta
        for i, new in enumerate((k, v)):
            kv_storage.write(cache, i, block, offset, new.reshape(-1, op.kv_heads, op.head_size))
        outputs = [_attend(op, q, cache, *groups[i : i + 3]) for i in range(0, len(groups), 3)]
        return torch.cat(outputs).index_select(0, order).to(q.dtype)

    def working_bytes(self, op: Attention, settings: Settings) -> int:
        """The most scratch memory that `attend` needs. Override it along with `attend`."""
        if shapes := settings.shapes:
            pairs = max(s.tokens * s.blocks for s in shapes) * settings.block_size
            keys = max(s.sequences * s.blocks for s in shapes) * settings.block_size
        else:
            context = settings.max_model_len
            pairs = min(settings.max_num_batched_tokens * context, max(MAX_PAIRS, context))
            keys = min(settings.max_num_seqs * context, max(MAX_GATHERED, context))
        return 4 * (3 * op.heads * pairs + 4 * op.kv_heads * op.head_size * keys)


def _attend(
    op: Attention, q: Tensor, cache: Tensors, rows: Tensor, positions: Tensor, table: Tensor
) -> Tensor:
    """Attention for one rectangular group. `rows` and `positions` are [sequences, count]."""
    sequences, count = rows.shape
    heads = (op.kv_heads, op.heads // op.kv_heads, op.head_size)
    q = q.index_select(0, rows.reshape(-1)).reshape(sequences, count, *heads).float()
    k = kv_storage.read(cache, 0, table, op.kv_heads)
    v = kv_storage.read(cache, 1, table, op.kv_heads)
    keys = torch.arange(k.shape[1], dtype=positions.dtype, device=q.device)
    visible = keys <= positions[..., None]  # [sequences, count, keys]
    # Slots that are not yet written may hold NaN, which a weight of zero would not cancel.
    live = visible.any(1)
    if op.window is not None:  # So may the spare block, which stands for those that were freed.
        live = live & (keys > positions[:, :1] - op.window)
        visible = visible & (keys > positions[..., None] - op.window)
    v = torch.where(live[..., None, None], v, torch.zeros_like(v))

    scores = torch.einsum("sqhgd,skhd->shgqk", q * op.scale, k)
    if op.soft_cap is not None:
        scores = torch.tanh(scores / op.soft_cap) * op.soft_cap
    scores = torch.where(visible[:, None, None], scores, torch.full_like(scores, MASKED))
    mixed = torch.einsum("shgqk,skhd->sqhgd", scores.softmax(-1), v)
    return mixed.reshape(sequences * count, -1)


def in_runs(items: Any, size: int) -> list[Any]:
    size = max(size, 1)
    return [items[start : start + size] for start in range(0, len(items), size)]
