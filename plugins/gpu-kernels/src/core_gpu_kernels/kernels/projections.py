"""A short step's products, each in one launch with the ops before and after it.

A value is rounded to the model's dtype wherever the separate ops would store it. Columns that must
meet, a gate and its factor or a rotary pair, are made neighbours in a tile.
"""

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from core.reference import Packed, Projection, ShortKernel
from core_gpu_kernels.kernels.fp8_cache import store_codes
from core_gpu_kernels.kernels.functions import activate
from core_gpu_kernels.kernels.short_products import ROWS, fit_short, short_product, source_of
from core_gpu_kernels.tuning import FEW_ROWS, Tuning, padded, tiles

Weights = Mapping[Any, list[Any]]

VARIABLE = "CORE_GPU_FUSE"
LARGE = 1 << 26
"""From so many values on, as in an LM head, a norm's launch is nothing beside the product."""


def projections(tuning: Tuning, paged: bool = True) -> dict[str, Any]:
    """More `kernels` of a `TorchWorker`. Only if its attention is `paged` do we know the cache."""
    if (setting := os.environ.get(VARIABLE, "")) not in ("", "0", "1"):
        raise ValueError(f"{VARIABLE} is {setting!r}; set it to 1 to fuse short steps, or 0 not to")
    if setting == "0":
        return {}
    binds = {"projection": _bind} | ({"qkv_projection": _bind_qkv} if paged else {})
    return {name: ShortKernel(partial(bind, tuning), FEW_ROWS) for name, bind in binds.items()}


