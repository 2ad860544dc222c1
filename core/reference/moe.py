"""The reference kernels of the mixture-of-experts ops. No shape depends on the routing."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from core.plugin import ClampedSwiGlu, Experts, Route, RoutedExperts
from core.reference.compact import Compact
from core.reference.ops import ACTIVATIONS

MAX_EXPERT_VALUES = 1 << 25
"""Experts are batched together as long as no activation or gathered matrix is larger."""
EXCLUDED = -1e30  # Finite, since infinities turn into NaN on some devices.

Stacks = Sequence[Tensor | Compact | None]
"""Gate, up and down, and then their biases, each stacked as [experts, ...]."""
Mlps = Callable[[Experts | RoutedExperts, Tensor, Tensor, list[Tensor | None]], Tensor]


def route(op: Route, logits: Tensor, bias: Tensor | None) -> Tensor:
    rows, count = logits.shape
    scores = logits.float().softmax(-1) if op.scoring == "softmax" else logits.float().sigmoid()
    ranking = scores if bias is None else scores + bias
    if op.chosen_groups < op.groups:
        grouped = ranking.reshape(rows, op.groups, count // op.groups)
        ids, _ = _top(_top(grouped, op.group_top)[1].sum(-1), op.chosen_groups)
        competes = _among(ids, op.groups)[..., None]
        ranking = torch.where(competes, grouped, torch.full_like(grouped, EXCLUDED))
        ranking = ranking.reshape(rows, count)
    # A product, so that a row of NaN stays one.
    weights = scores * _among(_top(ranking, op.chosen)[0], count).float()
    if op.normalise:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return (weights * op.scale).to(logits.dtype)


def experts(
    op: Experts, x: Tensor, scores: Tensor, gate: Tensor, up: Tensor, down: Tensor
) -> Tensor:
    """The weights are stacked as [experts, ...]."""
    return mix(op, x, scores, [gate, up, down, None, None, None], run_mlps, len(op.up))


def routed_experts(op: RoutedExperts, x: Tensor, routing: Tensor, *stacks: Tensor | None) -> Tensor:
    """`stacks` are the op's three matrices and three biases, each stacked as [experts, ...]."""
    return mix(op, x, routing, list(stacks), run_mlps, len(op.up))


def experts_working_bytes(op: Experts | RoutedExperts, rows: int, itemsize: int) -> int:
    """The most scratch memory that either kernel needs for up to `rows` rows."""
    count, (inner, width) = len(op.up), op.up[0].shape
    together = max(MAX_EXPERT_VALUES // (inner * width), 1)
    fetched = 3 * min(rows * op.chosen, count - 1, together) * inner * width * itemsize
    one = rows * max(inner, width)
    return max(fetched, 4 * 4 * min(count * one, max(MAX_EXPERT_VALUES, one)))


def _every(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, dtype=torch.float32, device=like.device)


def _among(ids: Tensor, count: int) -> Tensor:
    """[rows, count]: whether each index is one of its row's `ids`."""
    return (ids[..., None] == _every(count, ids)).any(-2)


def _top(left: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The indices and values of the `k` largest along the last axis, both as float32.

    Uses repeated maxima, since some XLA devices have no `topk`.
    """
    every = _every(left.shape[-1], left)
    last, taken = torch.full_like(left, left.shape[-1] - 1), torch.full_like(left, EXCLUDED)
    ids, values = [], []
    for _ in range(k):
        values.append(left.amax(-1, keepdim=True))
        ids.append(torch.where(left == values[-1], every, last).amin(-1, keepdim=True))
        left = torch.where(every == ids[-1], taken, left)
    return torch.cat(ids, -1), torch.cat(values, -1)


def _choose(op: Experts | RoutedExperts, scores: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's experts and their weights, both [rows, chosen]."""
    if isinstance(op, Experts):
        ids, shares = _top(scores.float().softmax(-1), op.chosen)
        return ids, shares / shares.sum(-1, keepdim=True) if op.normalise else shares
    ids, _ = _top(scores.float().abs(), op.chosen)
    every = _every(scores.shape[1], scores)
    return ids, ((ids[..., None] == every).float() * scores.float()[:, None]).sum(-1)


def mix(
    op: Experts | RoutedExperts,
    x: Tensor,
    scores: Tensor,
    stacks: Stacks,
    mlps: Mlps,
    most: int,
    gathers: bool = True,
) -> Tensor:
    """The weighted sum of each row's experts, of which `mlps` is given at `most` so many at once.

    Unless it `gathers`, a row's experts are added in the same order whatever the batch.
    """
    assert stacks[1] is not None
    (count, inner, width), rows = stacks[1].shape, x.shape[0]
    ids, shares = _choose(op, scores)
    if gathers and rows * op.chosen < count:  # Few tokens: gather only the routed experts' weights.
        wanted = ids.reshape(-1).to(torch.int32)
        copies = x[:, None].expand(rows, op.chosen, width).reshape(rows * op.chosen, 1, width)
        shares, each = shares.reshape(rows * op.chosen, 1, 1), []
        step = min(max(MAX_EXPERT_VALUES // (inner * width), 1), most)
        for start in range(0, max(rows * op.chosen, 1), step):  # Once, even with no rows.
            part = slice(start, start + step)
            each.append(mlps(op, copies[part], shares[part], _gather(stacks, wanted[part])))
        return torch.cat(each).reshape(rows, op.chosen, width).sum(1).to(x.dtype)

    # Most experts are chosen by some row, so all of them run on every row.
    spread = ((ids == _every(count, x)[:, None, None]).float() * shares).sum(-1, keepdim=True)
    total = torch.zeros_like(x, dtype=torch.float32)
    step = min(max(MAX_EXPERT_VALUES // (rows * max(inner, width)), 1), most)
    for start in range(0, count, step):
        share, part = spread[start : start + step], slice(start, start + step)
        copies = x.expand(share.shape[0], rows, width)
        total = total + mlps(op, copies, share, _slice(stacks, part)).sum(0)
    return total.to(x.dtype)


def _gather(stacks: Stacks, ids: Tensor) -> list[Tensor | None]:
    return [None if w is None else w.index_select(0, ids) for w in stacks]


def _slice(stacks: Stacks, part: slice) -> list[Tensor | None]:
    return [None if w is None else w[part] for w in stacks]


def run_mlps(
    op: Experts | RoutedExperts, x: Tensor, share: Tensor, stacks: list[Tensor | None]
) -> Tensor:
    """Run n experts on `x` and weigh them. Both `x` and the float32 result are [n, rows, width]."""
    gate, up, down, gate_bias, up_bias, down_bias = stacks
    weighs_input = isinstance(op, RoutedExperts) and op.weighs_input
    if weighs_input:
        x = (x.float() * share).to(x.dtype)
    h, activation = _product(x, up, up_bias), op.activation
    if isinstance(activation, ClampedSwiGlu):
        limit = activation.limit
        g = _product(x, gate, gate_bias).clamp(max=limit)
        h = (h.clamp(-limit, limit) + 1) * (g * torch.sigmoid(g * activation.alpha))
    elif gate is None:
        h = ACTIVATIONS[activation](op, h)
    else:
        h = ACTIVATIONS[activation](op, _product(x, gate, gate_bias)) * h
    each = _product(h, down, down_bias).float()
    # An expert may overflow on a row not routed to it, which a weight of 0 would not cancel.
    return torch.where(share == 0, torch.zeros_like(each), each if weighs_input else each * share)


def _product(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    assert weight is not None
    product = torch.bmm(x, weight.transpose(1, 2))
    return product if bias is None else (product.float() + bias[:, None]).to(x.dtype)
