"""Top-k and top-p without a sort.

Each filter is the highest threshold that keeps enough: k tokens, or the share p of the mass.
A weight is at most 1, so its 30 bits order it, and three histograms of ten bits each find the cut
exactly. Mass is counted in whole units, so the order of the atomic sums changes nothing.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from core_gpu_kernels.kernels.draws import TOP_K, TOP_P, WORDS, by_chunk, own_chunks, weigh
from core_gpu_kernels.tuning import Tuning, tiles

SHIFTS = (20, 10, 0)
FIRST = tl.constexpr(SHIFTS[0])
BINS = tl.constexpr(1024)
UNITS = tl.constexpr(2.0**40)
"""Fixed-point units in a weight of 1. An int64 then holds the mass of eight million tokens."""


@triton.jit
def _bin(digit):
    """Spread neighbouring bins, which get most weights, over cache lines to reduce contention."""
    return (digit & 31) * 32 + (digit >> 5)


@triton.jit(do_not_specialize=["draws", "rows", "shift"])
def _tally(
    bins, cuts, floors, logits, draws, peaks, rows, stride, shift,
    BY_MASS: tl.constexpr, VOCABULARY: tl.constexpr, SOME: tl.constexpr,
):  # fmt: skip
    """Sort the weights that agree with the cut so far into bins, by their next digit."""
    _, row, token = own_chunks(VOCABULARY, SOME)
    draw, wanted = draws + row * WORDS, row < rows
    if BY_MASS:
        wanted &= tl.load(draw + TOP_P, wanted, 0).to(tl.float32, bitcast=True) < 1
    else:
        wanted &= tl.load(draw + TOP_K, wanted, 0) > 0
    weight = weigh(logits, stride, draws, peaks, row, token, wanted, VOCABULARY)
    bits = weight.to(tl.int32, bitcast=True)
    counts = (bits >> (shift + 10)) == (tl.load(cuts + row, wanted, 0) >> (shift + 10))
    if floors is not None:
        counts &= bits >= tl.load(floors + row, wanted, 0)
    amount = (weight * UNITS).to(tl.int64) if BY_MASS else (weight > 0).to(tl.int64)
    place = row * BINS + _bin((bits >> shift) & (BINS - 1))
    tl.atomic_add(bins + place, amount, counts & (amount > 0), sem="relaxed")


@triton.jit(do_not_specialize=["draws", "rows", "shift"])
def _narrow(bins, cuts, lacking, draws, rows, shift, BY_MASS: tl.constexpr, SOME: tl.constexpr):
    """Add a digit to the cut. `lacking` is what must still come from within that digit's bin."""
    row = (tl.program_id(0).to(tl.int64) * SOME + tl.arange(0, SOME))[:, None]
    draw, real, digit = draws + row * WORDS, row < rows, tl.arange(0, BINS)[None, :]
    cut, need = tl.load(cuts + row, real, 0), tl.load(lacking + row, real, 0)
    amount = tl.load(bins + row * BINS + _bin(digit), real, 0)
    total = tl.sum(amount, 1, keep_dims=True)
    if BY_MASS:  # The total times p, rounded up. Not every device has float64.
        share = tl.load(draw + TOP_P, real, 0).to(tl.float32, bitcast=True)
        part = (share * 2147483648.0).to(tl.int64)
        enough = (total >> 31) * part + (((total & 0x7FFFFFFF) * part + 0x7FFFFFFF) >> 31)
    else:
        enough = tl.load(draw + TOP_K, real, 0).to(tl.int64)
    need = tl.where(shift < FIRST, need, tl.maximum(enough, 1))

    # If all of it is too little, as it is when the filter is off, the cut stays at zero.
    suffices = total - tl.cumsum(amount, 1) + amount >= need
    found = tl.max(tl.where(suffices, digit, 0), 1, keep_dims=True)
    need -= tl.sum(tl.where(digit > found, amount, 0), 1, keep_dims=True)
    tl.debug_barrier()  # Every thread has read what these replace.
    tl.store(cuts + row, cut | (found << shift), real)
    tl.store(lacking + row, need, real)


def find_cuts(
    tuning: Tuning,
    logits: Tensor,
    draws: Tensor,
    peaks: Tensor,
    *,
    by_mass: bool,
    floors: Tensor | None = None,
) -> Tensor:
    """Per draw, the bits of the smallest weight kept. Weights under `floors` do not count."""
    rows = draws.shape[0]
    cuts, lacking = draws.new_zeros(rows), draws.new_empty(rows, dtype=torch.int64)
    histograms = lacking.new_zeros((len(SHIFTS), rows, BINS.value))
    grid, constants = by_chunk(tuning, rows, logits.shape[1])
    some = tuning.rows(rows, 2 * BINS.value)
    for bins, shift in zip(histograms.unbind(), SHIFTS, strict=True):
        _tally[grid](
            bins, cuts, floors, logits, draws, peaks, rows, logits.stride(0), shift, by_mass,
            **constants,
        )  # fmt: skip
        _narrow[(tiles(rows, some),)](
            bins, cuts, lacking, draws, rows, shift, by_mass, some,
            **tuning.options(2 * some * BINS.value),
        )  # fmt: skip
    return cuts
