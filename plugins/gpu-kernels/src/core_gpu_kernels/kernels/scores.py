"""Logprobs, ranks and top tokens, from the model's raw logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from core.plugin import DRAW_CHUNK
from core_gpu_kernels.kernels.draws import (
    CHUNK,
    INFINITY,
    LEAST_KEY,
    LOGPROBS,
    NONE,
    WORDS,
    by_chunk,
    by_row,
    from_key,
    own_chunks,
    read,
    to_key,
)
from core_gpu_kernels.tuning import Tuning, tiles

FIELDS = tl.constexpr(3)
"""A result's token, logprob and rank. A (token, logprob) pair follows for each top token."""


@triton.jit
def _scored(out, logits, stride, draws, row, rows, VOCABULARY: tl.constexpr):
    """Whether each row wants logprobs, its sampled token, and that token's logit."""
    token = tl.load(out + row, row < rows, NONE)
    wanted = (token != NONE) & (tl.load(draws + row * WORDS + LOGPROBS, row < rows, -1) >= 0)
    token = tl.maximum(token, 0)
    return wanted, token, read(logits + row * stride, token, wanted, VOCABULARY)


@triton.jit(do_not_specialize=["draws", "rows"])
def _survey(
    bests, sums, aheads, out, logits, draws, rows, stride,
    VOCABULARY: tl.constexpr, SOME: tl.constexpr,
):  # fmt: skip
    """For each chunk: its best key, its mass relative to that, and how many beat the token."""
    chunk, row, token = own_chunks(VOCABULARY, SOME)
    wanted, chosen, own = _scored(out, logits, stride, draws, row, rows, VOCABULARY)
    x = read(logits + row * stride, token, wanted, VOCABULARY)
    key = to_key(x, token)
    best = tl.max(key, 1, keep_dims=True)
    peak, _ = from_key(best)
    mass = tl.sum(tl.exp(x - tl.where(peak > -INFINITY, peak, 0.0)), 1, keep_dims=True)
    ahead = tl.sum((key > to_key(own, chosen)).to(tl.int32), 1, keep_dims=True)
    tl.store(bests + chunk, best, row < rows)
    tl.store(sums + chunk, mass, row < rows)
    tl.store(aheads + chunk, ahead, row < rows)


@triton.jit(do_not_specialize=["draws", "rows", "top"])
def _score(
    out, bests, sums, aheads, logits, draws, rows, stride, top,
    VOCABULARY: tl.constexpr, SOME: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    chunks: tl.constexpr = (VOCABULARY + CHUNK - 1) // CHUNK
    row = (tl.program_id(0).to(tl.int64) * SOME + tl.arange(0, SOME))[:, None]
    chunk, real = tl.arange(0, COLUMNS)[None, :], row < rows
    place, inside = row * chunks + chunk, real & (chunk < chunks)
    wanted, _, own = _scored(out, logits, stride, draws, row, rows, VOCABULARY)

    best = tl.load(bests + place, inside, LEAST_KEY)
    peaks, _ = from_key(best)
    peaks = tl.where(inside, peaks, -INFINITY)
    peak = tl.where(wanted, tl.max(peaks, 1, keep_dims=True), 0.0)
    mass = tl.sum(tl.load(sums + place, inside, 0.0) * tl.exp(peaks - peak), 1, keep_dims=True)
    log_mass = tl.log(tl.where(wanted, mass, 1.0))
    rank = 1 + tl.sum(tl.load(aheads + place, inside, 0), 1, keep_dims=True)
    tl.store(out + rows + row, (own - peak - log_mass).to(tl.int32, bitcast=True), real)
    tl.store(out + 2 * rows + row, rank, real)

    # The next likeliest is the best of some chunk. Only that chunk must then be read again.
    for index in range(top):
        taken = tl.max(best, 1, keep_dims=True)
        logit, token = from_key(taken)
        entry = out + row + (FIELDS + 2 * index) * rows.to(tl.int64)
        tl.store(entry, token, real)
        tl.store(entry + rows, (logit - peak - log_mass).to(tl.int32, bitcast=True), real)
        near = token // CHUNK * CHUNK + tl.arange(0, CHUNK)[None, :]
        key = to_key(read(logits + row * stride, near, wanted & (near >= 0), VOCABULARY), near)
        after = tl.max(tl.where(key < taken, key, LEAST_KEY), 1, keep_dims=True)
        best = tl.where(best == taken, after, best)


def score(tuning: Tuning, logits: Tensor, draws: Tensor, out: Tensor) -> None:
    """Fill in the fields of `out` that follow its tokens."""
    (fields, rows), vocabulary = out.shape, logits.shape[1]
    shape = (rows, tiles(vocabulary, DRAW_CHUNK))
    found = [out.new_empty(shape, dtype=each) for each in (torch.int64, torch.float32, torch.int32)]
    given = (logits, draws, rows, logits.stride(0))
    grid, constants = by_chunk(tuning, rows, vocabulary)
    _survey[grid](*found, out, *given, **constants)
    grid, constants = by_row(tuning, rows, vocabulary)
    _score[grid](out, *found, *given, (fields - FIELDS.value) // 2, **constants)
