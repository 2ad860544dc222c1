"""Paged attention on static shapes. Gaudi has no paged kernel, so the blocks are gathered first."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from habana_frameworks.torch.hpex.kernels import FusedSDPA
from numpy.typing import NDArray
from torch import Tensor

from core.plugin import SPARE_BLOCK, Attention, Batch, CacheTensor, Settings
from core.reference import TorchAttention
from core_plugin_hpu.runtime import bridge

MASKED = -1e30  # Finite, so that a block in which nothing is visible gives no NaN.
MAX_PAIRS = 1 << 22
"""The most (query, key) pairs scored at once, where the fused kernel cannot be used."""


class HpuAttention(TorchAttention):
    """The cache is K and V, each [slots, kv_heads, head_size].

    `meta` is each token's slot, the blocks to read and the offsets within a block. For prefill, the
    positions follow. For decode, each block's sequence follows, and how far past the block's start
    that sequence's token lies.
    """

    def cache(self, op: Attention, blocks: int, settings: Settings) -> tuple[CacheTensor, ...]:
        shape = (blocks * settings.block_size, op.kv_heads, op.head_size)
        return (CacheTensor(shape, settings.dtype),) * 2

    def prepare(self, batch: Batch) -> tuple[NDArray[Any], ...]:
        assert batch.shape is not None, "Every step on a Gaudi is padded to a bucket"
        slots = batch.slots().astype(np.int64)  # As `index_copy_` demands.
        offsets = np.arange(batch.block_size, dtype=np.int32)
        if not batch.shape.total_blocks:
            return slots, batch.block_table[0], offsets, batch.positions()

        total = batch.shape.total_blocks
        counts = (batch.cached // batch.block_size + 1) * np.diff(batch.starts)
        owners = np.repeat(np.arange(len(counts)), counts)
        places = np.arange(len(owners)) - (counts.cumsum() - counts)[owners]

        def padded(values: NDArray[Any], fill: int) -> NDArray[np.int32]:
            array = np.full(total, fill, np.int32)
            array[: len(values)] = values
            return array

        # A padding block joins the first sequence, and lies wholly in its future.
        blocks = padded(batch.block_table[owners, places], SPARE_BLOCK)
        reach = padded(batch.cached[owners] - places * batch.block_size, -1)
        return slots, blocks, offsets, padded(owners, 0), reach

    def attend(
        self,
        op: Attention,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cache: tuple[Tensor, ...],
        meta: tuple[Tensor, ...],
    ) -> Tensor:
        bridge.flush()  # Ending the graph here makes every layer's graph equal: one compilation.
        for store, new in zip(cache, (k, v), strict=True):
            store.index_copy_(0, meta[0], new.reshape(-1, op.kv_heads, op.head_size))
        return self.attend_written(op, q, cache, meta)

    def attend_written(
        self, op: Attention, q: Tensor, cache: tuple[Tensor, ...], meta: tuple[Tensor, ...]
    ) -> Tensor:
        """For layers that share a cache, since a compiler may copy all of it for a second write."""
        _, blocks, offsets, *rest = meta
        heads = (op.kv_heads, op.head_size)
        k, v = (x.view(-1, offsets.shape[0], *heads).index_select(0, blocks) for x in cache)
        if len(rest) == 1:
            return _prefill(op, q, k.flatten(0, 1), v.flatten(0, 1), rest[0])
        owners, reach = rest
        return _decode(op, q, k, v, owners, _visible(op, reach, offsets))

    def working_bytes(self, op: Attention, settings: Settings) -> int:
        size, most = settings.block_size, 0
        for shape in settings.shapes:
            keys = (shape.total_blocks or shape.blocks) * size
            if shape.total_blocks:
                each = 3 * size + 3 * op.head_size + 2 * shape.sequences
                scratch = shape.total_blocks * op.heads * each
            else:  # The mask, and the scores of a slice of the chunk.
                pairs = shape.tokens * keys
                scratch = 2 * pairs + 3 * op.heads * min(pairs, max(MAX_PAIRS, keys))
            most = max(most, scratch + 4 * keys * op.kv_heads * op.head_size)
        return 4 * most


def _visible(op: Attention, queries: Tensor, keys: Tensor) -> Tensor:
    """[queries, keys], from the positions of both."""
    age = queries[:, None] - keys
    return age >= 0 if op.window is None else (age >= 0) & (age < op.window)


def _keep(wanted: Tensor, x: Tensor, otherwise: float = 0) -> Tensor:
    """Unlike a weight of zero or an additive mask, this also cancels NaN."""
    return torch.where(wanted, x, x.new_full((), otherwise))


def _scores(op: Attention, q: Tensor, k: Tensor, visible: Tensor) -> Tensor:
    """In float32: with some models' large keys, bfloat16 would be off by whole units."""
    scores = (q.float() * op.scale) @ k.float().transpose(-1, -2)
    if op.soft_cap is not None:
        scores = torch.tanh(scores / op.soft_cap) * op.soft_cap
    return _keep(visible, scores, MASKED)


