"""The definitions of the recurrent ops. Each of an op's cache arrays is [slots, *shape].

Mamba 2 and the gated delta rule are both linear attention with a decay, and share one chunked scan.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from core.numpy_reference.attention import Cache
from core.numpy_reference.ops import Array, in_heads, sigmoid, silu
from core.plugin import (
    SPARE_BLOCK,
    SPARE_SLOT,
    BackendError,
    Batch,
    CausalConv,
    GatedDelta,
    SsmScan,
)

SCAN_CHUNK = 32
"""The tokens that a scan takes at once, as matrix products."""


def causal_conv(
    op: CausalConv, x: Array, weight: Array, bias: Array | None, cache: Cache, batch: Batch
) -> Array:
    y = np.zeros_like(x)
    for rows, state in _sequences(cache[0], batch):
        inputs = np.concatenate([state, x[rows]])
        for tap, factors in enumerate(weight.T):
            y[rows] += inputs[tap : tap + rows.stop - rows.start] * factors
        state[:] = inputs[-len(state) :]
    if bias is not None:
        y += bias
    return silu(op, y) if op.silu else y


def gated_delta(
    op: GatedDelta,
    q: Array,
    k: Array,
    v: Array,
    a: Array,
    b: Array,
    a_log: Array,
    dt_bias: Array,
    cache: Cache,
    batch: Batch,
) -> Array:
    q, k = (_unit_length(in_heads(x, op.key_size)) for x in (q, k))
    q *= op.key_size**-0.5
    decay = -np.exp(a_log) * np.logaddexp(a + dt_bias, 0)
    y = _scan(q, k, in_heads(v, op.value_size), decay, sigmoid(op, b), cache[0], batch)
    return y.reshape(v.shape)


def ssm_scan(
    op: SsmScan,
    x: Array,
    dt: Array,
    b: Array,
    c: Array,
    a_log: Array,
    dt_bias: Array,
    skip: Array,
    cache: Cache,
    batch: Batch,
) -> Array:
    step = np.logaddexp(dt + dt_bias, 0).clip(*np.array(op.step_limit, np.float32))
    q, k, heads = in_heads(c, op.state_size), in_heads(b, op.state_size), in_heads(x, op.head_size)
    y = _scan(q, k, heads * step[..., None], -np.exp(a_log) * step, None, cache[0], batch)
    y += heads * skip[:, None]
    return y.reshape(x.shape)


def _unit_length(x: Array) -> Array:
    unit: Array = x / np.sqrt(np.square(x).sum(-1, keepdims=True) + 1e-6)
    return unit


def _sequences(store: Array, batch: Batch) -> Iterator[tuple[slice, Array]]:
    """Each sequence's rows, and the slot that it writes, which by then holds its earlier state."""
    slots = batch.state_slots
    if slots is None:  # A warm-up step, which is all padding.
        if (batch.block_table != SPARE_BLOCK).any():
            raise BackendError("A recurrent op got no state_slots; pass it core's own Batch")
        slots = np.full((len(batch.cached), 2), SPARE_SLOT, np.int32)
    for i in np.flatnonzero(np.diff(batch.starts)):
        read, write = slots[i]
        store[write] = store[read] if batch.cached[i] else 0
        yield slice(batch.starts[i], batch.starts[i + 1]), store[write]


def _scan(
    q: Array, k: Array, v: Array, decay: Array, beta: Array | None, store: Array, batch: Batch
) -> Array:
    """`S = exp(decay) * S + outer(k, v)`, read by `q @ S`. With `beta`, the delta rule.

    q, k and v are [tokens, heads, size], where q and k may have fewer heads, each of which is
    shared. `decay` and `beta` are [tokens, heads].
    """
    y, sharing = np.zeros(v.shape, np.float32), v.shape[1] // q.shape[1]
    for rows, state in _sequences(store, batch):
        for start in range(rows.start, rows.stop, SCAN_CHUNK):
            part = slice(start, min(start + SCAN_CHUNK, rows.stop))
            queries, keys = (x[part].swapaxes(0, 1).repeat(sharing, axis=0) for x in (q, k))
            values, decays = v[part].swapaxes(0, 1), decay[part].T[..., None]
            betas = None if beta is None else beta[part].T[..., None]
            y[part] = _scan_chunk(state, queries, keys, values, decays, betas).swapaxes(0, 1)
    return y


def _scan_chunk(
    state: Array, q: Array, k: Array, v: Array, decay: Array, beta: Array | None
) -> Array:
    """Advances `state` in place. The inputs and the result are [heads, tokens, size or 1]."""
    count, keys = q.shape[1], k.swapaxes(1, 2)
    # How much of token j is left at token i. Each is its own sum, since a difference of running
    # totals would lose the small decays that follow a large one.
    left = np.tril(np.exp(np.tril(decay.repeat(count, axis=2), -1).cumsum(1)))
    from_start = np.exp(decay.cumsum(1))
    if beta is not None:  # What each token writes depends on what the earlier ones wrote.
        overlap = beta * (k @ keys) * left
        v = beta * (v - from_start * (k @ state))
        for i in range(1, count):
            v[:, i : i + 1] -= overlap[:, i : i + 1, :i] @ v[:, :i]
    y: Array = from_start * (q @ state) + ((q @ keys) * left) @ v
    state *= from_start[:, -1:]
    state += (keys * left[:, -1:]) @ v
    return y
