"""A mixture of experts as two grouped matmuls, which read only the experts that were chosen.

A visit is a (token, chosen expert) pair. Routing lists each expert's visits on the device, and the
matmuls are launched for the most tiles that any routing could need, so the host never synchronises.
The order within a list is not deterministic, and no result depends on it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from core.plugin import Experts
from core_gpu_kernels.kernels.functions import activate
from core_gpu_kernels.kernels.products import fit
from core_gpu_kernels.tuning import SMALLEST_DOT, Tuning, padded, tiles


@triton.jit(do_not_specialize=["tokens"])
def _route(
    shares, lists, counts, scores, tokens, scores_stride,
    EXPERTS: tl.constexpr, CHOSEN: tl.constexpr, NORMALISE: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    expert = tl.arange(0, COLUMNS)[None, :]
    score = tl.load(
        scores + token * scores_stride + expert, (token < tokens) & (expert < EXPERTS), 0.0
    )
    score = tl.where(expert < EXPERTS, score.to(tl.float32), -float("inf"))
    share = tl.exp(score - tl.max(score, 1, keep_dims=True))
    share /= tl.sum(share, 1, keep_dims=True)

    # A row of NaN must still make CHOSEN visits, to experts that exist.
    left = tl.where(expert < EXPERTS, tl.where(share == share, share, 0.0), -1.0)
    turn = tl.full((ROWS, COLUMNS), -1, tl.int32)
    for index in range(CHOSEN):
        best = expert == tl.argmax(left, 1, keep_dims=True)
        turn, left = tl.where(best, index, turn), tl.where(best, -1.0, left)
    if NORMALISE:
        share /= tl.sum(tl.where(turn >= 0, share, 0.0), 1, keep_dims=True)

    taken, visit = (turn >= 0) & (token < tokens), token * CHOSEN + turn
    tl.store(shares + visit, share, taken)
    place = tl.atomic_add(counts + tl.broadcast_to(expert, ROWS, COLUMNS), 1, taken, sem="relaxed")
    tl.store(lists + expert * tokens + place, visit, taken)


@triton.jit(do_not_specialize=["tokens"])
def _grouped(
    out, x, weight, up, lists, counts, tokens, x_stride,
    EXPERTS: tl.constexpr, PADDED: tl.constexpr, VISITS_A_ROW: tl.constexpr, KIND: tl.constexpr,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """For each visit, its row of `x` times its expert's weight; with `up`, gated as well."""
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

    across, down = tl.arange(0, DEPTH)[None, :], tl.arange(0, DEPTH)[:, None]
    left = x + visit // VISITS_A_ROW * x_stride + across
    right = (expert.to(tl.int64) * OUTPUTS + column) * INPUTS + down
    total = tl.full((ROWS, COLUMNS), 0, tl.float32)
    factor = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for done in range(0, INPUTS, DEPTH):
        a = tl.load(left + done, listed & (across < INPUTS - done), 0.0)
        inside = (column < OUTPUTS) & (down < INPUTS - done)
        b = tl.load(weight + right + done, inside, 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
        if up is not None:
            b = tl.load(up + right + done, inside, 0.0)
            factor = tl.dot(a, b, factor, input_precision="ieee")
    if up is not None:
        total = activate(total, KIND) * factor
    tl.store(out + visit * OUTPUTS + column, total, listed & (column < OUTPUTS))


@triton.jit(do_not_specialize=["tokens"])
def _mix(
    out, results, shares, tokens,
    WIDTH: tl.constexpr, CHOSEN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (token < tokens) & (column < WIDTH)
    total = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for turn in range(CHOSEN):
        visit = token * CHOSEN + turn
        result = tl.load(results + visit * WIDTH + column, inside, 0.0).to(tl.float32)
        total += result * tl.load(shares + visit, token < tokens, 0.0)
    tl.store(out + token * WIDTH + column, total, inside)


def experts(
    tuning: Tuning,
    batch_invariant: bool,
    op: Experts,
    x: Tensor,
    scores: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
) -> Tensor:
    (tokens, width), count = x.shape, len(op.gate)
    visits = tokens * op.chosen
    shares = x.new_empty(visits, dtype=torch.float32)
    lists = x.new_empty((count, tokens), dtype=torch.int32)
    counts = x.new_zeros(count, dtype=torch.int32)
    columns = padded(count)
    rows = tuning.rows(tokens, 8 * columns)  # Routing is a chain of reductions: keep them short.
    _route[(tiles(tokens, rows),)](
        shares, lists, counts, scores, tokens, scores.stride(0),
        count, op.chosen, op.normalise, rows, columns, **tuning.options(rows * columns),
    )  # fmt: skip

    usual = tuning.product
    if not batch_invariant and visits <= count * SMALLEST_DOT:
        usual = usual._replace(rows=SMALLEST_DOT)
    elif not batch_invariant and visits >= count * tuning.bulk.rows:
        usual = tuning.bulk

    def grouped(x: Tensor, visits_a_row: int, weight: Tensor, up: Tensor | None) -> Tensor:
        _, outputs, inputs = weight.shape
        out = x.new_empty((visits, outputs))
        tile, depth = fit(usual, tuning.depth, weight)
        most = (visits + min(visits, count) * (tile.rows - 1)) // tile.rows
        _grouped[(most * tiles(outputs, tile.columns),)](
            out, x, weight, up, lists, counts, tokens, x.stride(0),
            count, padded(count), visits_a_row, op.activation, inputs, outputs,
            tile.rows, tile.columns, depth, **tile.options,
        )  # fmt: skip
        return out

    results = grouped(grouped(x, op.chosen, gate, up), 1, down, None)
    out = x.new_empty((tokens, width))
    columns = min(padded(width), tuning.elements)
    rows = tuning.rows(tokens, columns)
    _mix[tiles(tokens, rows), tiles(width, columns)](
        out, results, shares, tokens,
        width, op.chosen, rows, columns, **tuning.options(rows * columns),
    )  # fmt: skip
    return out
