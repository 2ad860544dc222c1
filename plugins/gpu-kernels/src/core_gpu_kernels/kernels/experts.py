"""A mixture of experts as two grouped matmuls, which read only the experts that were chosen.

Each expert's visits are listed on the device, and the matmuls are launched for the most tiles that
any routing could need, so the host never synchronises. For a few tokens the matmuls are the only
launches: each program of the first routes them all, and the second mixes its own results.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from core.plugin import ClampedSwiGlu, Experts, RoutedExperts
from core.reference import Packed
from core_gpu_kernels.kernels.functions import activate, swish
from core_gpu_kernels.kernels.matrices import fit, product
from core_gpu_kernels.kernels.routing import choose, list_visits, routing_of
from core_gpu_kernels.tuning import SMALLEST_DOT, Tile, Tuning, padded, tiles

Stack = Tensor | Packed

BAND = tl.constexpr(8)
"""Tiles of an expert's visits that go through its weight together, to find it in the cache."""
FEW_SCORES = 2048
"""The most scores that each program of a matmul may route by itself."""


@triton.jit
def _listed_tile(routing, tokens, ACROSS: tl.constexpr, ROWS: tl.constexpr):
    """This program's expert, its tile of columns, its visits, and which of those are real.

    The expert is out of range if there is nothing to do.
    """
    each = tl.arange(0, routing.PADDED)
    counts = tl.load(routing.counts + each, each < routing.EXPERTS, 0)
    needs = (counts + ROWS - 1) // ROWS
    before = tl.cumsum(needs, 0) <= tl.program_id(0) // ACROSS
    expert = tl.sum(before.to(tl.int32), 0)
    count = tl.sum(tl.where(each == expert, counts, 0), 0)
    own = tl.program_id(0) - tl.sum(tl.where(before, needs, 0), 0) * ACROSS
    first, own = own // (BAND * ACROSS) * BAND, own % (BAND * ACROSS)
    height = tl.maximum(tl.minimum((count + ROWS - 1) // ROWS - first, BAND), 1)
    place = ((first + own % height) * ROWS + tl.arange(0, ROWS))[:, None]
    visit = tl.load(routing.lists + expert * tokens + place, place < count, 0)
    return expert, own // height, visit, place < count


@triton.jit
def _routed_tile(
    routing, scores, stride, tokens, FEW: tl.constexpr, ACROSS: tl.constexpr, ROWS: tl.constexpr
):
    """As `_listed_tile`, and the shares, from the scores. It leaves the lists for what follows."""
    token, each = tl.arange(0, FEW)[:, None], tl.arange(0, routing.PADDED)[None, :]
    visit, share, taken = choose(routing, scores, stride, token, tokens)
    made = taken & (share != 0)
    counts = tl.sum(made.to(tl.int32), 0, keep_dims=True)
    if tl.program_id(0) == 0:
        tl.store(routing.counts + each, counts, each < routing.EXPERTS)
        for turn in range(routing.CHOSEN):
            one = token * routing.CHOSEN + turn
            its = tl.sum(tl.where(visit == one, share, 0.0), 1, keep_dims=True)
            tl.store(routing.shares + one, its, token < tokens)

    before = tl.cumsum((counts > 0).to(tl.int32), 1) <= tl.program_id(0) // ACROSS
    expert = tl.sum(before.to(tl.int32))
    visit = tl.max(tl.where(made & (each == expert), visit, -1), 1)
    share = tl.sum(tl.where(made & (each == expert), share, 0.0), 1)
    if tl.program_id(0) % ACROSS == 0:
        place = tl.cumsum((visit >= 0).to(tl.int32), 0) - 1
        tl.store(routing.lists + expert * tokens + place, visit, visit >= 0)
    if FEW < ROWS:
        same = tl.arange(0, ROWS)[:, None] == tl.arange(0, FEW)[None, :]
        visit = tl.max(tl.where(same, visit[None, :], -1), 1)
        share = tl.sum(tl.where(same, share[None, :], 0.0), 1)
    visit, share = visit[:, None], share[:, None]
    return expert, tl.program_id(0) % ACROSS, visit, visit >= 0, share


@triton.jit
def _layer(x, listed, share, weight, bias, expert, column):
    row, inside = expert.to(tl.int64) * weight.OUTPUTS + column, column < weight.OUTPUTS
    total = product(x, listed, weight, row, inside) * share
    if bias is not None:
        total += tl.load(bias + row, inside, 0.0).to(tl.float32)
    return total


@triton.jit(do_not_specialize=["tokens"])
def _experts_up(
    out, x, x_stride, up, up_bias, gate, gate_bias, routing, tokens,
    scores, scores_stride, arrivals, FEW: tl.constexpr, FINISHES: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, WEIGHED: tl.constexpr,
    GATED: tl.constexpr, KIND: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr,
):  # fmt: skip
    """For each visit, its token, times its share if WEIGHED, through its expert's first layer."""
    across: tl.constexpr = (up.OUTPUTS + COLUMNS - 1) // COLUMNS
    if FEW:
        found = _routed_tile(routing, scores, scores_stride, tokens, FEW, across, ROWS)
        expert, tile, visit, listed, share = found
        if tl.program_id(0) == 0:
            tl.store(arrivals + tl.arange(0, FINISHES), 0)
    else:
        expert, tile, visit, listed = _listed_tile(routing, tokens, across, ROWS)
        share = tl.load(routing.shares + visit, listed, 0.0)
    if expert >= routing.EXPERTS:
        return

    column = (tile * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    left, factor = x + (visit // routing.CHOSEN).to(tl.int64) * x_stride, share if WEIGHED else 1.0
    total = _layer(left, listed, factor, up, up_bias, expert, column)
    if GATED:  # Triton 3.6 cannot compare a matrix with None.
        g = _layer(left, listed, factor, gate, gate_bias, expert, column)
        if KIND == "clamped":  # Unlike a GPU's minimum and maximum, these keep NaN.
            total = tl.where(total > LIMIT, LIMIT, tl.where(total < -LIMIT, -LIMIT, total))
            total = (total + 1) * swish(tl.where(g > LIMIT, LIMIT, g), ALPHA)
        else:
            total *= activate(g, KIND)
    else:
        total = activate(total, KIND)
    out += visit.to(tl.int64) * up.OUTPUTS
    tl.store(out + column, total, listed & (column < up.OUTPUTS))


@triton.jit
def _mix(out, results, routing, token, tokens, column, WIDTH: tl.constexpr, WEIGHED: tl.constexpr):
    inside = (token < tokens) & (column < WIDTH)
    total = tl.full(inside.shape, 0, tl.float32)
    for turn in tl.static_range(routing.CHOSEN):
        visit = token * routing.CHOSEN + turn
        share = tl.load(routing.shares + visit, token < tokens, 0.0)
        # Past the multiprocessor's own cache: others of the same launch may have written these.
        result = tl.load(results + visit * WIDTH + column, inside, 0.0, cache_modifier=".cg")
        total += tl.where(share == 0, 0.0, result.to(tl.float32) * (1.0 if WEIGHED else share))
    tl.store(out + token * WIDTH + column, total, inside)


@triton.jit(do_not_specialize=["tokens"])
def _experts_down(
    results, x, down, bias, routing, tokens, out, arrivals,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, WEIGHED: tl.constexpr,
):  # fmt: skip
    """With `arrivals`, the last program to finish with some columns mixes them. None waits."""
    across: tl.constexpr = (down.OUTPUTS + COLUMNS - 1) // COLUMNS
    expert, tile, visit, listed = _listed_tile(routing, tokens, across, ROWS)
    if arrivals is not None:  # No expert has a second tile of rows, and idle programs count too.
        tile = tl.program_id(0) % across
    column = (tile * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    if expert < routing.EXPERTS:
        row = visit.to(tl.int64)
        total = _layer(x + row * down.INPUTS, listed, 1.0, down, bias, expert, column)
        tl.store(results + row * down.OUTPUTS + column, total, listed & (column < down.OUTPUTS))
    if arrivals is not None:
        tl.debug_barrier()  # One thread then releases what all have stored.
        if tl.atomic_add(arrivals + tile, 1, sem="acq_rel") == tl.num_programs(0) // across - 1:
            token = tl.arange(0, ROWS).to(tl.int64)[:, None]
            _mix(out, results, routing, token, tokens, column, down.OUTPUTS, WEIGHED)


@triton.jit(do_not_specialize=["tokens"])
def _experts_mix(
    out, results, routing, tokens,
    WIDTH: tl.constexpr, WEIGHED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    _mix(out, results, routing, token, tokens, column, WIDTH, WEIGHED)


def experts(
    tuning: Tuning,
    batch_invariant: bool,
    op: Experts | RoutedExperts,
    x: Tensor,
    scores: Tensor,
    gate: Stack | None,
    up: Stack,
    down: Stack,
    gate_bias: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> Tensor:
    (tokens, width), (count, inner, _) = x.shape, up.shape
    visits, routing = tokens * op.chosen, routing_of(op, scores)
    hidden, results = x.new_empty((visits, inner)), x.new_empty((visits, width))
    out = x.new_empty((tokens, width))
    weighed = isinstance(op, RoutedExperts) and op.weighs_input
    usual = tuning.product if batch_invariant else tuning.product_for(visits / count)
    first, up_matrix = fit(usual, tuning.depth, x, up)
    second, down_matrix = fit(usual, tuning.depth, x, down)
    gate_matrix = None if gate is None else fit(usual, tuning.depth, x, gate)[1]

    # Another tile could sum a softmax in another order, so batch-invariant results take one way.
    few = min(FEW_SCORES // padded(count), SMALLEST_DOT)
    if is_few := 0 < tokens <= few and not batch_invariant:
        finishes = padded(tiles(width, second.columns))
        arrivals = x.new_empty(finishes, dtype=torch.int32)
        folded: tuple[Any, ...] = scores, scores.stride(0), arrivals, few, finishes
    else:
        list_visits(tuning, routing, scores)
        arrivals, folded = None, (None, 0, None, 0, 0)

    def grid(tile: Tile, outputs: int) -> tuple[int]:
        busy = min(visits, count)
        most = busy if is_few else (visits + busy * (tile.rows - 1)) // tile.rows
        return (most * tiles(outputs, tile.columns),)

    kind = op.activation
    activation = (
        ("clamped", kind.alpha, kind.limit) if isinstance(kind, ClampedSwiGlu) else (kind, 0, 0)
    )
    _experts_up[grid(first, inner)](
        hidden, x, x.stride(0), up_matrix, up_bias, gate_matrix, gate_bias, routing, tokens,
        *folded, first.rows, first.columns, weighed, gate is not None, *activation,
        **first.options,
    )  # fmt: skip
    _experts_down[grid(second, width)](
        results, hidden, down_matrix, down_bias, routing, tokens, out, arrivals,
        second.rows, second.columns, weighed, **second.options,
    )  # fmt: skip
    if not is_few:
        columns = min(padded(width), tuning.elements)
        rows = tuning.rows(tokens, columns)
        _experts_mix[tiles(tokens, rows), tiles(width, columns)](
            out, results, routing, tokens,
            width, weighed, rows, columns, **tuning.options(rows * columns),
        )  # fmt: skip
    return out
