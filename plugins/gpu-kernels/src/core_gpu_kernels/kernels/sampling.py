"""`core.reference.sample` on the device, in seven launches that only the number of rows decides.

Each kernel reads the draws, and leaves at once if its rows do not need it. One pass over the logits
finds each chunk's peak and mass. Unless it has a top-k or a top-p, a row then reads only the few
chunks that may win.
"""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from core.plugin import DRAW_CHUNK, Scores, StepResult, noise_count
from core_gpu_kernels.kernels.cuts import SEARCH, close_in, find_cut, has_cut, open_search
from core_gpu_kernels.kernels.draws import (
    CHUNK,
    INFINITY,
    NONE,
    TOKEN,
    at_random,
    bits_of,
    by_chunk,
    by_row,
    every_chunk,
    own_rows,
    read,
    row_max,
    row_min,
    some,
    tokens_of,
    weigh,
)
from core_gpu_kernels.kernels.edits import edited, has_edits, patch, resolved, source_of
from core_gpu_kernels.kernels.noise import write_noise
from core_gpu_kernels.kernels.scores import FIELDS, score
from core_gpu_kernels.tuning import Tuning, tiles

__all__ = ["resolve", "sample", "score", "unpack"]

RESOLVE = tl.constexpr(1024)
MARGIN = tl.constexpr(1e-3)
"""Far more than rounding can put between the logs of two ways to sum a chunk's mass."""


@triton.jit
def _store_summary(out, x, inside, random, cut, temperature):
    """Each chunk's largest logit and, if needed, its mass beside that and its least finite one."""
    peak = tl.max(x, 2, keep_dims=True)
    tl.store(out[0], peak, inside)
    if some(random):
        tl.store(out[1], tl.sum(weigh(x, peak, temperature), 2, keep_dims=True), inside & random)
    if some(cut):
        trough = tl.min(tl.where(x > -INFINITY, x, INFINITY), 2, keep_dims=True)
        tl.store(out[2], trough, inside & cut)


