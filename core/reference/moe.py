"""The reference kernels of the mixture-of-experts ops. No shape depends on the routing."""

from __future__ import annotations

import torch
from torch import Tensor

from core.plugin import ClampedSwiGlu, Experts, Route, RoutedExperts
from core.reference.ops import ACTIVATIONS

MAX_EXPERT_VALUES = 1 << 25
"""Experts are batched together as long as no activation or gathered matrix is larger."""
EXCLUDED = -1e30  # Finite, since infinities turn into NaN on some devices.

Stacks = list[Tensor | None]
"""Gate, up and down, and then their biases, each stacked as [experts, ...]."""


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
    ids, shares = _top(scores.float().softmax(-1), op.chosen)
    if op.normalise:
        shares = shares / shares.sum(-1, keepdim=True)
    return _mix(op, x, ids, shares, [gate, up, down, None, None, None], weighs_input=False)


def routed_experts(op: RoutedExperts, x: Tensor, routing: Tensor, *stacks: Tensor | None) -> Tensor:
    """`stacks` are the op's three matrices and three biases, each stacked as [experts, ...]."""
    ids, _ = _top(routing.float().abs(), op.chosen)
    every = _every(routing.shape[1], routing)
    shares = ((ids[..., None] == every).float() * routing.float()[:, None]).sum(-1)
    return _mix(op, x, ids, shares, list(stacks), op.weighs_input)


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


def _mix(
    op: Experts | RoutedExperts,
    x: Tensor,
    ids: Tensor,
    shares: Tensor,
    stacks: Stacks,
    weighs_input: bool,
) -> Tensor:
    """The weighted sum of each row's experts. `ids` and `shares` are [rows, chosen]."""
    assert stacks[1] is not None
    (count, inner, width), rows = stacks[1].shape, x.shape[0]
    if rows * op.chosen < count:  # Few tokens: gather only the routed experts' weights.
        wanted = ids.reshape(-1).to(torch.int32)
        copies = x[:, None].expand(rows, op.chosen, width).reshape(rows * op.chosen, 1, width)
        shares, each = shares.reshape(rows * op.chosen, 1, 1), []
        step = max(MAX_EXPERT_VALUES // (inner * width), 1)
        for start in range(0, max(rows * op.chosen, 1), step):  # Once, even with no rows.
            part = slice(start, start + step)
            each.append(
                _mlps(op, copies[part], shares[part], _gather(stacks, wanted[part]), weighs_input)
            )
        return torch.cat(each).reshape(rows, op.chosen, width).sum(1).to(x.dtype)

    # Most experts are chosen by some row, so all of them run on every row.
    spread = ((ids == _every(count, x)[:, None, None]).float() * shares).sum(-1, keepdim=True)
    total = torch.zeros_like(x, dtype=torch.float32)
    step = max(MAX_EXPERT_VALUES // (rows * max(inner, width)), 1)
    for start in range(0, count, step):
        share = spread[start : start + step]
        some = [None if w is None else w[start : start + step] for w in stacks]
        total = total + _mlps(
            op, x.expand(share.shape[0], rows, width), share, some, weighs_input
        ).sum(0)
    return total.to(x.dtype)


def _gather(stacks: Stacks, ids: Tensor) -> Stacks:
    return [None if w is None else w.index_select(0, ids) for w in stacks]


def _mlps(
    op: Experts | RoutedExperts, x: Tensor, share: Tensor, stacks: Stacks, weighs_input: bool
) -> Tensor:
    """Run n experts on `x` and weigh them. Both `x` and the float32 result are [n, rows, width]."""
    gate, up, down, gate_bias, up_bias, down_bias = stacks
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
