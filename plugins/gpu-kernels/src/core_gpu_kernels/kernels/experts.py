"""A mixture of experts as two grouped matmuls, which read only the experts that were chosen.

A visit is a (token, chosen expert) pair. Routing lists each expert's visits on the device, and the
matmuls are launched for the most tiles that any routing could need, so the host never synchronises.
The order within a list is not deterministic, and no result depends on it.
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
from core_gpu_kernels.tuning import Tuning, padded, tiles

Stack = Tensor | Packed


@triton.jit(do_not_specialize=["tokens"])
def _route(
    shares, lists, counts, scores, tokens, scores_stride,
    EXPERTS: tl.constexpr, CHOSEN: tl.constexpr, SOFTMAX: tl.constexpr, NORMALISE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Without SOFTMAX, the scores are the shares already. A share of zero is not listed."""
    token = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    expert = tl.arange(0, COLUMNS)[None, :]
    share = tl.load(
        scores + token * scores_stride + expert, (token < tokens) & (expert < EXPERTS), 0.0
    ).to(tl.float32)
    if SOFTMAX:
        score = tl.where(expert < EXPERTS, share, -float("inf"))
        share = tl.exp(score - tl.max(score, 1, keep_dims=True))
        share /= tl.sum(share, 1, keep_dims=True)

    # NaN is chosen first, so that it reaches the row's result, and only among experts that exist.
    left = tl.where(expert < EXPERTS, tl.where(share == share, tl.abs(share), float("inf")), -1.0)
    turn = tl.full((ROWS, COLUMNS), -1, tl.int32)
    for index in range(CHOSEN):
        best = expert == tl.argmax(left, 1, keep_dims=True)
        turn, left = tl.where(best, index, turn), tl.where(best, -1.0, left)
    if NORMALISE:
        share /= tl.sum(tl.where(turn >= 0, share, 0.0), 1, keep_dims=True)

    taken, visit = (turn >= 0) & (token < tokens), token * CHOSEN + turn
    tl.store(shares + visit, share, taken)
    taken &= share != 0
    place = tl.atomic_add(counts + tl.broadcast_to(expert, ROWS, COLUMNS), 1, taken, sem="relaxed")
    tl.store(lists + expert * tokens + place, visit, taken)


@triton.jit(do_not_specialize=["tokens"])
def _grouped(
    out, x, weight, bias, gate, gate_bias, shares, lists, counts, tokens, x_stride,
    EXPERTS: tl.constexpr, PADDED: tl.constexpr, VISITS_A_ROW: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    KIND: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr,
):  # fmt: skip
    """For each visit, its row of `x`, times any share, through its expert's layer."""
    OUTPUTS: tl.constexpr = weight.OUTPUTS
    across_all: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    tile, each = tl.program_id(0) // across_all, tl.arange(0, PADDED)
    needs = (tl.load(counts + each, each < EXPERTS, 0) + ROWS - 1) // ROWS
    before = tl.cumsum(needs, 0) <= tile
    expert = tl.sum(before.to(tl.int32), 0)
    if expert >= EXPERTS:
        return
    place = ((tile - tl.sum(tl.where(before, needs, 0), 0)) * ROWS + tl.arange(0, ROWS))[:, None]
    listed = place < tl.load(counts + expert)
    visit = tl.load(lists + expert * tokens + place, listed, 0).to(tl.int64)
    column = (tl.program_id(0) % across_all * COLUMNS + tl.arange(0, COLUMNS))[None, :]

    left, row = x + visit // VISITS_A_ROW * x_stride, expert.to(tl.int64) * OUTPUTS + column
    inside = column < OUTPUTS
    share = 1.0 if shares is None else tl.load(shares + visit, listed, 0.0)
    total = _with_bias(product(left, listed, weight, row, inside) * share, bias, row, inside)
    if gate is not None:
        g = _with_bias(product(left, listed, gate, row, inside) * share, gate_bias, row, inside)
        if KIND == "clamped":  # Unlike a GPU's minimum and maximum, these keep NaN.
            total = tl.where(total > LIMIT, LIMIT, tl.where(total < -LIMIT, -LIMIT, total))
            total = (total + 1) * swish(tl.where(g > LIMIT, LIMIT, g), ALPHA)
        else:
            total *= activate(g, KIND)
    elif KIND is not None:
        total = activate(total, KIND)
    tl.store(out + visit * OUTPUTS + column, total, listed & inside)


@triton.jit
def _with_bias(total, bias, row, inside):
    if bias is not None:
        total += tl.load(bias + row, inside, 0.0).to(tl.float32)
    return total


@triton.jit(do_not_specialize=["tokens"])
def _mix(
    out, results, shares, tokens,
    WIDTH: tl.constexpr, CHOSEN: tl.constexpr, WEIGHED: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (token < tokens) & (column < WIDTH)
    total = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for turn in range(CHOSEN):
        visit = token * CHOSEN + turn
        share = tl.load(shares + visit, token < tokens, 0.0)
        result = tl.load(results + visit * WIDTH + column, inside & (share != 0), 0.0)
        total += result.to(tl.float32) * (1.0 if WEIGHED else share)
    tl.store(out + token * WIDTH + column, total, inside)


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
    (tokens, width), count = x.shape, len(op.up)
    visits = tokens * op.chosen
    shares = x.new_empty(visits, dtype=torch.float32)
    lists = x.new_empty((count, tokens), dtype=torch.int32)
    counts = x.new_zeros(count, dtype=torch.int32)
    routing = (True, op.normalise) if isinstance(op, Experts) else (False, False)
    columns = padded(count)
    rows = tuning.rows(tokens, 8 * columns)  # Routing is a chain of reductions: keep them short.
    _route[(tiles(tokens, rows),)](
        shares, lists, counts, scores, tokens, scores.stride(0),
        count, op.chosen, *routing, rows, columns, **tuning.options(rows * columns),
    )  # fmt: skip

    usual = tuning.product if batch_invariant else tuning.product_for(visits / count)
    weighs_input = isinstance(op, RoutedExperts) and op.weighs_input

    def grouped(x: Tensor, weight: Stack, bias: Tensor | None, is_first: bool) -> Tensor:
        outputs, kind = weight.shape[1], op.activation if is_first else None
        out = x.new_empty((visits, outputs))
        tile, matrix = fit(usual, tuning.depth, x, weight)
        gating: tuple[Any, Any] = None, None
        if is_first and gate is not None:
            gating = fit(usual, tuning.depth, x, gate)[1], gate_bias
        activation = (
            ("clamped", kind.alpha, kind.limit) if isinstance(kind, ClampedSwiGlu) else (kind, 0, 0)
        )
        most = (visits + min(visits, count) * (tile.rows - 1)) // tile.rows
        _grouped[(most * tiles(outputs, tile.columns),)](
            out, x, matrix, bias, *gating, shares if is_first and weighs_input else None,
            lists, counts, tokens, x.stride(0), count, padded(count), op.chosen if is_first else 1,
            tile.rows, tile.columns, *activation, **tile.options,
        )  # fmt: skip
        return out

    results = grouped(grouped(x, up, up_bias, True), down, down_bias, False)
    out = x.new_empty((tokens, width))
    columns = min(padded(width), tuning.elements)
    rows = tuning.rows(tokens, columns)
    _mix[tiles(tokens, rows), tiles(width, columns)](
        out, results, shares, tokens,
        width, op.chosen, weighs_input, rows, columns, **tuning.options(rows * columns),
    )  # fmt: skip
    return out
