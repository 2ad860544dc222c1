"""The references of the basic ops. A plugin's kernel has the signature of the one it replaces."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from core.plugin import (
    Activation,
    Add,
    Embed,
    LayerNorm,
    Linear,
    Multiply,
    Pick,
    RmsNorm,
    Rope,
    Scale,
    ScaleByPosition,
    ScaleColumns,
    Sigmoid,
    SoftCap,
)

Kernel = Callable[..., Tensor]


def embed(op: Embed, index: Tensor, table: Tensor) -> Tensor:
    return table.index_select(0, index + op.offset if op.offset else index)


def partial_embed(op: Embed, index: Tensor, table: Tensor) -> Tensor:
    wanted = index + op.offset
    nearest = wanted.clamp(0, table.shape[0] - 1)
    rows = table.index_select(0, nearest)
    return torch.where((nearest == wanted)[:, None], rows, torch.zeros_like(rows))


def linear(op: Linear, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return functional.linear(x, weight, bias)


def rms_norm(op: RmsNorm, x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    inverse = torch.rsqrt((wide * wide).mean(-1, keepdim=True) + op.eps)
    gain = weight.float() + op.offset if op.offset else weight.float()
    return (wide * inverse * gain).to(x.dtype)


def head_rms_norm(op: RmsNorm, x: Tensor, weight: Tensor) -> Tensor:
    size = weight.shape[0]
    return rms_norm(op, x.reshape(x.shape[0], x.shape[1] // size, size), weight).reshape(x.shape)


def layer_norm(op: LayerNorm, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    normal = functional.layer_norm(x.float(), x.shape[-1:], weight.float(), bias.float(), op.eps)
    return normal.to(x.dtype)


def rope(op: Rope, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`cos` and `sin` are float32 [tokens, frequencies], from `op.table` at each position."""
    return rotated(x, op.head_size, cos, sin)


def rotated(x: Tensor, head_size: int, cos: Tensor, sin: Tensor) -> Tensor:
    n = cos.shape[1]
    heads = x.float().reshape(x.shape[0], -1, head_size)
    # Use slices: `split` into unequal sizes is silently wrong on some XLA devices.
    a, b, cos, sin = heads[..., :n], heads[..., n : 2 * n], cos[:, None], sin[:, None]
    parts = [a * cos - b * sin, b * cos + a * sin]
    if 2 * n < head_size:
        parts.append(heads[..., 2 * n :])
    return torch.cat(parts, -1).reshape(x.shape).to(x.dtype)


def silu(op: Activation, x: Tensor) -> Tensor:
    return functional.silu(x)


def gelu(op: Activation, x: Tensor) -> Tensor:
    return functional.gelu(x)


def gelu_tanh(op: Activation, x: Tensor) -> Tensor:
    return functional.gelu(x, approximate="tanh")


def relu(op: Activation, x: Tensor) -> Tensor:
    return functional.relu(x)


def scale(op: Scale, x: Tensor) -> Tensor:
    return x * op.factor


def sigmoid(op: Sigmoid, x: Tensor) -> Tensor:
    return torch.sigmoid(x)


def scale_columns(op: ScaleColumns, x: Tensor, weight: Tensor) -> Tensor:
    return (x.float() * weight).to(x.dtype)


def scale_by_position(op: ScaleByPosition, x: Tensor, positions: Tensor) -> Tensor:
    periods = torch.div(positions + op.offset, op.period, rounding_mode="floor").float()
    return (x.float() * (1 + op.strength * torch.log1p(periods))[:, None]).to(x.dtype)


def soft_cap(op: SoftCap, x: Tensor) -> Tensor:
    return (torch.tanh(x.float() / op.cap) * op.cap).to(x.dtype)


def add(op: Add, a: Tensor, b: Tensor) -> Tensor:
    return a + b


def multiply(op: Multiply, a: Tensor, b: Tensor) -> Tensor:
    return a * b


def pick(op: Pick, x: Tensor, rows: Tensor) -> Tensor:
    return x.index_select(0, rows)


def _relu2(op: Activation, x: Tensor) -> Tensor:
    return functional.relu(x).square()


ACTIVATIONS: dict[str, Kernel] = {k.__name__: k for k in (silu, gelu, gelu_tanh, relu)}
ACTIVATIONS["relu2"] = _relu2
