"""The references of the recurrent ops. Each of an op's cache tensors is float32 [slots, *shape].

Mamba 2 and the gated delta rule are both linear attention with a decay, and share one chunked scan.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from core.errors import BackendError
from core.plugin import (
    SPARE_BLOCK,
    SPARE_SLOT,
    Batch,
    CausalConv,
    GatedDelta,
    Settings,
    SsmScan,
    State,
)
from core.reference.rectangles import rectangles, token_order

Tensors = tuple[Tensor, ...]

CHUNK = 64
"""The tokens that a scan takes at once, as matrix products."""


def prepare_states(batch: Batch) -> tuple[NDArray[Any], ...]:
    """The `meta` of an op with a `State`.

    It holds the permutation that restores token order. Then come five arrays for each rectangle:
    its rows, [sequences, count], and for each sequence how many of them are not padding, how many
    tokens came before, the slot to read and the slot to write.
    """
    slots = batch.state_slots
    if slots is None:
        if (batch.block_table != SPARE_BLOCK).any():
            raise BackendError(
                "The worker made a Batch of its own without state_slots, so it cannot run this "
                "recurrent model; upgrade its plugin, or use another device"
            )
        slots = np.full((len(batch.cached), 2), SPARE_SLOT, np.int32)
    counts, groups = np.diff(batch.starts), []
    for members, rows in rectangles(batch):
        groups += [rows, counts[members], batch.cached[members], *slots[members].T]
    return token_order(groups[::5]), *groups


def states_working_bytes(cache: State, width: int, settings: Settings) -> int:
    """The most scratch memory that these references need. `width` is that of all the inputs."""
    tokens = max([settings.max_num_batched_tokens, *(shape.tokens for shape in settings.shapes)])
    sequences = max([settings.max_num_seqs, *(shape.sequences for shape in settings.shapes)])
    return 4 * (4 * sequences * sum(map(math.prod, cache.shapes)) + 8 * tokens * width)


def causal_conv(
    op: CausalConv, x: Tensor, weight: Tensor, bias: Tensor | None, cache: Tensors, meta: Tensors
) -> Tensor:
    taps, outputs = weight.float().t(), []
    for i in range(1, len(meta), 5):
        rows, counts, cached, read, write = meta[i : i + 5]
        inputs = torch.cat([_read(cache[0], read, cached), _live(x.float(), rows, counts)], 1)
        (sequences, count), length = rows.shape, inputs.shape[1]
        total = inputs[:, :count] * taps[0]
        for tap in range(1, taps.shape[0]):
            total = total + inputs[:, tap : tap + count] * taps[tap]
        outputs.append(total.flatten(0, 1))
        starts = counts + length * _arange(sequences, counts)
        latest = (starts[:, None] + _arange(length - count, counts)).reshape(-1)
        kept = inputs.flatten(0, 1).index_select(0, latest).reshape(sequences, length - count, -1)
        cache[0].index_put_((write,), kept)
    result = torch.cat(outputs).index_select(0, meta[0])
    result = result if bias is None else result + bias
    return (functional.silu(result) if op.silu else result).to(x.dtype)


def gated_delta(
    op: GatedDelta,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    cache: Tensors,
    meta: Tensors,
) -> Tensor:
    q, k = _by_head(q, op.key_heads, op.heads), _by_head(k, op.key_heads, op.heads)
    q = q * torch.rsqrt((q * q).sum(-1, keepdim=True) + 1e-6) * op.key_size**-0.5
    k = k * torch.rsqrt((k * k).sum(-1, keepdim=True) + 1e-6)
    decay, beta = -a_log.exp() * functional.softplus(a.float() + dt_bias), b.float().sigmoid()
    result = _scan(q, k, _by_head(v, op.heads, op.heads), decay, beta, cache[0], meta)
    return result.flatten(1).to(v.dtype)


def ssm_scan(
    op: SsmScan,
    x: Tensor,
    dt: Tensor,
    b: Tensor,
    c: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    skip: Tensor,
    cache: Tensors,
    meta: Tensors,
) -> Tensor:
    low, high = op.step_limit
    step = functional.softplus(dt.float() + dt_bias).clamp(low, min(high, 1e30))
    q, k = _by_head(c, op.groups, op.heads), _by_head(b, op.groups, op.heads)
    heads = _by_head(x, op.heads, op.heads)
    result = _scan(q, k, heads * step[..., None], -a_log.exp() * step, None, cache[0], meta)
    return (result + skip[:, None] * heads).flatten(1).to(x.dtype)


def _arange(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, dtype=like.dtype, device=like.device)


def _by_head(x: Tensor, own: int, heads: int) -> Tensor:
    """Float32 [tokens, heads, size], in which each of `own` heads is repeated for its readers."""
    rows, size = x.shape[0], x.shape[1] // own
    return x.float().reshape(rows, own, 1, size).expand(-1, -1, heads // own, -1).flatten(1, 2)


def _where(wanted: Tensor, x: Tensor) -> Tensor:
    """`x` where `wanted`, which has its leading dimensions. Unlike a product, this cancels NaN."""
    wanted = wanted.reshape(*wanted.shape, *[1] * (x.dim() - wanted.dim()))
    return torch.where(wanted, x, torch.zeros_like(x))


def _read(store: Tensor, slots: Tensor, cached: Tensor) -> Tensor:
    return _where(cached > 0, store.index_select(0, slots))


def _live(x: Tensor, rows: Tensor, counts: Tensor) -> Tensor:
    """A rectangle's rows of `x`, with zeros for padding."""
    found = x.index_select(0, rows.reshape(-1)).reshape(*rows.shape, *x.shape[1:])
    return _where(_arange(rows.shape[1], counts) < counts[:, None], found)