@triton.jit(do_not_specialize=["masks", "masks_stride", "draws", "rows"])
def _summarise(
    peaks, masses, troughs, logits, stride, patches, patched, masks, masks_stride, draws, rows,
    VOCABULARY: tl.constexpr, SOME: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    chunks: tl.constexpr = (VOCABULARY + CHUNK - 1) // CHUNK
    row, draw, real = own_rows(draws, rows, SOME)
    if some(real):
        source = source_of(
            logits, stride, patches, patched, masks, masks_stride, row, draw, real, VOCABULARY
        )
        random, temperature = at_random(draw, real)
        cut = has_cut(draw, random)
        for first in range(tl.program_id(1) * GROUP, chunks, tl.num_programs(1) * GROUP):
            chunk = first + tl.arange(0, GROUP)[None, :, None]
            place, inside = row * chunks + chunk, real & (chunk < chunks)
            out = peaks + place, masses + place, troughs + place
            if some(has_edits(source)):
                x = edited(source, chunk, real, VOCABULARY)
                _store_summary(out, x, inside, random, cut, temperature)
            else:
                x = read(logits + row * stride, tokens_of(chunk), real, VOCABULARY)
                _store_summary(out, x, inside, random, cut, temperature)


@triton.jit(do_not_specialize=["noise", "draws", "rows"])
def _prepare(
    searches, noise, peaks, masses, troughs, draws, rows, PHILOX: tl.constexpr,
    VOCABULARY: tl.constexpr, SOME: tl.constexpr, GROUP: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Make the noise of the rows that draw at random, and bound their cuts."""
    chunks: tl.constexpr = (VOCABULARY + CHUNK - 1) // CHUNK
    row, draw, real = own_rows(draws, rows, SOME)
    random, temperature = at_random(draw, real)
    if PHILOX:  # noqa: SIM102
        if some(random):
            counters: tl.constexpr = max(GROUP * CHUNK // 8, CHUNK // 2)
            for start in range(0, (chunks + CHUNK + 3) // 4, counters):
                write_noise(noise, row, draw, random, start, chunks + CHUNK, counters)
    cut = has_cut(draw, random)
    if some(cut):
        chunk = every_chunk(GROUP, DEPTH)
        place, inside = row * chunks + chunk, cut & (chunk < chunks)
        tops = tl.load(peaks + place, inside, -INFINITY)
        peak = row_max(tops)
        tops = weigh(tops, peak, temperature)
        mass = tops * tl.load(masses + place, inside, 0.0)
        least = weigh(row_min(tl.load(troughs + place, inside, INFINITY)), peak, temperature)
        open_search(searches + row * SEARCH, draw, cut, peak, least, tops, mass)


@triton.jit
def _log_kept(weight, cut):
    """The logs of the weights that are kept, or -inf."""
    kept = (weight > 0) & (bits_of(weight) >= cut)
    return tl.where(kept, tl.log(tl.where(kept, weight, 1.0)), -INFINITY)


# Wide loads of candidates would make each thread hold many copies of the search's state.
@triton.jit(do_not_specialize=["candidates", "noise", "masks", "masks_stride", "draws", "rows"])
def _draw(
    out, searches, candidates, noise, peaks, masses,
    logits, stride, patches, patched, masks, masks_stride, draws, rows,
    VOCABULARY: tl.constexpr, SOME: tl.constexpr, GROUP: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """Choose a chunk, then a token in it: by the largest logit, or by Gumbel-max."""
    chunks: tl.constexpr = (VOCABULARY + CHUNK - 1) // CHUNK
    row, draw, real = own_rows(draws, rows, SOME)
    random, temperature = at_random(draw, real)
    cut = find_cut(searches + row * SEARCH, candidates + row * VOCABULARY, draw, random)
    source = source_of(
        logits, stride, patches, patched, masks, masks_stride, row, draw, real, VOCABULARY
    )
    chunk = every_chunk(GROUP, DEPTH)
    tops = tl.load(peaks + row * chunks + chunk, real & (chunk < chunks), -INFINITY)
    peak = row_max(tops)
    finite = tl.abs(peak) < INFINITY
    chosen = row_min(tl.where(tops == peak, chunk, chunks))
    random &= finite
    noise += row * (chunks + CHUNK)

    if some(random):
        # A chunk's mass before the cut bounds its score. Read those whose bound beats the best.
        inside = random & (chunk < chunks)
        bound = _log_kept(weigh(tops, peak, temperature), cut) + MARGIN
        bound += _log_kept(tl.load(masses + row * chunks + chunk, inside, 0.0), 0)
        bound += tl.load(noise + chunk, inside, 0.0)
        best = tl.full(row.shape, -INFINITY, tl.float32)
        while some(row_max(bound) > best):
            top = tl.max(bound, 2, keep_dims=True)
            rival = tl.min(tl.where(bound == top, chunk, chunks), 2, keep_dims=True)
            x = edited(source, rival, top > best, VOCABULARY)
            weight = weigh(x, peak, temperature)
            mass = tl.sum(tl.where(bits_of(weight) >= cut, weight, 0.0), 2, keep_dims=True)
            scores = _log_kept(mass, 0) + tl.load(noise + rival, top > best, 0.0)
            most = tl.maximum(row_max(scores), best)
            chosen = tl.where(best == most, chosen, chunks)
            chosen = tl.minimum(chosen, row_min(tl.where(random & (scores == most), rival, chunks)))
            bound, best = tl.where(chunk == rival, -INFINITY, bound), most

    given = tl.load(draw + TOKEN, real, 0)
    x = edited(source, chosen, finite & (given == NONE), VOCABULARY)
    if some(random):
        own = tl.load(noise + chunks + tokens_of(0), random, 0.0)
        x = tl.where(random, _log_kept(weigh(x, peak, temperature), cut) + own, x)
    token = tl.where(given == NONE, chosen * CHUNK + tl.argmax(x, 2, keep_dims=True), given)
    tl.store(out + row, tl.where(real & ~finite, NONE, token), row < rows)


def sample(
    tuning: Tuning,
    logits: Tensor,
    draws: Tensor,
    history: Tensor,
    biases: Tensor,
    masks: Tensor,
    noise: Tensor | None = None,
    previous: Tensor | None = None,
) -> Tensor:
    """Int32 [draws]: the tokens. No argument is changed.

    The plan's arrays come viewed as int32, and only what the draws point to is read. A draw of
    zeros is padding: it gives token 0, and its logits are not read. Without `noise`, Philox runs
    on the device. With `previous`, the last step's tokens, `history` may hold placeholders.
    """
    rows, vocabulary = draws.shape[0], logits.shape[1]
    patches = patch(tuning, logits, draws, history, biases, masks, previous)
    source = (logits, logits.stride(0), *patches, masks, masks.stride(0), draws, rows)
    passes, whole = by_chunk(tuning, rows, vocabulary), by_row(tuning, rows, vocabulary)

    shape = rows, tiles(vocabulary, DRAW_CHUNK)
    peaks, masses, troughs = (draws.new_empty(shape, dtype=torch.float32) for _ in range(3))
    _summarise[passes.grid](peaks, masses, troughs, *source, **passes.constants)

    philox, searches = noise is None, draws.new_empty((rows, SEARCH.value), dtype=torch.int64)
    if noise is None:
        noise = peaks.new_empty((rows, noise_count(vocabulary)))
    _prepare[whole.grid](
        searches, noise, peaks, masses, troughs, draws, rows, philox, **whole.constants
    )
    candidates, out = peaks.new_empty((rows, vocabulary)), draws.new_empty(rows)
    close_in(passes, searches, candidates, peaks, source)
    _draw[whole.grid](out, searches, candidates, noise, peaks, masses, *source, **whole.constants)
    return out


def unpack(fields: NDArray[Any]) -> StepResult:
    """Unpack the output of `score`, or `tokens[None]`, on the host. The result is a copy."""
    if len(fields) == 1:
        return StepResult(fields[0].copy())
    tokens, logprobs, ranks = fields[: FIELDS.value].copy()
    top = fields[FIELDS.value :].T
    top_tokens, top_logprobs = top[:, ::2].copy(), top[:, 1::2].copy().view(np.float32)
    return StepResult(tokens, Scores(logprobs.view(np.float32), ranks, top_tokens, top_logprobs))


@triton.jit(do_not_specialize=["tokens", "drawn", "count"])
def _resolve(tokens, drawn, count):
    each = tl.program_id(0) * RESOLVE + tl.arange(0, RESOLVE)
    token = tl.load(tokens + each, each < count, 0)
    tl.store(tokens + each, resolved(token, drawn), token < 0)


def resolve(tokens: Tensor, drawn: Tensor) -> None:
    """In place, replace each `-1 - i` by the token of draw i, or by 0 if that gave none."""
    count = tokens.numel()
    _resolve[(tiles(count, RESOLVE.value),)](tokens, drawn, count, enable_fp_fusion=False)
