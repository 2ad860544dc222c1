"""Which experts a token goes to: the `route` op, and the lists that the grouped matmuls follow.

A visit is a (token, chosen expert) pair, numbered `token * CHOSEN + turn`.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from core.plugin import Experts, Route, RoutedExperts
from core_gpu_kernels.tuning import Tuning, padded, tiles

INFINITY = tl.constexpr(float("inf"))
EXCLUDED = tl.constexpr(-1e30)
"""The rank of an expert whose group does not compete."""


@triton.jit
def _softmax(x, exists):
    x = tl.where(exists, x, -INFINITY)
    x = tl.exp(x - tl.max(x, 1, keep_dims=True))
    return x / tl.sum(x, 1, keep_dims=True)


@triton.jit
def _turns(ranking, exists, COUNT: tl.constexpr):
    """For the COUNT highest of a row, their order, in which the lower index wins a tie; else -1.

    NaN comes first, so that it reaches the row's result.
    """
    bits = tl.where(ranking == 0, 0, ranking.to(tl.int32, bitcast=True))
    key = tl.where(ranking == ranking, bits ^ ((bits >> 31) & 0x7FFFFFFF), 0x7FFFFFFF)
    key, index = tl.where(exists, key, -0x7FFFFFFF), tl.arange(0, key.shape[1])[None, :]
    turns = tl.full(key.shape, -1, tl.int32)
    for turn in range(COUNT):  # A warp reduces integers in one instruction.
        highest = key == tl.max(key, 1, keep_dims=True)
        best = index == tl.min(tl.where(highest, index, key.shape[1]), 1, keep_dims=True)
        turns, key = tl.where(best, turn, turns), tl.where(best, -0x7FFFFFFF, key)
    return turns


@triton.jit(do_not_specialize=["tokens"])
def _route(
    out, logits, bias, tokens, stride, scale,
    SOFTMAX: tl.constexpr, CHOSEN: tl.constexpr, NORMALISE: tl.constexpr,
    GROUPS: tl.constexpr, SIZE: tl.constexpr, CHOSEN_GROUPS: tl.constexpr, GROUP_TOP: tl.constexpr,
    ROWS: tl.constexpr, ALL_GROUPS: tl.constexpr, MEMBERS: tl.constexpr,
):  # fmt: skip
    """Each group is padded to MEMBERS columns, and the groups to ALL_GROUPS."""
    token = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, ALL_GROUPS * MEMBERS)[None, :]
    expert = column // MEMBERS * SIZE + column % MEMBERS
    exists = (column // MEMBERS < GROUPS) & (column % MEMBERS < SIZE)
    x = tl.load(logits + token * stride + expert, exists & (token < tokens), 0.0).to(tl.float32)
    scores = _softmax(x, exists) if SOFTMAX else 1 / (1 + tl.exp(-x))
    ranking = scores
    if bias is not None:
        ranking += tl.load(bias + expert, exists, 0.0).to(tl.float32)

    if CHOSEN_GROUPS < GROUPS:
        grouped = tl.reshape(ranking, ROWS * ALL_GROUPS, MEMBERS)
        tops = _turns(grouped, tl.arange(0, MEMBERS)[None, :] < SIZE, GROUP_TOP) >= 0
        sums = tl.reshape(tl.sum(tl.where(tops, grouped, 0.0), 1), ROWS, ALL_GROUPS)
        turns = _turns(sums, tl.arange(0, ALL_GROUPS)[None, :] < GROUPS, CHOSEN_GROUPS)
        turns = tl.broadcast_to(turns[:, :, None], ROWS, ALL_GROUPS, MEMBERS)
        ranking = tl.where(tl.reshape(turns, ranking.shape) >= 0, ranking, EXCLUDED)
    # A product, so that a row of NaN stays one.
    weights = scores * (_turns(ranking, exists, CHOSEN) >= 0).to(tl.float32)
    if NORMALISE:
        weights /= tl.sum(weights, 1, keep_dims=True) + 1e-20
    tl.store(out + token * (GROUPS * SIZE) + expert, weights * scale, exists & (token < tokens))


def route(tuning: Tuning, op: Route, logits: Tensor, bias: Tensor | None) -> Tensor:
    tokens, count = logits.shape
    out = logits.new_empty((tokens, count))
    groups = op.groups if op.chosen_groups < op.groups else 1
    sides = padded(groups), padded(count // groups)
    rows, options = _short_tile(tuning, tokens, sides[0] * sides[1])
    _route[(tiles(tokens, rows),)](
        out, logits, bias, tokens, logits.stride(0), float(op.scale),
        op.scoring == "softmax", op.chosen, op.normalise,
        groups, count // groups, op.chosen_groups, op.group_top, rows, *sides, **options,
    )  # fmt: skip
    return out


def _short_tile(tuning: Tuning, tokens: int, columns: int) -> tuple[int, dict[str, Any]]:
    """Routing is a chain of reductions, which is quickest within a warp or two."""
    rows = tuning.rows(tokens, 8 * columns)
    return rows, tuning.options(rows * columns)


class Routing(NamedTuple):
    """A kernel's argument: how tokens choose experts, and where the choices are kept."""

    shares: Tensor
    """Float32 [visits]: their weights."""
    lists: Tensor
    """[experts, tokens]: each expert's visits, but for those whose share is zero."""
    counts: Tensor
    EXPERTS: Any
    PADDED: Any
    CHOSEN: Any
    SOFTMAX: Any
    """Without it, the scores are the shares already."""
    NORMALISE: Any


