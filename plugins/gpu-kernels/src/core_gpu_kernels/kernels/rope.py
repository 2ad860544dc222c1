"""Rotary embedding, for the ops of attention that do not apply it as they write their cache."""

import triton
import triton.language as tl
from torch import Tensor

from core.plugin import Rope
from core_gpu_kernels.tuning import Tuning, padded, tiles


@triton.jit
def rotated(heads, inside, cos, sin, token, real, PAIRS: tl.constexpr, COLUMNS: tl.constexpr):
    """Load the heads at these addresses and apply RoPE to each pair (i, i + PAIRS)."""
    column = tl.arange(0, COLUMNS)[None, None, :]
    x = tl.load(heads + column, inside, 0.0)
    if PAIRS > 0:
        paired, angle = column < 2 * PAIRS, token * PAIRS + column % PAIRS
        partner = tl.load(heads + (column + PAIRS) % (2 * PAIRS), inside & paired, 0.0)
        along = tl.load(cos + angle, real & paired, 1.0)
        across = tl.load(sin + angle, real & paired, 0.0)
        across = tl.where(column < PAIRS, -across, across)
        x = x.to(tl.float32) * along + partner.to(tl.float32) * across
    return x


@triton.jit
def rotate(
    out, x, cos, sin, token, real, stride,
    HEADS: tl.constexpr, SIZE: tl.constexpr, PAIRS: tl.constexpr,
    SOME: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Write SOME of these tokens' heads, those of the grid's second axis."""
    head = (tl.program_id(1) * SOME + tl.arange(0, SOME))[None, :, None]
    column = tl.arange(0, COLUMNS)[None, None, :]
    inside = real & (head < HEADS) & (column < SIZE)
    y = rotated(x + token * stride + head * SIZE, inside, cos, sin, token, real, PAIRS, COLUMNS)
    tl.store(out + (token * HEADS + head) * SIZE + column, y, inside)


@triton.jit(do_not_specialize=["tokens"])
def _rope(
    out, x, cos, sin, tokens, stride,
    HEADS: tl.constexpr, SIZE: tl.constexpr, PAIRS: tl.constexpr,
    TOKENS: tl.constexpr, SOME: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    token = (tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS))[:, None, None]
    rotate(out, x, cos, sin, token, token < tokens, stride, HEADS, SIZE, PAIRS, SOME, COLUMNS)


def head_tile(tuning: Tuning, count: int, heads: int, size: int) -> tuple[int, int, int]:
    """The tokens, heads and columns of a program."""
    columns = padded(size)
    some = min(padded(heads), max(tuning.elements // 2 // columns, 1))
    return tuning.rows(count, 2 * some * columns), some, columns


def rope(tuning: Tuning, op: Rope, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    count, heads, out = x.shape[0], x.shape[1] // op.head_size, x.new_empty(x.shape)
    tokens, some, columns = head_tile(tuning, count, heads, op.head_size)
    _rope[tiles(count, tokens), tiles(heads, some)](
        out, x, cos, sin, count, x.stride(0), heads, op.head_size, cos.shape[1],
        tokens, some, columns, **tuning.options(tokens * some * columns),
    )  # fmt: skip
    return out
