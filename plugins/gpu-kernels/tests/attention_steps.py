"""Runs a step of attention on a backend, and on the reference."""

import numpy as np
import torch

from core.reference import KERNELS, TorchAttention
from core_gpu_kernels.kernels.attention import Item


def items(schedule, work):
    """Of a list of work: each item's program, and the items."""
    bounds, rest = np.split(np.asarray(work), [schedule.programs + 1])
    programs = np.repeat(np.arange(schedule.programs), np.diff(bounds))
    return programs, Item(*rest.reshape(-1, len(Item._fields))[: len(programs)].T)


def meta(backend, op, batch):
    prepare = backend.preparer(op) if hasattr(backend, "preparer") else backend.prepare
    return tuple(map(torch.tensor, prepare(batch)))


def attend_on_both(ours, op, qkv, caches, batch, rope):
    """The backend's result and the reference's, each from its own cache. Only ours fuses `rope`."""
    (q, k, v), (cache, expected_cache), reference = qkv, caches, TorchAttention()
    if rope:
        angles = [torch.from_numpy(x[batch.positions()]) for x in rope.table(1024)]
        actual = ours.rope_attend(op, q, k, v, cache, meta(ours, op, batch), *angles)
        q, k = (KERNELS["rope"](rope, x, *angles) for x in (q, k))
    else:
        actual = ours.attend(op, q, k, v, cache, meta(ours, op, batch))
    return actual, reference.attend(op, q, k, v, expected_cache, meta(reference, op, batch))