@triton.jit(do_not_specialize=["count"])
def _project(
    out, source, weight, bias, residual, residual_stride, count,
    KIND: tl.constexpr, GATE: tl.constexpr, COLUMNS: tl.constexpr, SLICES: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    """KIND is any activation. GATE is the half of the weight that takes it, if there are two."""
    WIDTH: tl.constexpr = weight.OUTPUTS if GATE is None else weight.OUTPUTS // 2
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    row = column if GATE is None else column // 2 + (column + GATE) % 2 * WIDTH
    y = short_product(source, count, weight, bias, row, column < weight.OUTPUTS, SLICES, CHAINED)
    y = y.to(tl.float32)

    if GATE is not None:
        gate, up = tl.split(tl.reshape(y, ROWS, COLUMNS // 2, 2))
        y = activate(gate, KIND) * up
    elif KIND is not None:
        y = activate(y, KIND)
    token = tl.arange(0, ROWS).to(tl.int64)[:, None]
    place = (tl.program_id(0) * y.shape[1] + tl.arange(0, y.shape[1]))[None, :]
    inside = (token < count) & (place < WIDTH)
    if residual is not None:
        origin = (
            token if source.picked is None else tl.load(source.picked + token, token < count, 0)
        )
        y += tl.load(residual + origin.to(tl.int64) * residual_stride + place, inside, 0.0).to(
            tl.float32
        )
    tl.store(out + token * WIDTH + place, y, inside)


def _bind(tuning: Tuning, op: Projection, weights: Weights) -> Callable[..., Any]:
    """Shapes decide, not a timing, whose noise would give each start and each rank other bits."""
    weight = weights[op.linears][0]
    saves_launches = (
        op.adds or op.activation or (op.norm and weight.shape[0] * weight.shape[1] < LARGE)
    )
    if not (isinstance(weight, Packed) or saves_launches):
        raise NotImplementedError("The vendor's library serves a plain product of floats")
    return partial(project, tuning, op, weights)


def project(
    tuning: Tuning,
    op: Projection,
    weights: Weights,
    x: Tensor,
    rows: Tensor | None = None,
    addend: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    weight, bias = weights[op.linears]
    count, outputs = (x if rows is None else rows).shape[0], weight.shape[0]
    is_gated = op.activation is not None and len(op.linears) == 2
    out = x.new_empty((count, outputs // 2 if is_gated else outputs))
    source = source_of(x, rows, addend, op.norm, *weights.get(op.norm, ()))
    columns, matrix, options = fit_short(tuning, source, weight, outputs)
    _project[(tiles(outputs, columns),)](
        out, source, matrix, bias, residual, 0 if residual is None else residual.stride(0), count,
        op.activation and op.activation.name, op.gate if is_gated else None, columns, **options,
    )  # fmt: skip
    return out if addend is None else (out, source.total)


class HeadNorm(NamedTuple):
    gain: Any = None
    EPS: Any = tl.constexpr(0.0)
    OFFSET: Any = tl.constexpr(0.0)


class Heads(NamedTuple):
    """What becomes of q, k and v. Their heads are numbered in that order."""

    q: Any
    cache: Any
    """Keys and values, and for FP8 their scales."""
    slots: Any
    """Each token's place in the cache, or -1 for padding."""
    cos: Any
    sin: Any
    q_norm: HeadNorm
    k_norm: HeadNorm
    HEADS: Any  # Constants come last, as in `Matrix`.
    KV_HEADS: Any
    SIZE: Any
    PAIRS: Any


@triton.jit(do_not_specialize=["count"])
def _project_qkv(
    heads, source, weight, bias, parts, arrivals, count,
    WHOLE: tl.constexpr, SOME: tl.constexpr, PART: tl.constexpr, SLICES: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    """A program multiplies PART places of SOME heads, whose size is padded to WHOLE.

    A head's norm and its FP8 scale need all of it. Then each program leaves its piece in `parts`,
    and the last to arrive finishes the head. None waits, and the result is the same in any order.
    """
    PARTS: tl.constexpr = (heads.SIZE + PART - 1) // PART
    ALL: tl.constexpr = heads.HEADS + 2 * heads.KV_HEADS
    first, start = tl.program_id(0) // PARTS * SOME, tl.program_id(0) % PARTS * PART
    each = tl.arange(0, SOME * PART)
    head, place = first + each // PART, start + each % PART
    row, inside = head * heads.SIZE + _column(heads, place), (head < ALL) & (place < heads.SIZE)
    y = short_product(source, count, weight, bias, row, inside, SLICES, CHAINED)
    if parts is None:
        _finish(heads, tl.reshape(y, ROWS, SOME, PART), first, start, count)
    else:
        token = tl.arange(0, ROWS)[:, None]
        own = parts + (first * ROWS + token) * WHOLE
        tl.store(own + place[None, :], y, token < count)
        tl.debug_barrier()  # One thread announces the stores of all.
        if tl.atomic_add(arrivals + first, 1, sem="acq_rel", scope="gpu") == PARTS - 1:
            tl.store(arrivals + first, 0)
            every = tl.arange(0, WHOLE)[None, :]
            whole = tl.load(
                own + every, (token < count) & (every < heads.SIZE), 0.0, cache_modifier=".cg"
            )
            _finish(heads, whole[:, None, :], first, 0, count)


@triton.jit
def _column(heads, place):
    """The places 2i and 2i + 1 of a head hold its rotary pair i."""
    return tl.where(place < 2 * heads.PAIRS, place // 2 + place % 2 * heads.PAIRS, place)


@triton.jit
def _finish(heads, y, first, start, count):
    """Norm, rotate and store [tokens, heads from `first` on, places from `start` on]."""
    SIZE: tl.constexpr = heads.SIZE
    token = tl.arange(0, ROWS)[:, None, None]
    head = first + tl.arange(0, y.shape[1])[None, :, None]
    place = start + tl.arange(0, y.shape[2])[None, None, :]
    column, real, within = _column(heads, place), token < count, place < SIZE
    kv_head = head - heads.HEADS
    is_q, is_v = kv_head < 0, kv_head >= heads.KV_HEADS

    dtype: tl.constexpr = y.dtype
    x = tl.where(within, y.to(tl.float32), 0.0)
    if heads.q_norm.gain is not None:
        # A plain product could fuse with the sum, and give each thread another last bit.
        square = tl.sum(tl.fma(x, x, 0.0), 2, keep_dims=True) / SIZE
        q = _normed(heads.q_norm, x, square, column, within)
        k = _normed(heads.k_norm, x, square, column, within)
        x = tl.where(is_v, x, tl.where(is_q, q, k)).to(dtype).to(tl.float32)
    if heads.PAIRS > 0:
        left, right = tl.split(tl.reshape(x, ROWS, y.shape[1], y.shape[2] // 2, 2))
        pair = start // 2 + tl.arange(0, y.shape[2] // 2)[None, None, :]
        cos = tl.load(heads.cos + token * heads.PAIRS + pair, real & (pair < heads.PAIRS), 1.0)
        sin = tl.load(heads.sin + token * heads.PAIRS + pair, real & (pair < heads.PAIRS), 0.0)
        turned = tl.join(left * cos - right * sin, right * cos + left * sin)
        x = tl.where(is_v | (place >= 2 * heads.PAIRS), x, tl.reshape(turned, y.shape))
    y = x.to(dtype)

    tl.store(heads.q + (token * heads.HEADS + head) * SIZE + column, y, real & is_q & within)
    slot = tl.load(heads.slots + token, real, -1).to(tl.int64)
    for which in tl.static_range(2):
        own = kv_head - which * heads.KV_HEADS
        row, kept = slot * heads.KV_HEADS + own, (slot >= 0) & (own >= 0) & (own < heads.KV_HEADS)
        target = heads.cache[which] + row * SIZE + column
        if len(heads.cache) == 2:
            tl.store(target, y, kept & within)
        else:
            store_codes(target, heads.cache[2 + which] + row, y, kept & within, kept)


@triton.jit
def _normed(norm, x, square, column, within):
    gain = tl.load(norm.gain + column, within, 0.0).to(tl.float32) + norm.OFFSET
    return x * tl.rsqrt(square + norm.EPS) * gain


def _bind_qkv(tuning: Tuning, op: Projection, weights: Weights) -> Callable[..., Any]:
    assert op.attention is not None
    weight = weights[op.linears][0]
    codes = weight.codes if isinstance(weight, Packed) else weight
    arrivals = codes.new_zeros(op.attention.heads + 2 * op.attention.kv_heads, dtype=torch.int32)
    return partial(project_qkv, tuning, op, weights, arrivals)


def project_qkv(
    tuning: Tuning,
    op: Projection,
    weights: Weights,
    arrivals: Tensor,
    x: Tensor,
    cache: tuple[Tensor, ...],
    meta: tuple[Tensor, ...],
    addend: Tensor | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`arrivals` has a zero for each head, before the launch and after it."""
    assert op.attention is not None
    (weight, bias), size = weights[op.linears], op.attention.head_size
    count, every, whole = x.shape[0], arrivals.shape[0], max(padded(size), 2)
    q = x.new_empty((count, op.attention.heads * size))
    sizes = op.attention.heads, op.attention.kv_heads, size, 0 if cos is None else cos.shape[1]
    q_norm, k_norm = [
        HeadNorm(weights[norm][0], tl.constexpr(float(norm.eps)), tl.constexpr(float(norm.offset)))
        for norm in op.head_norms
    ] or [HeadNorm()] * 2
    heads = Heads(q, cache, meta[0], cos, sin, q_norm, k_norm, *map(tl.constexpr, sizes))
    source = source_of(x, None, addend, op.norm, *weights.get(op.norm, ()))
    columns, matrix, options = fit_short(tuning, source, weight, every * whole)
    part = min(columns, whole)
    meets = part < whole and (op.head_norms or cache[0].dtype == torch.uint8)
    parts = x.new_empty((every, FEW_ROWS, whole)) if meets else None
    _project_qkv[(tiles(every, columns // part) * tiles(size, part),)](
        heads, source, matrix, bias, parts, arrivals, count, whole, columns // part, part, **options
    )
    return q if addend is None else (q, source.total)
