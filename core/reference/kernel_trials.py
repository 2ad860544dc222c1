"""Compares the results of a kernel or an attention backend with those of the reference."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from core.plugin import SPARE_BLOCK, Attention, AttentionBackend, Batch, Rope, Settings, Shape
from core.reference.attention import TorchAttention
from core.reference.kernels import KERNELS
from core.reference.kv_storage import spoiled
from core.reference.preparers import own_prepare

TOLERANCES = {"float32": 1e-4, "float16": 5e-3, "bfloat16": 3e-2}
"""The largest error allowed, relative to the largest expected value."""
FP8_TOLERANCE = 0.1
"""The same with an FP8 cache, where a key's last bit can decide between two codes."""

ARGUMENT_ERRORS = (AssertionError, IndexError, NotImplementedError, TypeError, ValueError)
"""Errors that the arguments cause. Any other, notably `RuntimeError`, may be an out-of-memory."""

MAX_CONTEXT = 300
"""The longest context, in tokens, on which an op with a cache is checked."""

POOL = 262_139
"""The most values that are drawn for one input. A prime, so that no two of its rows are alike."""
SLAB = 1 << 22
"""A larger result is judged on its device, so many values at a time."""


class Fault(NamedTuple):
    reason: str
    repeatable: bool
    """Whether the same kernel and shapes always fail this way, so that the fault may be cached."""


def random_values(
    rng: np.random.Generator, shape: tuple[int, int], settings: Settings, device: str
) -> Tensor:
    """Drawn on the host, since not every device has a generator, and repeated on the device."""
    size = math.prod(shape)
    pool = torch.from_numpy(rng.standard_normal(min(size, POOL), np.float32))
    pool = pool.mul_(1.5).add_(0.3).to(getattr(torch, settings.dtype))
    if size <= POOL:
        return pool.view(shape).to(device)
    pool = pool.to(device)
    return torch.cat([*[pool] * (size // POOL), pool[: size % POOL]]).view(shape)


def as_slice(x: Tensor) -> Tensor:
    """A non-contiguous copy of `x`: a column slice of a wider matrix, like a merged linear's."""
    return torch.cat([torch.zeros_like(x), x], 1)[:, x.shape[1] :]


def find_fault(
    run: Callable[[], Any], reference: Any, settings: Settings, case: str, slack: float = 0
) -> Fault | None:
    """How the tensor or tuple that `run` returns differs from `reference`, if it does.

    `slack` is a tolerance to use if the dtype's is less.
    """
    try:
        result = run()
        if _layout(result) != _layout(reference):
            reason = f"returned {_layout(result)}, not {_layout(reference)}, {case}"
            return Fault(reason, repeatable=True)
        # An asynchronous device reports its errors only here.
        errors = list(map(_error_and_scale, _as_tuple(result), _as_tuple(reference)))
    except Exception as error:  # Whatever a vendor's kernel raises, it cannot serve this model.
        reason = f"raised {type(error).__name__} {case}: {error}"
        return Fault(reason, repeatable=isinstance(error, ARGUMENT_ERRORS))
    for worst, scale in errors:
        if not worst <= max(TOLERANCES[settings.dtype], slack) * scale:
            return Fault(f"is off by {worst:.3g} {case}", repeatable=True)
    return None


def _error_and_scale(found: Tensor, wanted: Tensor) -> tuple[float, float]:
    """The largest error, or NaN, and the largest expected value."""
    if wanted.numel() <= SLAB:  # A device that compiles would take longer than the copy does.
        found, wanted = found.cpu(), wanted.cpu()
    rows = max(SLAB * len(wanted) // wanted.numel(), 1)
    slabs = torch.stack(list(map(_extremes, found.split(rows), wanted.split(rows))))
    worst, scale, has_nan = slabs.cpu().amax(0).tolist()
    return math.nan if has_nan else worst, scale


def _extremes(found: Tensor, wanted: Tensor) -> Tensor:
    """NaN is looked for by itself, since a device's maximum may drop it."""
    found, wanted = found.float(), wanted.float()
    # Ignore NaN weights and overflows: they come from the model, not from the kernel.
    sizes = wanted.abs()
    finite, zero = sizes < math.inf, sizes.new_zeros(())
    errors = torch.where(finite, (found - wanted).abs(), zero)
    has_nan = (errors != errors).any().float()
    return torch.stack([errors.max(), torch.where(finite, sizes, zero).max(), has_nan])


def spans(batch: Batch) -> str:
    return f"{np.diff(batch.starts).tolist()} tokens after {batch.cached.tolist()}"


def _as_tuple(value: Any) -> tuple[Tensor, ...]:
    return value if isinstance(value, tuple) else (value,)


def _layout(value: Any) -> str:
    return " and ".join(f"{x.dtype} {list(x.shape)} on {x.device.type}" for x in _as_tuple(value))


def check_attention(
    backend: AttentionBackend[Tensor] | Any,  # It may have `preparer` in place of `prepare`.
    op: Attention,
    settings: Settings,
    device: str,
    rope: Rope | None = None,
) -> str | None:
    """Why `backend` cannot serve `op`, or None if it can. With `rope`, checks `rope_attend`.

    Runs a prefill, a chunked prefill and a decode on shuffled blocks whose unwritten slots hold
    NaN. q, k and v are non-contiguous column slices. Call this inside the device's scope.
    """
    rng, reference = np.random.default_rng(0), TorchAttention()
    batches = list(_batches(rng, settings))
    blocks = 1 + max(int(batch.block_table.max()) for batch in batches)
    caches = [spoiled(each.cache(op, blocks, settings), device) for each in (reference, backend)]
    slack = FP8_TOLERANCE if settings.kv_cache_dtype == "fp8" else 0

    def attend(which: int, batch: Batch, inputs: list[Tensor], angles: list[Tensor]) -> Tensor:
        attention: Any = (reference, backend)[which]
        prepare = own_prepare(attention, op) or attention.prepare
        meta = tuple(torch.from_numpy(np.array(x)).to(device) for x in prepare(batch))
        method = attention.rope_attend if angles else attention.attend
        result: Tensor = method(op, *inputs, caches[which], meta, *angles)
        return result[: int(batch.starts[-1])]

    for batch in batches:
        widths = [heads * op.head_size for heads in (op.heads, op.kv_heads, op.kv_heads)]
        q, k, v = (random_values(rng, (len(batch.tokens), n), settings, device) for n in widths)
        given, angles = [as_slice(x) for x in (q, k, v)], []
        if rope:
            tables = rope.table(MAX_CONTEXT)
            angles = [torch.from_numpy(table[batch.positions()]).to(device) for table in tables]
            q, k = (KERNELS[rope.name](rope, x, *angles) for x in (q, k))
        expected = attend(0, batch, [q, k, v], [])
        case = f"on {spans(batch)} in {settings.dtype}"
        run = functools.partial(attend, 1, batch, given, angles)
        if fault := find_fault(run, expected, settings, case, slack):
            return fault.reason
    return None


def _batches(rng: np.random.Generator, settings: Settings) -> Iterator[Batch]:
    """Three batches: two prefills; a prefill chunk beside a decode; two decodes with padding."""
    size, length = settings.block_size, max(min(settings.max_model_len, MAX_CONTEXT), 4)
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
