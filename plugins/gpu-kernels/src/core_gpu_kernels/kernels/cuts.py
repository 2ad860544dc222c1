"""Top-k and top-p without a sort, and without an atomic for each logit.

Each filter is the highest threshold that keeps enough: k tokens, or the share p of the mass. The
search for it holds a range of weights' bits. The chunks' peaks and masses give the first range.
Two passes each keep a sixteenth of it, and a third gathers the weights that are left in it; none
reads a chunk whose peak is under the range. The row's own program goes on among those few.

Sums are in whole units, so their order, which varies with the batch, changes nothing.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from core_gpu_kernels.kernels.draws import (
    CHUNK,
    INFINITY,
    MIN_P,
    ONE,
    TOP_K,
    TOP_P,
    Launch,
    at_random,
    bits_of,
    number,
    own_rows,
    row_max,
    row_min,
    row_sum,
    some,
    tokens_of,
    weigh,
)
from core_gpu_kernels.kernels.edits import edited, source_of

WAYS, LAST_WAYS = tl.constexpr(16), tl.constexpr(4)
"""Into how many steps a range is cut: by a pass, and by the row's own program."""
ROUNDS = tl.constexpr(2)
CANDIDATES = tl.constexpr(1024)
"""How many the row's own program takes at a time. Twice as many could overflow an int32."""
UNITS = tl.constexpr(2.0**40)
"""Fixed-point units in a weight of 1, or in a token. An int64 holds eight million of those."""
PEAK, LOW, NEED, GATHERED, TALLIES = map(tl.constexpr, range(5))
SEARCH = tl.constexpr(TALLIES.value + ROUNDS.value * WAYS.value)
"""A row's search is this many int64, of which those are the fields."""


@triton.jit
def _filters(draw, wanted):
    """Top-k, or 0, and top-p, or 1."""
    return tl.load(draw + TOP_K, wanted, 0), tl.where(wanted, number(draw + TOP_P, wanted), 1.0)


@triton.jit
def has_cut(draw, random):
    k, p = _filters(draw, random)
    return (k > 0) | (p < 1)


@triton.jit
def _portion(total, share):
    """The total times the share, rounded up, and at least 1. Not every device has float64."""
    part = (share * 2147483648.0).to(tl.int64)
    rest = ((total & 0x7FFFFFFF) * part + 0x7FFFFFFF) >> 31
    return tl.maximum((total >> 31) * part + rest, 1)


@triton.jit
def open_search(search, draw, wanted, peak, least, tops, masses):
    """Bound the first filter's cut from below, by the weights of the chunks' peaks and by their
    masses. No weight but 0 is under `least`.
    """
    k, p = _filters(draw, wanted)
    min_p = number(draw + MIN_P, wanted)
    # What min-p leaves of the mass is known only after the first pass, which must then see it all.
    known = (k > 0) | (min_p == 0)
    total = row_sum(masses)
    enough = tl.where(k > 0, k.to(tl.float32), p * total)
    low = bits_of(tl.maximum(tl.minimum(least, 1.0), min_p))
    high = tl.where(wanted & known, ONE, low)
    for _ in range(12):
        middle = (low + high + 1) >> 1
        weight = middle.to(tl.float32, bitcast=True)
        # At worst, all of a chunk but its peak lies just under that weight.
        surely = tl.where(k > 0, 1.0, tl.maximum(tops, masses - (CHUNK - 1) * weight))
        holds = row_sum(tl.where(tops >= weight, surely, 0.0)) >= enough
        low, high = tl.where(holds, middle, low), tl.where(holds, high, tl.maximum(middle - 1, low))

    need = tl.where(k > 0, k.to(tl.int64) << 40, _portion((total * UNITS).to(tl.int64), p))
    tl.store(search + PEAK, bits_of(peak), wanted)
    tl.store(search + LOW, tl.maximum(low, 1), wanted)
    tl.store(search + NEED, tl.where(known, need, 0), wanted)
    tl.store(search + GATHERED, 0, wanted)
    tl.store(search + TALLIES + tl.arange(0, ROUNDS * WAYS)[None, None, :], 0, wanted)


