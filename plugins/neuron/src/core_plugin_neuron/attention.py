"""Paged attention on static shapes, of ops that the Neuron compiler takes."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from core.plugin import Attention, Batch, CacheTensor, Settings
from core.reference import TorchAttention, attend_flat, flat_blocks, flat_working_bytes

MASKED = -1e30  # Finite, since Trn1 can turn an infinity into NaN.


class NeuronAttention(TorchAttention):
    """K and V are each [blocks, block_size, kv_heads * head_size], and are written once a step,
    in place, so that the compiler can give a graph's output the memory of its input.

    `meta` is each token's block and offset. The arrays of `flat_blocks` follow, if contexts are
    summed; and otherwise the block table, and the positions as [sequences, tokens of each].
    """

    def cache(self, op: Attention, blocks: int, settings: Settings) -> tuple[CacheTensor, ...]:
        shape = (blocks, settings.block_size, op.kv_heads * op.head_size)
        return (CacheTensor(shape, settings.dtype),) * 2

    def prepare(self, batch: Batch) -> tuple[NDArray[Any], ...]:
        written = divmod(batch.slots(), batch.block_size)
        if batch.shape and batch.shape.total_blocks:
            return *written, *flat_blocks(batch)
        return *written, batch.block_table, batch.positions().reshape(len(batch.block_table), -1)

    def working_bytes(self, op: Attention, settings: Settings) -> int:
        sizes = [
            flat_working_bytes(op, shape.sequences, shape.total_blocks, settings.block_size)
            for shape in settings.shapes
        ]
        if rectangles := tuple(shape for shape in settings.shapes if not shape.total_blocks):
            sizes.append(super().working_bytes(op, replace(settings, shapes=rectangles)))
        return max(sizes, default=0)

    def attend(
        self,
        op: Attention,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cache: tuple[Tensor, ...],
        meta: tuple[Tensor, ...],
    ) -> Tensor:
        block, offset = meta[:2]
        for store, new in (cache[0], k), (cache[1], v):
            store.index_put_((block, offset), new)
        return self.attend_written(op, q, cache, meta)

    def attend_written(
        self, op: Attention, q: Tensor, cache: tuple[Tensor, ...], meta: tuple[Tensor, ...]
    ) -> Tensor:
        """For layers that share a cache, since XLA would copy all of it for a second write."""
        table, *rest = meta[2:]
        keys, values = [  # By index_select, since `torch.gather` lowers to uint32.
            store.index_select(0, table.reshape(-1)).reshape(
                table.shape[0], -1, op.kv_heads, op.head_size
            )
            for store in cache
        ]
        if table.dim() == 1:
            return attend_flat(op, q, keys, values, *rest)
        [positions] = rest
        sequences, count = positions.shape
        places = torch.arange(keys.shape[1], dtype=positions.dtype, device=q.device)
        # Slots that are not yet written may hold NaN, which a weight of zero would not cancel.
        live = places <= positions.amax(1, keepdim=True)
        visible = places <= positions[..., None]  # [sequences, count, keys]
        if op.window is not None:  # So may the spare block, which stands for those that were freed.
            live = live & (places > positions[:, :1] - op.window)
            visible = visible & (places > positions[..., None] - op.window)
        values = torch.where(live[..., None, None], values, torch.zeros_like(values))

        # In bfloat16, a score of 20 would be off by up to 0.06, and so its weight by 6%.
        queries = q.reshape(sequences, count, op.kv_heads, -1, op.head_size).float() * op.scale
        scores = torch.einsum("sqhgd,skhd->shgqk", queries, keys.float())
        if op.soft_cap is not None:
            scores = torch.tanh(scores / op.soft_cap) * op.soft_cap
        scores = torch.where(visible[:, None, None], scores, torch.full_like(scores, MASKED))
        mixed = torch.einsum("shgqk,skhd->sqhgd", scores.softmax(-1).to(q.dtype), values)
        return mixed.reshape(q.shape)
