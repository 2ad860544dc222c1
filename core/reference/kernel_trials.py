"""Holding a kernel's results, or an attention backend's, against the reference's."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from core.plugin import SPARE_BLOCK, Attention, AttentionBackend, Batch, Rope, Settings, Shape
from core.reference.attention import TorchAttention
from core.reference.ops import KERNELS

TOLERANCES = {"float32": 1e-4, "float16": 5e-3, "bfloat16": 3e-2}
"""Of the largest error, relative to the largest value."""

REFUSALS = (AssertionError, IndexError, NotImplementedError, TypeError, ValueError)
"""Errors that the arguments cause. Any other, `RuntimeError` above all, may be a lack of memory."""

LONGEST = 300
"""The context on which attention is tried at most."""


class Fault(NamedTuple):
    reason: str
    lasting: bool
    """Whether the same kernel and shapes would always give it, so that it may be cached."""


def random_values(
    rng: np.random.Generator, shape: tuple[int, int], settings: Settings, device: str
) -> Tensor:
    values = torch.from_numpy(rng.standard_normal(shape, np.float32))
    return values.mul_(1.5).add_(0.3).to(getattr(torch, settings.dtype)).to(device)


def as_slice(x: Tensor) -> Tensor:
    """A copy that is the right half of a wider matrix, as the results of merged linears are."""
    return torch.cat([torch.zeros_like(x), x], 1)[:, x.shape[1] :]


def judge(run: Callable[[], Any], reference: Any, settings: Settings, case: str) -> Fault | None:
    """What is wrong with the tensor, or the tuple of them, that `run` gives."""
    try:
        result = run()
        # An asynchronous device reports its errors only here.
        actual = [x.cpu().float() for x in _each(result)]
    except Exception as error:  # Whatever a vendor's kernel raises, it cannot serve this model.
        return Fault(f"raised {type(error).__name__} {case}: {error}", isinstance(error, REFUSALS))
    if _form(result) != _form(reference):
        return Fault(f"returned {_form(result)}, not {_form(reference)}, {case}", lasting=True)

    for found, wanted in zip(actual, (x.cpu().float() for x in _each(reference)), strict=True):
        # NaN in the weights, or an overflow, is this model's doing and says nothing about a kernel.
        sound = wanted.isfinite()
        wanted, found = (torch.where(sound, x, torch.zeros_like(x)) for x in (wanted, found))
        worst = float((found - wanted).abs().max())
        if not worst <= TOLERANCES[settings.dtype] * float(wanted.abs().max()):
            return Fault(f"is off by {worst:.3g} {case}", lasting=True)
    return None


def _each(value: Any) -> tuple[Tensor, ...]:
    return value if isinstance(value, tuple) else (value,)


def _form(value: Any) -> str:
    return " and ".join(f"{x.dtype} {list(x.shape)} on {x.device.type}" for x in _each(value))


def check_attention(
    backend: AttentionBackend[Tensor],
    op: Attention,
    settings: Settings,
    device: str,
    rope: Rope | None = None,
) -> str | None:
    """Why `backend` cannot serve `op`, or None if it can. With `rope`, by way of `rope_attend`.

    It gets a prompt, a later chunk and a decode step, on shuffled blocks whose unwritten slots hold
    NaN. q, k and v are slices of columns. Call it inside the device's scope.
    """
    rng, reference = np.random.default_rng(0), TorchAttention()
    batches = list(_batches(rng, settings))
    blocks = 1 + max(int(batch.block_table.max()) for batch in batches)
    caches = [_spoiled_cache(each, op, blocks, settings, device) for each in (reference, backend)]

    def attend(which: int, batch: Batch, inputs: list[Tensor], angles: list[Tensor]) -> Tensor:
        attention: Any = (reference, backend)[which]
        meta = tuple(torch.from_numpy(np.array(x)).to(device) for x in attention.prepare(batch))
        method = attention.rope_attend if angles else attention.attend
        result: Tensor = method(op, *inputs, caches[which], meta, *angles)
        return result[: int(batch.starts[-1])]

    for batch in batches:
        widths = [heads * op.head_size for heads in (op.heads, op.kv_heads, op.kv_heads)]
        q, k, v = (random_values(rng, (len(batch.tokens), n), settings, device) for n in widths)
        given, angles = [as_slice(x) for x in (q, k, v)], []
        if rope:
            angles = [
                torch.from_numpy(x[batch.positions()]).to(device) for x in rope.table(LONGEST)
            ]
            q, k = (KERNELS[rope.name](rope, x, *angles) for x in (q, k))
        expected = attend(0, batch, [q, k, v], [])
        counts, cached = np.diff(batch.starts).tolist(), batch.cached.tolist()
        case = f"on {counts} tokens after {cached} in {settings.dtype}"
        if fault := judge(
            functools.partial(attend, 1, batch, given, angles), expected, settings, case
        ):
            return fault.reason
    return None


def _spoiled_cache(
    backend: AttentionBackend[Tensor], op: Attention, blocks: int, settings: Settings, device: str
) -> tuple[Tensor, ...]:
    return tuple(
        torch.full(shape, float("nan"), dtype=getattr(torch, dtype), device=device)
        for shape, dtype in backend.cache(op, blocks, settings)
    )


def _batches(rng: np.random.Generator, settings: Settings) -> Iterator[Batch]:
    """Two prompts; more of one while the other decodes; and both decoding, beside padding."""
    size, length = settings.block_size, max(min(settings.max_model_len, LONGEST), 4)
    width = -(-length // size)
    table = rng.permutation(2 * width).reshape(2, width).astype(np.int32) + 1
    cached = np.zeros(2, np.int32)
    for counts in (length // 2, max(length // 16, 1)), (length - length // 2 - 1, 1):
        starts = np.cumsum([0, *counts], dtype=np.int32)
        yield Batch(np.zeros(starts[-1], np.int32), starts, cached, table, size)
        cached = cached + np.array(counts, np.int32)
    table = np.pad(table, ((0, 2), (0, 0)), constant_values=SPARE_BLOCK)
    starts, shape = np.array([0, 1, 2, 2, 2], np.int32), Shape(4, 4, width, 4)
    yield Batch(np.zeros(4, np.int32), starts, np.pad(cached, (0, 2)), table, size, shape)