def routing_of(op: Experts | RoutedExperts, scores: Tensor) -> Routing:
    """With nothing written yet."""
    tokens, count = scores.shape
    rule = (True, op.normalise) if isinstance(op, Experts) else (False, False)
    return Routing(
        scores.new_empty(tokens * op.chosen, dtype=torch.float32),
        scores.new_empty((count, tokens), dtype=torch.int32),
        scores.new_empty(count, dtype=torch.int32),
        *map(tl.constexpr, (count, padded(count), op.chosen, *rule)),
    )


@triton.jit
def choose(routing, scores, stride, token, tokens):
    """For [tokens, experts]: the visits, their shares, and which of them are made."""
    expert = tl.arange(0, routing.PADDED)[None, :]
    exists = expert < routing.EXPERTS
    share = tl.load(scores + token * stride + expert, (token < tokens) & exists, 0.0).to(tl.float32)
    if routing.SOFTMAX:
        share = _softmax(share, exists)
    turn = _turns(tl.abs(share), exists, routing.CHOSEN)
    if routing.NORMALISE:
        share /= tl.sum(tl.where(turn >= 0, share, 0.0), 1, keep_dims=True)
    return token * routing.CHOSEN + turn, share, (turn >= 0) & (token < tokens)


@triton.jit(do_not_specialize=["tokens"])
def _list(routing, scores, stride, tokens, ROWS: tl.constexpr):
    token = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    visit, share, taken = choose(routing, scores, stride, token, tokens)
    tl.store(routing.shares + visit, share, taken)
    expert = tl.broadcast_to(tl.arange(0, routing.PADDED)[None, :], visit.shape)
    taken &= share != 0
    place = tl.atomic_add(routing.counts + expert, 1, taken, sem="relaxed")
    tl.store(routing.lists + expert * tokens + place, visit, taken)


def list_visits(tuning: Tuning, routing: Routing, scores: Tensor) -> None:
    """The order within a list is not deterministic, and no result depends on it."""
    tokens, count = scores.shape
    rows, options = _short_tile(tuning, tokens, padded(count))
    routing.counts.zero_()
    _list[(tiles(tokens, rows),)](routing, scores, scores.stride(0), tokens, rows, **options)