def _prefill(op: Attention, q: Tensor, k: Tensor, v: Tensor, positions: Tensor) -> Tensor:
    """Prefill of one sequence, against keys and values of [keys, kv_heads, head_size]."""
    tokens, count = q.shape[0], k.shape[0]
    keys = torch.arange(count, dtype=positions.dtype, device=q.device)
    live = keys <= positions.amax(0)
    if op.window is not None:  # The spare block stands for those that were freed.
        live = live & (keys > positions[:1] - op.window)
    k, v = (_keep(live[:, None, None], x).transpose(0, 1) for x in (k, v))
    q = q.reshape(tokens, op.heads, op.head_size).transpose(0, 1)
    visible = _visible(op, positions, keys)

    mixed: Tensor
    if op.soft_cap is None:
        mask = _keep(visible, q.new_zeros(()), MASKED)[None, None]
        softmax = "fp32" if q.dtype == torch.bfloat16 else "None"
        # No dropout; not causal, since the mask has that; recompute, which keeps no scores.
        arguments = (mask, 0.0, False, op.scale, softmax, True)
        mixed = FusedSDPA.apply(q[None], k[None], v[None], *arguments)
    else:
        q, step = q.reshape(op.kv_heads, -1, tokens, op.head_size), max(MAX_PAIRS // count, 1)
        slices = []
        for start in range(0, tokens, step):
            scores = _scores(op, q[:, :, start : start + step], k[:, None], visible[start:][:step])
            slices.append(scores.softmax(-1).to(v.dtype) @ v[:, None])
        mixed = torch.cat(slices, 2)
    return mixed.reshape(op.heads, tokens, op.head_size).transpose(0, 1).reshape(tokens, -1)


def _decode(
    op: Attention, q: Tensor, k: Tensor, v: Tensor, owners: Tensor, visible: Tensor
) -> Tensor:
    """A token of each sequence, against one flat list of [blocks, block_size, kv_heads, head_size].

    Each block is scored for its owner's query, so the work follows the sum of the contexts rather
    than the longest. Only the softmax's maximum and the final sums go across blocks.
    """
    sequences, blocks = q.shape[0], k.shape[0]
    rows = torch.arange(sequences, dtype=owners.dtype, device=q.device)
    owns = rows[:, None] == owners  # [sequences, blocks]

    queries = q.index_select(0, owners).reshape(blocks, op.kv_heads, -1, op.head_size)
    scores = _scores(op, queries, k.transpose(1, 2), visible[:, None, None])
    peaks = _keep(owns[..., None], scores.amax(-1).reshape(blocks, op.heads), MASKED).amax(1)
    weights = torch.exp(scores - peaks.index_select(0, owners).reshape(blocks, op.kv_heads, -1, 1))
    mixed = weights.to(v.dtype) @ _keep(visible[..., None, None], v).transpose(1, 2)

    # The product below would carry one sequence's NaN into all, so NaN goes by way of the totals.
    finite = mixed.float().sum(-1, keepdim=True).isfinite()
    sums = owns.float() @ _keep(finite, mixed).reshape(blocks, -1).float()
    masses = _keep(finite, weights.sum(-1, keepdim=True), math.nan).reshape(blocks, op.heads)
    totals = _keep(owns[..., None], masses).sum(1)
    totals = _keep(totals != 0, totals, 1)  # A padding sequence has no blocks.
    return (sums.reshape(sequences, op.heads, -1) / totals[..., None]).reshape(q.shape).to(q.dtype)
