"""`core.reference.sample` on the device, with no sort and no synchronisation with the host."""

from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from core.plugin import DRAW_CHUNK, Scores, StepPlan, StepResult, noise_count
from core_gpu_kernels.kernels.cuts import find_cuts
from core_gpu_kernels.kernels.draws import (
    CHUNK,
    INFINITY,
    LEAST_KEY,
    NONE,
    TEMPERATURE,
    TOKEN,
    WORDS,
    by_chunk,
    by_row,
    from_key,
    own_chunks,
    read,
    to_key,
    weigh,
)
from core_gpu_kernels.kernels.edits import edit
from core_gpu_kernels.kernels.noise import gumbel
from core_gpu_kernels.kernels.scores import FIELDS, score
from core_gpu_kernels.tuning import Tuning, tiles

RESOLVE = tl.constexpr(1024)


class Needs(NamedTuple):
    """The sampler stages that any draw of a step needs. With the shapes, they fix every launch.

    A stage skips the draws that do not use it, so an extra stage costs only time.
    """

    edits: bool = False
    random: bool = False
    top_k: bool = False
    top_p: bool = False
    logprobs: int = -1

    @classmethod
    def of(cls, plan: StepPlan) -> "Needs":
        draws, some = plan.draws, np.count_nonzero
        edits = bool(len(plan.history) or len(plan.biases) or len(plan.masks))
        logprobs = max(draws["logprobs"].tolist(), default=-1)
        if not some(draws["temperature"]):
            return cls(edits, False, False, False, logprobs)
        top_k, top_p = bool(some(draws["top_k"])), bool(some(draws["top_p"] < 1))
        return cls(edits, True, top_k, top_p, logprobs)


@triton.jit(do_not_specialize=["rows"])
def _scan(bests, logits, rows, stride, VOCABULARY: tl.constexpr, SOME: tl.constexpr):
    chunk, row, token = own_chunks(VOCABULARY, SOME)
    key = to_key(read(logits + row * stride, token, row < rows, VOCABULARY), token)
    tl.store(bests + chunk, tl.max(key, 1, keep_dims=True), row < rows)