@triton.jit
def _steps(low, high, COUNT: tl.constexpr):
    """Their length, and their indices."""
    return (high - low) // COUNT + 1, tl.arange(0, COUNT)[None, None, :]


@triton.jit
def _tallies(weight, by_count, low, high, COUNT: tl.constexpr):
    """Int64 [rows, 1, COUNT]: how much is at or over each step of the range.

    A chunk is summed in two halves of 20 bits, since a warp adds up int32 in one instruction.
    """
    amount = tl.where(by_count, 1.0, weight) * 2.0**20
    upper = amount.to(tl.int32)
    lower = ((amount - upper.to(tl.float32)) * 2.0**20).to(tl.int32)
    step, ways = _steps(low, high, COUNT)
    tallies = tl.full((weight.shape[0], weight.shape[1], COUNT), 0, tl.int64)
    for way in range(COUNT):
        over = bits_of(weight) >= low + way * step
        total = tl.sum(tl.where(over, upper, 0), 2, keep_dims=True).to(tl.int64) << 20
        total += tl.sum(tl.where(over, lower, 0), 2, keep_dims=True)
        tallies = tl.where(ways == way, total, tallies)
    return tl.sum(tallies, 1, keep_dims=True)


@triton.jit
def _narrow(tallies, low, high, need, share):
    """The highest step of the range that keeps enough, or else the lowest. Also the need, which
    is at least `share` of all that was tallied, and how much lies over that step.
    """
    step, ways = _steps(low, high, tallies.shape[2])
    need = tl.maximum(need, _portion(row_max(tallies), share))
    way = row_max(tl.where(tallies >= need, ways, 0))
    low += way * step
    return low, tl.minimum(low + step - 1, high), need, row_max(tl.where(ways > way, tallies, 0))


@triton.jit
def _range(search, wanted, k, p, rounds):
    """After so many passes: the range, the need, and how much of that lies over the range."""
    low, need = tl.load(search + LOW, wanted, ONE).to(tl.int32), tl.load(search + NEED, wanted, 0)
    high, over = tl.full(low.shape, ONE, tl.int32), tl.full(low.shape, 0, tl.int64)
    for done in range(rounds):
        places = search + TALLIES + done * WAYS + tl.arange(0, WAYS)[None, None, :]
        share = tl.where(k > 0, 0.0, p)
        low, high, need, more = _narrow(tl.load(places, wanted, 0), low, high, need, share)
        over = tl.maximum(over, more)
    return low, high, need, over


@triton.jit
def _gather(candidates, count, weight, low, high):
    """Add the weights in the range to a list, in any order."""
    taken = (bits_of(weight) >= low) & (bits_of(weight) <= high)
    place = tl.cumsum(taken.to(tl.int32), 2)
    # The last of a chunk's places holds its count, and reserves room for all of them.
    last = (tokens_of(0) == CHUNK - 1) & (place > 0)
    count = tl.broadcast_to(count, place.shape)
    start = tl.atomic_add(count, place.to(tl.int64), last, sem="relaxed")
    place += tl.sum(tl.where(last, start.to(tl.int32), 0), 2, keep_dims=True) - 1
    tl.store(candidates + place, weight, taken)


