"""Paged attention on static shapes. Gaudi has no paged kernel, so the blocks are gathered first.

A mask or a weight of zero does not cancel NaN, and another pass over the gathered blocks would
double the cost of a step. So the cache holds only moderate numbers: a token that overflows is
stored as zeros and marked, and whatever sees a marked token gives NaN.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from habana_frameworks.torch.hpex.kernels import FusedSDPA
from numpy.typing import NDArray
from torch import Tensor

from core.plugin import Attention, Batch, CacheTensor, Graph, Linear, Settings
from core.reference import TorchAttention, flat_blocks
from core_plugin_hpu.runtime import bridge

MASKED = -1e30  # Finite, so that a block in which nothing is visible gives no NaN.
LARGEST = 1e12
"""Anything larger counts as an overflow. The score of two such vectors stays far from `MASKED`."""
MAX_PAIRS = 1 << 22
"""The most (query, key) pairs scored at once, where the fused kernel cannot be used."""


class HpuAttention(TorchAttention):
    """The cache is K and V, each [slots, kv_heads, head_size], and a mark for each slot.

    `meta` is each token's slot, the blocks to read and the offsets within a block. For prefill, the
    positions follow. For decode, each block's sequence follows, and how far past the block's start
    that sequence's token lies.
    """

    _wide = False
    """Whether decoding multiplies queries and keys in float32."""

    def select(self, graph: Graph) -> None:
        """A bias makes keys so large, as in Qwen2, that 16-bit scores are off by whole units."""
        keys = [node.inputs[1] for node in graph.attentions]
        while keys and not self._wide:
            op, sources = (node := keys.pop()).op, node.inputs
            self._wide = isinstance(op, Linear) and op.bias is not None
            keys += () if isinstance(op, Linear) else sources[:1]

    def cache(self, op: Attention, blocks: int, settings: Settings) -> tuple[CacheTensor, ...]:
        shape = (blocks * settings.block_size, op.kv_heads, op.head_size)
        return *(CacheTensor(shape, settings.dtype),) * 2, CacheTensor(shape[:1], settings.dtype)

    def prepare(self, batch: Batch) -> tuple[NDArray[Any], ...]:
        assert batch.shape is not None, "Every step on a Gaudi is padded to a bucket"
        slots = batch.slots().astype(np.int64)  # As `index_copy_` demands.
        offsets = np.arange(batch.block_size, dtype=np.int32)
        if not batch.shape.total_blocks:
            return slots, batch.block_table[0], offsets, batch.positions()
        blocks, owners, reach = flat_blocks(batch)
        return slots, blocks, offsets, owners, reach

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
        sound = _is_sound(k) & _is_sound(v)
        for store, new in (cache[0], k), (cache[1], v):
            store.index_copy_(0, meta[0], _keep(sound, new).reshape(-1, op.kv_heads, op.head_size))
        cache[2].index_copy_(0, meta[0], (~sound[:, 0]).to(k.dtype))
        return self.attend_written(op, q, cache, meta)

    def attend_written(
        self, op: Attention, q: Tensor, cache: tuple[Tensor, ...], meta: tuple[Tensor, ...]
    ) -> Tensor:
        """For layers that share a cache, since a compiler may copy all of it for a second write."""
        _, blocks, offsets, *rest = meta
        k, v, marks = (
            x.view(-1, offsets.shape[0], *x.shape[1:]).index_select(0, blocks) for x in cache
        )
        sound = _is_sound(q)
        if len(rest) == 1:
            keys = k.flatten(0, 1), v.flatten(0, 1), marks.flatten()
            mixed, unmarked = _prefill(op, _keep(sound, q), *keys, rest[0])
        else:
            owners, visible = rest[0], _visible(op, rest[1], offsets)
            mixed, unmarked = _decode(op, _keep(sound, q), k, v, marks, owners, visible, self._wide)
        # NaN as 0 / 0, since the bridge takes an op with that constant out of the compiled graph.
        factor = (sound & unmarked).to(q.dtype)
        return mixed * factor / factor

    def working_bytes(self, op: Attention, settings: Settings) -> int:
        size, most = settings.block_size, 0
        for shape in settings.shapes:
            keys = (shape.total_blocks or shape.blocks) * size
            if shape.total_blocks:
                each = op.heads * (3 * size + 3 * op.head_size) + 2 * shape.sequences
                scratch = shape.total_blocks * each
            else:  # The mask, and the scores of a slice of the chunk.
                pairs = shape.tokens * keys
                scratch = 2 * pairs + 4 * shape.tokens * op.heads * op.head_size
                scratch += 3 * op.heads * min(pairs, max(MAX_PAIRS, keys))
            most = max(most, scratch + 4 * keys * op.kv_heads * op.head_size)
        return 4 * most


def _visible(op: Attention, queries: Tensor, keys: Tensor) -> Tensor:
    """[queries, keys], from the positions of both."""
    age = queries[:, None] - keys
    return age >= 0 if op.window is None else (age >= 0) & (age < op.window)


def _is_sound(x: Tensor) -> Tensor:
    """[rows, 1]. By a sum, since a card's maximum may drop NaN."""
    return x.abs().sum(1, keepdim=True) < LARGEST


