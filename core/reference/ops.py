"""The reference kernel of each op. A plugin's kernel has the signature of the one it replaces."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from types import MappingProxyType

import torch
from torch import Tensor
from torch.nn import functional

from core.plugin import (
    Activation,
    Add,
    Embed,
    Experts,
    LayerNorm,
    Linear,
    Multiply,
    Pick,
    RmsNorm,
    Rope,
    Scale,
    SoftCap,
)

Kernel = Callable[..., Tensor]

MAX_EXPERT_VALUES = 1 << 25
"""Experts are batched together as long as no activation has more elements than this."""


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
    n = len(op.frequencies)
    heads = x.float().reshape(x.shape[0], -1, op.head_size)
    # Use slices: `split` into unequal sizes is silently wrong on some XLA devices.
    a, b, cos, sin = heads[..., :n], heads[..., n : 2 * n], cos[:, None], sin[:, None]
    parts = [a * cos - b * sin, b * cos + a * sin]
    if 2 * n < op.head_size:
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


def soft_cap(op: SoftCap, x: Tensor) -> Tensor:
    return (torch.tanh(x.float() / op.cap) * op.cap).to(x.dtype)


def experts(
    op: Experts, x: Tensor, scores: Tensor, gate: Tensor, up: Tensor, down: Tensor
) -> Tensor:
    """The weights are stacked as [experts, ...]. No shape depends on the routing."""
    ids, shares = _route(op, scores)
    count, inner, width = gate.shape
    rows = x.shape[0]
    if rows * op.chosen < count:  # Few tokens: gather only the routed experts' weights.
        wanted = ids.reshape(-1).to(torch.int32)
        copies = x[:, None].expand(rows, op.chosen, width).reshape(rows * op.chosen, 1, width)
        each = _mlps(op, copies, [w.index_select(0, wanted) for w in (gate, up, down)])
        return (each.reshape(rows, op.chosen, width) * shares[..., None]).sum(1).to(x.dtype)

    # Most experts are chosen by some row, so all of them run on every row.
    every = torch.arange(count, dtype=torch.float32, device=x.device)
    spread = ((ids == every[:, None, None]).float() * shares).sum(-1, keepdim=True)
    total = torch.zeros_like(x, dtype=torch.float32)
    step = max(MAX_EXPERT_VALUES // (rows * max(inner, width)), 1)
    for start in range(0, count, step):
        share = spread[start : start + step]
        some = [w[start : start + step] for w in (gate, up, down)]
        each = _mlps(op, x.expand(share.shape[0], rows, width), some)
        # An expert may overflow on a row not routed to it, which a weight of 0 would not cancel.
        total = total + torch.where(share == 0, torch.zeros_like(each), each * share).sum(0)
    return total.to(x.dtype)


def experts_working_bytes(op: Experts, rows: int, itemsize: int) -> int:
    """The most scratch memory that `experts` needs for up to `rows` rows."""
    count, (inner, width) = len(op.gate), op.gate[0].shape
    fetched = 3 * min(rows * op.chosen, count - 1) * inner * width * itemsize
    one = rows * max(inner, width)
    return max(fetched, 4 * 4 * min(count * one, max(MAX_EXPERT_VALUES, one)))


def _route(op: Experts, scores: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's top-k expert ids and routing weights, both float32 [rows, chosen].

    Uses repeated maxima, since some XLA devices have no `topk`.
    """
    left = scores.float().softmax(-1)
    every = torch.arange(left.shape[1], dtype=torch.float32, device=left.device)
    last, taken = torch.full_like(left, left.shape[1] - 1), torch.full_like(left, -1)
    ids, shares = [], []
    for _ in range(op.chosen):
        shares.append(left.amax(-1, keepdim=True))
        ids.append(torch.where(left == shares[-1], every, last).amin(-1, keepdim=True))
        left = torch.where(every == ids[-1], taken, left)
    share = torch.cat(shares, -1)
    return torch.cat(ids, -1), share / share.sum(-1, keepdim=True) if op.normalise else share


def _mlps(op: Experts, x: Tensor, weights: list[Tensor]) -> Tensor:
    """Run n experts' MLPs on `x`. Both `x` and the float32 result are [n, rows, width]."""
    gate, up, down = [w.transpose(1, 2) for w in weights]
    gated = _ACTIVATIONS[op.activation](op, torch.bmm(x, gate))
    return torch.bmm(gated * torch.bmm(x, up), down).float()


def add(op: Add, a: Tensor, b: Tensor) -> Tensor:
    return a + b


def multiply(op: Multiply, a: Tensor, b: Tensor) -> Tensor:
    return a * b


def pick(op: Pick, x: Tensor, rows: Tensor) -> Tensor:
    return x.index_select(0, rows)


_ACTIVATIONS: dict[str, Kernel] = {k.__name__: k for k in (silu, gelu, gelu_tanh, relu)}
_ALL = (
    embed, partial_embed, linear, rms_norm, layer_norm, rope,
    silu, gelu, gelu_tanh, relu, add, multiply, pick, head_rms_norm, scale, soft_cap, experts,
)  # fmt: skip
_VARIANTS: dict[str, Kernel] = {"offset_rms_norm": rms_norm, "scaled_rope": rope}
KERNELS: Mapping[str, Kernel] = MappingProxyType({k.__name__: k for k in _ALL} | _VARIANTS)
"""The kernels by op name. Attention and the collectives are separate parts of a backend."""
