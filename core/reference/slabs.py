"""Runs a kernel for floats on `Compact` weights, by expanding a slab of them at a time.

The slabs depend only on the weights, so a batch-invariant kernel stays so.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from core.graph.ops import change_fields, weight_fields
from core.plugin import Embed, Experts, Linear, RoutedExperts
from core.reference import moe
from core.reference.compact import Compact
from core.reference.device_weights import Held
from core.reference.kernels import KERNELS
from core.reference.ops import Kernel
from core.reference.unpacking import WORKING_BYTES


def is_compact(weights: Sequence[Held | None]) -> bool:
    return any(isinstance(weight, Compact) for weight in weights)


def in_slabs(kernel: Kernel, op: Any, weights: Sequence[Held | None], invariant: bool) -> Kernel:
    """A kernel like `kernel`, for the `weights` of `op`, which may be a tuple of merged linears."""
    if not is_compact(weights):
        return kernel
    if isinstance(op, Embed):
        return KERNELS[op.name]  # It only gathers rows, which a `Compact` does.
    if isinstance(op, Linear | tuple):
        return _linear(kernel, op, _step(weights))
    if isinstance(op, Experts | RoutedExperts):
        if kernel is KERNELS[op.name]:
            return _experts(moe.run_mlps, _step(weights), gathers=True)
        if _step(weights) < len(op.up):
            return _experts(_one_expert(kernel, op), 1, gathers=not invariant)
    return _whole(kernel)


def slab_bytes(op: Any, weights: Sequence[Held | None], tokens: int) -> int:
    """The most scratch memory that expanding `weights` takes."""
    compact = [weight for weight in weights if isinstance(weight, Compact)]
    if not compact:
        return 0
    if isinstance(op, Embed):
        return WORKING_BYTES * tokens * compact[0].shape[1]
    most = _step(weights) if isinstance(op, Linear | Experts | RoutedExperts | tuple) else math.inf
    sizes = [int(min(most, w.shape[0])) * math.prod(w.shape[1:]) for w in compact]
    # One is being expanded, beside the others' floats or, in a mixed stack, its own so far.
    return WORKING_BYTES * max(sizes) + compact[0].dtype.itemsize * sum(sizes)


def _step(weights: Sequence[Held | None]) -> int:
    return min(weight.step for weight in weights if isinstance(weight, Compact))


def _linear(kernel: Kernel, op: Linear | tuple[Linear, ...], step: int) -> Kernel:
    """Each slab has an op of its own, since a kernel may take its sizes from the op."""
    merged = op if isinstance(op, tuple) else (op,)
    slabs = []
    for start in range(0, sum(each.weight.shape[0] for each in merged), step):
        own = _rows(merged, start, start + step)
        slabs.append((own if isinstance(op, tuple) else own[0], start))

    def linear(op: Any, x: Tensor, weight: Compact, bias: Tensor | None) -> Tensor:
        columns = []
        for own, start in slabs:
            part = slice(start, start + step)
            columns.append(kernel(own, x, weight[part], None if bias is None else bias[part]))
        return columns[0] if len(columns) == 1 else torch.cat(columns, 1)

    return linear


def _rows(merged: tuple[Linear, ...], start: int, stop: int) -> tuple[Linear, ...]:
    """The linears that give these of the joined outputs."""
    found = []
    for op in merged:
        if start < (count := op.weight.shape[0]) and stop > 0:
            span = max(start, 0), stop
            found.append(
                replace(op, weight=op.weight.rows(*span), bias=op.bias and op.bias.rows(*span))
            )
        start, stop = start - count, stop - count
    return tuple(found)


def _experts(mlps: moe.Mlps, most: int, gathers: bool) -> Kernel:
    def experts(op: Experts | RoutedExperts, x: Tensor, scores: Tensor, *stacks: Held) -> Tensor:
        if not x.shape[0]:
            return torch.zeros_like(x)
        with_biases = list(stacks) + [None] * (6 - len(stacks))
        return moe.mix(op, x, scores, with_biases, mlps, most, gathers)

    return experts


def _one_expert(kernel: Kernel, op: Experts | RoutedExperts) -> moe.Mlps:
    """A plugin's kernel routes among all the experts that it is given, so it is given just one."""
    fields = {name: stack and stack[:1] for name, stack in weight_fields(op).items()}  # type: ignore[index]
    single, count = change_fields(op, {**fields, "chosen": 1}), len(fields)
    weighs_input = isinstance(op, RoutedExperts) and op.weighs_input

    def mlps(op: Any, x: Tensor, share: Tensor, stacks: list[Tensor | None]) -> Tensor:
        routing = share[0] if weighs_input else torch.ones_like(share[0])
        each = kernel(single, x[0], routing.to(x.dtype), *stacks[:count])[None].float()
        return torch.where(
            share == 0, torch.zeros_like(each), each if weighs_input else each * share
        )

    return mlps


def _whole(kernel: Kernel) -> Kernel:
    def whole(op: Any, *arguments: Any) -> Tensor:
        return kernel(op, *[x[0 : x.shape[0]] if isinstance(x, Compact) else x for x in arguments])

    return whole
