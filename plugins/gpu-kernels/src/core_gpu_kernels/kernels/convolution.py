"""The causal convolution, in one launch for any step.

The first programs take each sequence's first tokens, which read its state, and also write its next
state. So no other program touches a slot, and it may be updated in place. The rest take the other
tokens. Every token's sum is in the same order, however its sequence is chunked.
"""

import triton
import triton.language as tl
from torch import Tensor

from core.plugin import CausalConv
from core_gpu_kernels.kernels.functions import swish
from core_gpu_kernels.kernels.states import Meta, span
from core_gpu_kernels.tuning import Tuning, padded, tiles


@triton.jit(do_not_specialize=["tokens", "sequences", "leading"])
def _convolve(
    out, x, weight, bias, store, spans, places, tokens, sequences, leading, x_stride,
    WIDTH: tl.constexpr, KEPT: tl.constexpr, PADDED: tl.constexpr, SILU: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A state is the last KEPT inputs. The `leading` programs have PADDED rows a sequence."""
    tile, each = tl.program_id(0), tl.arange(0, ROWS)[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = column < WIDTH
    sequence, place = (tile * ROWS + each) // PADDED, each % PADDED
    start, count, read, write = span(spans, sequence, (sequence < sequences) & (place < KEPT))
    if tile < leading:
        live = place < count
        written = live
    else:
        row = (tile - leading).to(tl.int64) * ROWS + each
        place = tl.load(places + row, row < tokens, 0)
        start, live = row - place, place >= KEPT
        written = live | (place < 0)

    fresh = x + start * x_stride + column
    stored = store + (read + 1) * (KEPT * WIDTH) + column
    total = tl.full((ROWS, COLUMNS), 0, tl.float32)
    for tap in tl.static_range(KEPT + 1):
        factor = tl.load(weight + column * (KEPT + 1) + tap, inside, 0.0).to(tl.float32)
        total += factor * _input(
            fresh, x_stride, stored, WIDTH, read >= 0, place + (tap - KEPT), live & inside
        )
    if bias is not None:
        total += tl.load(bias + column, inside, 0.0).to(tl.float32)
    if SILU:
        total = swish(total, 1.0)
    tl.store(out + (start + place) * WIDTH + column, total, written & inside)

    if tile < leading:
        wanted = (count > 0) & inside
        kept = _input(fresh, x_stride, stored, WIDTH, read >= 0, count - KEPT + place, wanted)
        tl.debug_barrier()  # Other threads may still be reading this slot.
        tl.store(store + (write * KEPT + place) * WIDTH + column, kept, wanted)


@triton.jit
def _input(fresh, fresh_stride, stored, stored_stride, has_state, place, wanted):
    """A sequence's input at `place`. Negative places count back from the end of its state."""
    place = place.to(tl.int64)
    new = tl.load(fresh + place * fresh_stride, wanted & (place >= 0), 0.0)
    old = tl.load(stored + place * stored_stride, wanted & (place < 0) & has_state, 0.0)
    return tl.where(place < 0, old, new.to(tl.float32))


def causal_conv(
    tuning: Tuning,
    op: CausalConv,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    cache: tuple[Tensor, ...],
    meta: tuple[Tensor, ...],
) -> Tensor:
    (tokens, width), kept, step = x.shape, weight.shape[1] - 1, Meta(*meta)
    out, sequences, each = x.new_empty((tokens, width)), len(step.spans), padded(kept)
    columns = min(padded(width), max(tuning.elements // max(each, 16), 1))
    rows = max(tuning.rows(max(tokens, sequences * each), columns), each)
    leading = tiles(sequences * each, rows)
    _convolve[leading + tiles(tokens, rows), tiles(width, columns)](
        out, x, weight, bias, cache[0], step.spans, step.places, tokens, sequences, leading,
        x.stride(0), width, kept, each, op.silu, rows, columns, **tuning.options(rows * columns),
    )  # fmt: skip
    return out