@triton.jit(do_not_specialize=["draws", "rows"])
def _greedy(
    out, peaks, bests, draws, rows,
    VOCABULARY: tl.constexpr, SOME: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Write each row's argmax or given token. Rows that sample at random also get their peak."""
    chunks: tl.constexpr = (VOCABULARY + CHUNK - 1) // CHUNK
    row = (tl.program_id(0).to(tl.int64) * SOME + tl.arange(0, SOME))[:, None]
    chunk, real = tl.arange(0, COLUMNS)[None, :], row < rows
    best = tl.load(bests + row * chunks + chunk, real & (chunk < chunks), LEAST_KEY)
    peak, token = from_key(tl.max(best, 1, keep_dims=True))
    given = tl.load(draws + row * WORDS + TOKEN, real, 0)
    temperature = tl.load(draws + row * WORDS + TEMPERATURE, real, 0).to(tl.float32, bitcast=True)
    finite = tl.abs(peak) < INFINITY
    tl.store(out + row, tl.where(finite, tl.where(given == NONE, token, given), NONE), real)
    random = finite & (given == NONE) & (temperature != 0)
    tl.store(peaks + row, tl.where(random, peak, INFINITY), real)


@triton.jit
def _kept(weight, by_count, by_mass, row, real):
    bits = weight.to(tl.int32, bitcast=True)
    if by_count is not None:
        weight = tl.where(bits < tl.load(by_count + row, real, 0), 0.0, weight)
    if by_mass is not None:
        weight = tl.where(bits < tl.load(by_mass + row, real, 0), 0.0, weight)
    return weight


@triton.jit(do_not_specialize=["draws", "rows"])
def _add_up(
    masses, logits, draws, peaks, by_count, by_mass, rows, stride,
    VOCABULARY: tl.constexpr, SOME: tl.constexpr,
):  # fmt: skip
    chunk, row, token = own_chunks(VOCABULARY, SOME)
    weight = weigh(logits, stride, draws, peaks, row, token, row < rows, VOCABULARY)
    weight = _kept(weight, by_count, by_mass, row, row < rows)
    tl.store(masses + chunk, tl.sum(weight, 1, keep_dims=True), row < rows)


@triton.jit
def _gumbel_max(weight, noise):
    logs = tl.where(weight > 0, tl.log(tl.where(weight > 0, weight, 1.0)), -INFINITY)
    return tl.argmax(logs + noise, 1, keep_dims=True)


@triton.jit(do_not_specialize=["noise", "draws", "rows"])
def _draw(
    out, masses, noise, logits, draws, peaks, by_count, by_mass, rows, stride,
    VOCABULARY: tl.constexpr, SOME: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Gumbel-max over the chunks, then within the chunk that won."""
    chunks: tl.constexpr = (VOCABULARY + CHUNK - 1) // CHUNK
    row = (tl.program_id(0).to(tl.int64) * SOME + tl.arange(0, SOME))[:, None]
    chunk, place = tl.arange(0, COLUMNS)[None, :], tl.arange(0, CHUNK)[None, :]
    random = tl.load(peaks + row, row < rows, INFINITY) < INFINITY
    inside, own_noise = random & (chunk < chunks), noise + row * (chunks + CHUNK)
    mass = tl.load(masses + row * chunks + chunk, inside, 0.0)
    first = _gumbel_max(mass, tl.load(own_noise + chunk, inside, 0.0)) * CHUNK
    weight = weigh(logits, stride, draws, peaks, row, first + place, random, VOCABULARY)
    weight = _kept(weight, by_count, by_mass, row, random)
    token = first + _gumbel_max(weight, tl.load(own_noise + chunks + place, random, 0.0))
    tl.store(out + row, token, random)


def sample(
    tuning: Tuning,
    needs: Needs,
    logits: Tensor,
    draws: Tensor,
    history: Tensor | None = None,
    biases: Tensor | None = None,
    masks: Tensor | None = None,
    noise: Tensor | None = None,
) -> Tensor:
    """Int32 [fields, draws], for `unpack`. The first field is the tokens.

    The plan's arrays come viewed as int32; a draw of zeros is harmless padding. Only `needs.edits`
    reads `history`, `biases` and `masks`. Without `noise`, Philox runs on the device.
    """
    rows, vocabulary = draws.shape[0], logits.shape[1]
    fields = 1 if needs.logprobs < 0 else FIELDS.value + 2 * needs.logprobs
    out, edited = draws.new_empty((fields, rows)), logits
    if needs.edits:
        assert history is not None and biases is not None and masks is not None
        edited = edit(tuning, logits, draws, history, biases, masks)

    shape, stride = (rows, tiles(vocabulary, DRAW_CHUNK)), edited.stride(0)
    chunks, whole = by_chunk(tuning, rows, vocabulary), by_row(tuning, rows, vocabulary)
    bests = out.new_empty(shape, dtype=torch.int64)
    peaks = out.new_empty(rows, dtype=torch.float32)
    _scan[chunks.grid](bests, edited, rows, stride, **chunks.constants)
    _greedy[whole.grid](out, peaks, bests, draws, rows, **whole.constants)

    if needs.random:
        given, by_count, by_mass = (edited, draws, peaks), None, None
        if needs.top_k:
            by_count = find_cuts(tuning, *given, by_mass=False)
        if needs.top_p:
            by_mass = find_cuts(tuning, *given, by_mass=True, floors=by_count)
        if noise is None:
            noise = gumbel(tuning, draws, noise_count(vocabulary))
        masses, rest = peaks.new_empty(shape), (by_count, by_mass, rows, stride)
        _add_up[chunks.grid](masses, *given, *rest, **chunks.constants)
        _draw[whole.grid](out, masses, noise, *given, *rest, **whole.constants)
    if needs.logprobs >= 0:
        score(tuning, logits, draws, out)
    return out


def unpack(fields: NDArray[Any]) -> StepResult:
    """Unpack the output of `sample`, once it is on the host. The result is a copy."""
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
    tl.store(tokens + each, tl.maximum(tl.load(drawn + (-1 - token), token < 0, 0), 0), token < 0)


def resolve(tokens: Tensor, drawn: Tensor) -> None:
    """In place, replace each `-1 - i` by the token of draw i, or by 0 if that gave none."""
    count = tokens.numel()
    _resolve[(tiles(count, RESOLVE.value),)](tokens, drawn, count, enable_fp_fusion=False)
