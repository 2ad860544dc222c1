"""Runs a step of attention on a backend, and on the reference."""

import torch

from core.reference import KERNELS, TorchAttention


def meta(backend, batch):
    return tuple(map(torch.from_numpy, backend.prepare(batch)))


def attend_on_both(ours, op, qkv, caches, batch, rope):
    """The backend's result and the reference's, each from its own cache. Only ours fuses `rope`."""
    (q, k, v), (cache, expected_cache), reference = qkv, caches, TorchAttention()
    if rope:
        angles = [torch.from_numpy(x[batch.positions()]) for x in rope.table(1024)]
        actual = ours.rope_attend(op, q, k, v, cache, meta(ours, batch), *angles)
        q, k = (KERNELS["rope"](rope, x, *angles) for x in (q, k))
    else:
        actual = ours.attend(op, q, k, v, cache, meta(ours, batch))
    return actual, reference.attend(op, q, k, v, expected_cache, meta(reference, batch))