def _keep(wanted: Tensor, x: Tensor, otherwise: float = 0) -> Tensor:
    return torch.where(wanted, x, x.new_full((), otherwise))


def _scores(op: Attention, q: Tensor, k: Tensor, visible: Tensor, wide: bool) -> Tensor:
    if wide:
        q, k = q.float(), k.float()
    scores = (q @ k.transpose(-1, -2)).float() * op.scale
    if op.soft_cap is not None:
        scores = torch.tanh(scores / op.soft_cap) * op.soft_cap
    return _keep(visible, scores, MASKED)


def _prefill(
    op: Attention, q: Tensor, k: Tensor, v: Tensor, marks: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor]:
    """One sequence's chunk, against [keys, kv_heads, head_size]; and which rows see no mark."""
    tokens, count = q.shape[0], k.shape[0]
    keys = torch.arange(count, dtype=positions.dtype, device=q.device)
    marked = marks > 0
    if op.window is not None:  # The spare block stands for those that were freed.
        marked = marked & (keys > positions[:1] - op.window)
    unmarked = positions[:, None] < _keep(marked, keys.float(), count).amin(0)

    # Among few keys, each query goes to its own position, and the kernel skips what lies ahead.
    is_causal = count < 2 * tokens and (op.window or count) >= count and op.soft_cap is None
    if is_causal:
        q = q.index_select(0, (keys - positions[:1]).clamp(0, tokens - 1))
    q, k, v = (x.transpose(0, 1) for x in (q.reshape(-1, op.heads, op.head_size), k, v))
    visible = None if is_causal else _visible(op, positions, keys)

    mixed: Tensor
    if visible is None or op.soft_cap is None:
        mask = None if visible is None else _keep(visible, q.new_zeros(()), MASKED)[None, None]
        softmax = "fp32" if q.dtype == torch.bfloat16 else "None"
        # No dropout; recompute, which keeps no scores.
        arguments = (mask, 0.0, is_causal, op.scale, softmax, True)
        mixed = FusedSDPA.apply(q[None], k[None], v[None], *arguments)
    else:
        q, step = q.reshape(op.kv_heads, -1, tokens, op.head_size), max(MAX_PAIRS // count, 1)
        slices = []
        for start in range(0, tokens, step):
            own = slice(start, start + step)
            scores = _scores(op, q[:, :, own], k[:, None], visible[own], wide=False)
            slices.append(scores.softmax(-1).to(v.dtype) @ v[:, None])
        mixed = torch.cat(slices, 2)
    mixed = mixed.reshape(op.heads, -1, op.head_size).transpose(0, 1).flatten(1)
    return mixed.index_select(0, positions) if is_causal else mixed, unmarked


def _decode(
    op: Attention,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    marks: Tensor,
    owners: Tensor,
    visible: Tensor,
    wide: bool,
) -> tuple[Tensor, Tensor]:
    """A token of each sequence, against one flat list of [blocks, block_size, kv_heads, head_size].

    Each block is scored for its owner's query, so the work follows the sum of the contexts rather
    than the longest. Only the softmax's maximum and the final sums go across blocks.
    """
    sequences, blocks = q.shape[0], k.shape[0]
    rows = torch.arange(sequences, dtype=owners.dtype, device=q.device)
    owns = (rows[:, None] == owners).to(q.dtype)  # [sequences, blocks]

    queries = q.index_select(0, owners).reshape(blocks, op.kv_heads, -1, op.head_size)
    scores = _scores(op, queries, k.transpose(1, 2), visible[:, None, None], wide)
    peaks = scores.new_full((sequences, op.heads), MASKED)
    peaks.index_reduce_(0, owners, scores.amax(-1).reshape(blocks, op.heads), "amax")
    weights = torch.exp(scores - peaks.index_select(0, owners).reshape(blocks, op.kv_heads, -1, 1))
    sums = owns @ (weights.to(v.dtype) @ v.transpose(1, 2)).reshape(blocks, -1)

    totals = owns.float() @ weights.sum(-1).reshape(blocks, op.heads)
    totals = _keep(totals != 0, totals, 1)  # A padding sequence has no blocks.
    mixed = (sums.reshape(sequences, op.heads, -1) / totals[..., None]).reshape(q.shape)
    return mixed.to(q.dtype), owns @ _keep(visible, marks).sum(1, keepdim=True) == 0