def _scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    decay: Tensor,
    beta: Tensor | None,
    store: Tensor,
    meta: Tensors,
) -> Tensor:
    """`S = exp(decay) * S + outer(k, v)`, read by `q @ S`. With `beta`, the delta rule.

    q, k and v are [tokens, heads, size], and `decay` and `beta` are [tokens, heads].
    """
    given, outputs = [q, k, v, decay[..., None], *([] if beta is None else [beta[..., None]])], []
    for i in range(1, len(meta), 5):
        rows, counts, cached, read, write = meta[i : i + 5]
        state, chunks = _read(store, read, cached), []
        inputs = [_live(x, rows, counts).transpose(1, 2) for x in given]
        for start in range(0, rows.shape[1], CHUNK):
            chunk, state = _scan_chunk(state, *[x[:, :, start : start + CHUNK] for x in inputs])
            chunks.append(chunk)
        store.index_put_((write,), state)
        outputs.append(torch.cat(chunks, 2).transpose(1, 2).flatten(0, 1))
    return torch.cat(outputs).index_select(0, meta[0])


def _scan_chunk(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The outputs and the next state. The inputs are [sequences, heads, count, size or 1]."""
    index = torch.arange(q.shape[2], dtype=torch.float32, device=q.device)
    causal, earlier = (index[:, None] >= index).float(), (index[:, None] > index).float()
    # How much of token j is left at token i. Each is its own sum, since a difference of running
    # totals would lose the small decays that follow a large one.
    left = (causal @ (decay * earlier)).exp() * causal
    from_start = (causal @ decay).exp()
    if beta is not None:  # What each token writes depends on what the earlier ones wrote.
        overlap = beta * (k @ k.transpose(2, 3)) * left * earlier
        v = _inverse(overlap, index) @ (beta * (v - from_start * (k @ state)))
    output = from_start * (q @ state) + ((q @ k.transpose(2, 3)) * left) @ v
    written = (k.transpose(2, 3) * left[:, :, -1:]) @ v
    return output, state * from_start[:, :, -1:] + written


def _inverse(lower: Tensor, index: Tensor) -> Tensor:
    """`(I + lower) ** -1` for a strictly lower triangle, by merging diagonal blocks in pairs.

    It takes only matrix products and, unlike a power series, stays accurate when keys repeat.
    """
    same = (index[:, None] == index).float()
    inverse, size = same.expand(lower.shape), 1
    while size < index.shape[0]:
        size *= 2
        block = torch.floor(index / size)
        merged = (block[:, None] == block).float()
        inverse, same = inverse - inverse @ (lower * (merged - same)) @ inverse, merged
    return inverse