@triton.jit(do_not_specialize=["done", "masks", "masks_stride", "draws", "rows"])
def _sift(
    searches, peaks, done, candidates,
    logits, stride, patches, patched, masks, masks_stride, draws, rows,
    VOCABULARY: tl.constexpr, SOME: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    """The pass after so many: it tallies the range, or with `candidates` gathers it."""
    chunks: tl.constexpr = (VOCABULARY + CHUNK - 1) // CHUNK
    row, draw, real = own_rows(draws, rows, SOME)
    random, temperature = at_random(draw, real)
    wanted = has_cut(draw, random)
    if some(wanted):
        source = source_of(
            logits, stride, patches, patched, masks, masks_stride, row, draw, wanted, VOCABULARY
        )
        search = searches + row * SEARCH
        peak = tl.load(search + PEAK, wanted, 0).to(tl.int32).to(tl.float32, bitcast=True)
        k, p = _filters(draw, wanted)
        low, high, _, _ = _range(search, wanted, k, p, done)
        tallies = tl.full((SOME, 1, WAYS), 0, tl.int64)
        for first in range(tl.program_id(1) * GROUP, chunks, tl.num_programs(1) * GROUP):
            chunk = first + tl.arange(0, GROUP)[None, :, None]
            tops = tl.load(peaks + row * chunks + chunk, wanted & (chunk < chunks), -INFINITY)
            live = bits_of(weigh(tops, peak, temperature)) >= low
            if some(live):
                weight = weigh(edited(source, chunk, live, VOCABULARY), peak, temperature)
                if candidates is None:
                    tallies += _tallies(weight, k > 0, low, high, WAYS)
                else:  # A top-p that follows top-k needs all that is kept.
                    most = tl.where((k > 0) & (p < 1), ONE, high)
                    _gather(candidates + row * VOCABULARY, search + GATHERED, weight, low, most)
        if candidates is None:
            places = search + TALLIES + done * WAYS + tl.arange(0, WAYS)[None, None, :]
            tl.atomic_add(places, tallies, wanted & (tallies > 0), sem="relaxed")


@triton.jit
def _select(candidates, count, low, high, need, share, by_count):
    """Narrow the range to one value, by the candidates alone."""
    while some(low < high):
        tallies = tl.full((low.shape[0], 1, LAST_WAYS), 0, tl.int64)
        least, most = high, low
        for first in range(0, tl.max(tl.where(low < high, count, 0)), CANDIDATES):
            place = first + tl.arange(0, CANDIDATES)[None, None, :]
            weight = tl.load(candidates + place, (low < high) & (place < count), 0.0)
            bits = bits_of(weight)
            tallies += _tallies(weight, by_count, low, high, LAST_WAYS)
            least = tl.minimum(least, row_min(tl.where(bits >= low, bits, high)))
            most = tl.maximum(most, row_max(tl.where(bits <= high, bits, low)))
        low, high, need, _ = _narrow(tallies, low, high, need, share)
        # Leave out the ends that hold no weight, so that one weight or a tie ends the search.
        low = tl.minimum(tl.maximum(low, least), high)
        high = tl.maximum(tl.minimum(high, most), low)
    return low


@triton.jit
def find_cut(search, candidates, draw, random):
    """The bits of the smallest weight that min-p, top-k and top-p keep."""
    cut, wanted = bits_of(number(draw + MIN_P, random)), has_cut(draw, random)
    if some(wanted):
        k, p = _filters(draw, wanted)
        low, high, need, over = _range(search, wanted, k, p, ROUNDS)
        count, both = tl.load(search + GATHERED, wanted, 0).to(tl.int32), (k > 0) & (p < 1)
        need, share, by_count = tl.where(both, need, need - over), tl.zeros_like(p), k > 0
        for _ in range(2):
            low = _select(candidates, count, low, high, need, share, by_count)
            high, need, share = tl.where(both, ONE, low), tl.zeros_like(need), p
            by_count = tl.zeros_like(by_count)
        cut = tl.where(wanted, low, cut)
    return cut


def close_in(
    launch: Launch, searches: Tensor, candidates: Tensor, peaks: Tensor, source: tuple[Any, ...]
) -> None:
    """The passes between `open_search` and `find_cut`."""
    for done, out in enumerate([None] * ROUNDS.value + [candidates]):
        _sift[launch.grid](searches, peaks, done, out, *source, **launch.constants)
