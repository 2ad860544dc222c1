"""The Gumbel noise of `core.plugin.PhiloxGenerator`, made on the device."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from core_gpu_kernels.kernels.draws import POSITION, SEED, WORDS
from core_gpu_kernels.tuning import Tuning, padded, tiles


@triton.jit
def _from_word(word):
    """-log(-log(u)) for u = (the top 24 bits + 1/2) / 2**24.

    Above one half, float32 cannot hold u, but it holds 1 - u. There, -log(u) is summed as
    2 atanh(z), with z = (1 - u) / (1 + u), which is at most a third.
    """
    top = (word >> 40).to(tl.int32)
    u = (top.to(tl.float32) + 0.5) * 2.0**-24
    rest = ((0xFFFFFF - top).to(tl.float32) + 0.5) * 2.0**-24
    z = rest / (2 - rest)
    square = z * z
    series = 1 / 9 + square * (1 / 11 + square * (1 / 13))
    series = 1 + square * (1 / 3 + square * (1 / 5 + square * (1 / 7 + square * series)))
    return -tl.log(tl.where(rest < 0.5, 2 * z * series, -tl.log(u)))


@triton.jit
def write_noise(out, row, draw, real, start, COUNT: tl.constexpr, COUNTERS: tl.constexpr):
    """Philox4x64-10, of Salmon and others (2011). Triton's own has words of 32 bits."""
    counter = (start + tl.arange(0, COUNTERS))[None, :, None]
    low = tl.load(draw + SEED, real, 0).to(tl.uint32, bitcast=True).to(tl.uint64)
    high = tl.load(draw + SEED + 1, real, 0).to(tl.uint32, bitcast=True).to(tl.uint64)

    zero = tl.full((row.shape[0], COUNTERS, 1), 0, tl.uint64)
    first = tl.full((1, 1, 1), 0xD2E7470EE14C6C93, tl.uint64)
    second = tl.full((1, 1, 1), 0xCA5A826395121157, tl.uint64)
    bump0 = tl.full((1, 1, 1), 0x9E3779B97F4A7C15, tl.uint64)
    bump1 = tl.full((1, 1, 1), 0xBB67AE8584CAA73B, tl.uint64)
    key0, key1 = zero + ((high << 32) | low), zero
    a, b = (
        zero + (counter + 1).to(tl.uint64),
        zero + tl.load(draw + POSITION, real, 0).to(tl.uint64),
    )
    c, d = zero, zero
    for _ in tl.static_range(10):
        left, right = tl.umulhi(second, c) ^ b ^ key0, tl.umulhi(first, a) ^ d ^ key1
        b, d = second * c, first * a
        a, c = left, right
        key0, key1 = key0 + bump0, key1 + bump1

    which = tl.arange(0, 4)[None, None, :]
    word = tl.where(which < 2, tl.where(which == 0, a, b), tl.where(which == 2, c, d))
    place = counter * 4 + which
    tl.store(out + row * COUNT + place, _from_word(word), real & (place < COUNT))


@triton.jit(do_not_specialize=["draws", "rows"])
def _gumbel(out, draws, rows, COUNT: tl.constexpr, SOME: tl.constexpr, COUNTERS: tl.constexpr):
    row = (tl.program_id(0).to(tl.int64) * SOME + tl.arange(0, SOME))[:, None, None]
    start = tl.program_id(1) * COUNTERS
    write_noise(out, row, draws + row * WORDS, row < rows, start, COUNT, COUNTERS)


def gumbel(tuning: Tuning, draws: Tensor, count: int) -> Tensor:
    """Float32 [draws, count], from each draw's seed and position."""
    rows, needed = draws.shape[0], tiles(count, 4)
    out = draws.new_empty((rows, count), dtype=torch.float32)
    counters = min(padded(needed), tuning.elements // 32)
    some = tuning.rows(rows, 32 * counters)
    _gumbel[tiles(rows, some), tiles(needed, counters)](
        out, draws, rows, count, some, counters, **tuning.options(32 * some * counters)
    )
    return out
