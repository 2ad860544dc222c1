"""Logprobs, ranks and top tokens, from the model's raw logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from core.plugin import DRAW_CHUNK
from core_gpu_kernels.kernels.draws import (
    CHUNK,
    INFINITY,
    LOGPROBS,
    NONE,
    by_chunk,
    by_row,
    every_chunk,
    own_rows,
    read,
    row_max,
    row_sum,
    some,
    tokens_of,
)
from core_gpu_kernels.tuning import Tuning, tiles

FIELDS = tl.constexpr(3)
"""A result's token, logprob and rank. A (token, logprob) pair follows for each top token."""
LEAST_KEY = tl.constexpr(-(2**63) + 1)


@triton.jit
def _to_key(x, token):
    """An int64 that orders tokens by their logits, and puts the lower id first among equals."""
    bits = tl.where(x == 0, 0, x.to(tl.int32, bitcast=True))
    return ((bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.int64) << 32) | (token ^ 0x7FFFFFFF)


@triton.jit
def _from_key(key):
    """The logit and the token."""
    bits = (key >> 32).to(tl.int32)
    x = (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)
    return x, key.to(tl.int32) ^ 0x7FFFFFFF


@triton.jit
def _scored(tokens, logits, stride, draws, rows, VOCABULARY: tl.constexpr, SOME: tl.constexpr):
    """This program's rows, which want logprobs, their tokens, and those tokens' logits."""
    row, draw, real = own_rows(draws, rows, SOME)
    token = tl.load(tokens + row, row < rows, NONE)
    wanted = (token != NONE) & (tl.load(draw + LOGPROBS, real, -1) >= 0)
    return row, wanted, token, read(logits + row * stride, token, wanted, VOCABULARY)


@triton.jit(do_not_specialize=["tokens", "draws", "rows"])
def _survey(
    bests, sums, aheads, tokens, logits, stride, draws, rows,
    VOCABULARY: tl.constexpr, SOME: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    """For each chunk: its best key, its mass relative to that, and how many beat the token."""
    chunks: tl.constexpr = (VOCABULARY + CHUNK - 1) // CHUNK
    row, wanted, chosen, own = _scored(tokens, logits, stride, draws, rows, VOCABULARY, SOME)
    if some(wanted):
        for first in range(tl.program_id(1) * GROUP, chunks, tl.num_programs(1) * GROUP):
            chunk = first + tl.arange(0, GROUP)[None, :, None]
            token = tokens_of(chunk)
            x = read(logits + row * stride, token, wanted, VOCABULARY)
            key = _to_key(x, token)
            best = tl.max(key, 2, keep_dims=True)
            peak = _from_key(best)[0]
            mass = tl.sum(tl.exp(x - tl.where(peak > -INFINITY, peak, 0.0)), 2, keep_dims=True)
            ahead = tl.sum((key > _to_key(own, chosen)).to(tl.int32), 2, keep_dims=True)
            place, inside = row * chunks + chunk, wanted & (chunk < chunks)
            tl.store(bests + place, best, inside)
            tl.store(sums + place, mass, inside)
            tl.store(aheads + place, ahead, inside)


@triton.jit(do_not_specialize=["tokens", "draws", "rows", "top"])
def _score(
    out, bests, sums, aheads, tokens, logits, stride, draws, rows, top,
    VOCABULARY: tl.constexpr, SOME: tl.constexpr, GROUP: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    chunks: tl.constexpr = (VOCABULARY + CHUNK - 1) // CHUNK
    row, wanted, chosen, own = _scored(tokens, logits, stride, draws, rows, VOCABULARY, SOME)
    chunk, real = every_chunk(GROUP, DEPTH), row < rows
    place, inside = row * chunks + chunk, wanted & (chunk < chunks)

    best = tl.load(bests + place, inside, LEAST_KEY)
    peaks = tl.where(inside, _from_key(best)[0], -INFINITY)
    peak = tl.where(wanted, row_max(peaks), 0.0)
    mass = row_sum(tl.load(sums + place, inside, 0.0) * tl.exp(peaks - peak))
    log_mass = tl.log(tl.where(wanted, mass, 1.0))
    tl.store(out + row, chosen, real)
    tl.store(out + rows + row, (own - peak - log_mass).to(tl.int32, bitcast=True), real)
    tl.store(out + 2 * rows + row, 1 + row_sum(tl.load(aheads + place, inside, 0)), real)

    # The next likeliest is the best of some chunk. Only that chunk must then be read again.
    for index in range(top):
        taken = row_max(best)
        logit, token = _from_key(taken)
        entry = out + row + (FIELDS + 2 * index) * rows.to(tl.int64)
        tl.store(entry, token, real)
        tl.store(entry + rows, (logit - peak - log_mass).to(tl.int32, bitcast=True), real)
        near = tokens_of(token // CHUNK)
        key = _to_key(read(logits + row * stride, near, wanted & (near >= 0), VOCABULARY), near)
        after = tl.max(tl.where(key < taken, key, LEAST_KEY), 2, keep_dims=True)
        best = tl.where(best == taken, after, best)


def score(tuning: Tuning, logits: Tensor, draws: Tensor, tokens: Tensor, count: int) -> Tensor:
    """Int32 [fields, draws], for `unpack`: the tokens, their scores, and `count` top tokens."""
    rows, vocabulary = draws.shape[0], logits.shape[1]
    out = draws.new_empty((FIELDS.value + 2 * count, rows))
    shape = (rows, tiles(vocabulary, DRAW_CHUNK))
    found = [out.new_empty(shape, dtype=each) for each in (torch.int64, torch.float32, torch.int32)]
    given = (*found, tokens, logits, logits.stride(0), draws, rows)
    grid, constants = by_chunk(tuning, rows, vocabulary)
    _survey[grid](*given, **constants)
    grid, constants = by_row(tuning, rows, vocabulary)
    _score[grid](out, *given, count, **constants)
    return out
