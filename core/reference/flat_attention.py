"""Decode attention over one flat list of blocks, for `Buckets.summed_context`.

Each block is scored for its owner's query, so the work follows the sum of the contexts rather than
the longest. Only the softmax's maximum and the final sums go across blocks. Nothing here sorts,
scatters, multiplies integers or holds a constant that is not finite.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from core.plugin import SPARE_BLOCK, Attention, Batch
from core.plugin.step import Ints

MASKED = -1e30


def flat_blocks(batch: Batch) -> tuple[Ints, Ints, Ints]:
    """The blocks that a padded decode step reads; each one's sequence; and how far past the
    block's start that sequence's token lies.
    """
    assert batch.shape is not None, "Only a padded step has a total of blocks"
    counts = (batch.cached // batch.block_size + 1) * np.diff(batch.starts)
    owners = np.repeat(np.arange(len(counts)), counts)
    places = np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
    # A padding block joins the first sequence, and lies wholly in its future.
    fields = np.repeat(np.array([[SPARE_BLOCK], [0], [-1]], np.int32), batch.shape.total_blocks, 1)
    reach = batch.cached[owners] - places * batch.block_size
    fields[:, : len(owners)] = batch.block_table[owners, places], owners, reach
    return fields[0], fields[1], fields[2]


def attend_flat(
    op: Attention, q: Tensor, k: Tensor, v: Tensor, owners: Tensor, reach: Tensor
) -> Tensor:
    """`k` and `v` are [blocks, block_size, kv_heads, head_size], gathered by `flat_blocks`."""
    sequences, (blocks, size) = q.shape[0], k.shape[:2]
    owns = torch.arange(sequences, dtype=owners.dtype, device=q.device)[:, None] == owners
    age = reach[:, None] - torch.arange(size, dtype=reach.dtype, device=q.device)
    visible = age >= 0 if op.window is None else (age >= 0) & (age < op.window)

    # In bfloat16, a score of 20 would be off by up to 0.06, and so its weight by 6%.
    queries = (q.float() * op.scale).index_select(0, owners)
    queries = queries.reshape(blocks, op.kv_heads, -1, op.head_size)
    scores = torch.einsum("bhgd,bkhd->bhgk", queries, k.float())
    if op.soft_cap is not None:
        scores = torch.tanh(scores / op.soft_cap) * op.soft_cap
    scores = _keep(visible[:, None, None], scores, MASKED)
    peaks = _keep(owns[..., None], scores.amax(-1).reshape(blocks, op.heads), MASKED).amax(1)
    weights = torch.exp(scores - peaks.index_select(0, owners).reshape(blocks, op.kv_heads, -1, 1))
    v = _keep(visible[..., None, None], v)  # Slots that are not yet written may hold NaN.
    mixed = torch.einsum("bhgk,bkhd->bhgd", weights.to(v.dtype), v).float()

    # The product below would carry one sequence's NaN into all, so NaN goes by way of the totals.
    check = mixed.sum(-1, keepdim=True)
    spoilt = check - check  # NaN if it is not finite, and otherwise zero.
    sums = owns.float() @ _keep(spoilt == 0, mixed).reshape(blocks, -1)
    masses = (weights.sum(-1, keepdim=True) + spoilt).reshape(blocks, op.heads)
    totals = _keep(owns[..., None], masses).sum(1)
    totals = _keep(totals != 0, totals, 1)  # A padding sequence has no blocks.
    return (sums.reshape(sequences, op.heads, -1) / totals[..., None]).reshape(q.shape).to(q.dtype)


def flat_working_bytes(op: Attention, sequences: int, blocks: int, block_size: int) -> int:
    """The most scratch memory of `attend_flat`, with the gathered blocks."""
    each = op.heads * (3 * block_size + 3 * op.head_size + 2 * sequences)
    return 4 * blocks * (each + 4 * block_size * op.kv_heads * op.head_size)


def _keep(wanted: Tensor, x: Tensor, otherwise: float = 0) -> Tensor:
    """Unlike a weight of zero or an additive mask, this also cancels NaN."""
    return torch.where(wanted, x, x.new_full((1,), otherwise))
