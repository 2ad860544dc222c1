"""How the sampling kernels divide their work, and how they read draws and logits.

A tile is [rows, chunks, DRAW_CHUNK]. On a GPU that is one row, and a warp for each chunk. Passes
over the vocabulary give a row as many programs as it takes to fill the device, and leave a value
for each chunk. Kernels with one program for a row then work on those.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from core.plugin import DRAW, DRAW_CHUNK, NO_TOKEN
from core_gpu_kernels.tuning import Tuning, padded, tiles

RESIDENT = 8
"""Programs of a pass for each multiprocessor. More would only take longer to find nothing to do."""
AT_ONCE = 8
"""The most chunks that a row's own program reads at a time."""


def _word(field: str) -> Any:
    assert DRAW.fields is not None
    return tl.constexpr(DRAW.fields[field][1] // 4)


WORDS = tl.constexpr(DRAW.itemsize // 4)
"""Kernels take a draw as this many int32, of which these are the fields."""
SEED, POSITION, TOKEN, LOGPROBS = map(_word, ("seed", "position", "token", "logprobs"))
TEMPERATURE, TOP_P, MIN_P, TOP_K = map(_word, ("temperature", "top_p", "min_p", "top_k"))
REPETITION, FREQUENCY, PRESENCE = (
    _word(f"{name}_penalty") for name in ("repetition", "frequency", "presence")
)
HISTORY_START, OUTPUT_START = _word("history_start"), _word("output_start")
HISTORY_STOP = _word("history_stop")
BIAS_START, BIAS_STOP, MASK = map(_word, ("bias_start", "bias_stop", "mask"))

CHUNK = tl.constexpr(DRAW_CHUNK)
NONE = tl.constexpr(NO_TOKEN)
INFINITY = tl.constexpr(float("inf"))
ONE = tl.constexpr(0x3F800000)
"""The bits of the largest weight. Weights are in the order of their bits."""


class Launch(NamedTuple):
    grid: tuple[int, ...]
    constants: dict[str, Any]


def by_chunk(tuning: Tuning, rows: int, vocabulary: int) -> Launch:
    """Program (i, j) takes every group of chunks from the j-th on, at steps of the grid's side."""
    chunks = tiles(vocabulary, DRAW_CHUNK)
    group = min(padded(chunks), tuning.elements // DRAW_CHUNK)
    (programs,), constants = _launch(tuning, rows, vocabulary, group)
    parts = min(tiles(RESIDENT * tuning.processors, programs), tiles(chunks, group))
    return Launch((programs, max(parts, 1)), constants)


def by_row(tuning: Tuning, rows: int, vocabulary: int) -> Launch:
    columns = padded(tiles(vocabulary, DRAW_CHUNK))
    group = min(columns, AT_ONCE)
    grid, constants = _launch(tuning, rows, vocabulary, group)
    if columns * 2 > group * DRAW_CHUNK:  # No thread holds the bounds of more than four chunks.
        constants |= tuning.options(2 * constants["SOME"] * columns)
    return Launch(grid, constants | {"DEPTH": columns // group})


def _launch(tuning: Tuning, rows: int, vocabulary: int, group: int) -> Launch:
    some = tuning.rows(rows, group * DRAW_CHUNK)
    constants = {"VOCABULARY": vocabulary, "SOME": some, "GROUP": group}
    return Launch((tiles(rows, some),), constants | tuning.options(some * group * DRAW_CHUNK))


@triton.jit
def own_rows(draws, rows, SOME: tl.constexpr):
    """This program's rows, the addresses of their draws, and which are not padding."""
    row = (tl.program_id(0).to(tl.int64) * SOME + tl.arange(0, SOME))[:, None, None]
    draw, inside = draws + row * WORDS, row < rows
    # A real draw has a repetition penalty, if only of 1.
    return row, draw, tl.load(draw + REPETITION, inside, 0) != 0


@triton.jit
def every_chunk(GROUP: tl.constexpr, DEPTH: tl.constexpr):
    """All of a row's chunks, and some more, as [1, GROUP, DEPTH]. Neighbours lie along axis 1."""
    return tl.arange(0, GROUP)[None, :, None] + GROUP * tl.arange(0, DEPTH)[None, None, :]


@triton.jit
def tokens_of(chunk):
    return chunk * CHUNK + tl.arange(0, CHUNK)[None, None, :]


@triton.jit
def some(condition):
    return tl.max(condition.to(tl.int32)) != 0


@triton.jit
def row_max(x):
    return tl.max(tl.max(x, 2, keep_dims=True), 1, keep_dims=True)


@triton.jit
def row_min(x):
    return tl.min(tl.min(x, 2, keep_dims=True), 1, keep_dims=True)


@triton.jit
def row_sum(x):
    return tl.sum(tl.sum(x, 2, keep_dims=True), 1, keep_dims=True)


@triton.jit
def number(field, wanted):
    """A field of the draws that is a float32, or 0."""
    return tl.load(field, wanted, 0).to(tl.float32, bitcast=True)


@triton.jit
def bits_of(weight):
    return weight.to(tl.int32, bitcast=True)


@triton.jit
def at_random(draw, real):
    """Which rows draw at random, and their temperatures; 1 for the others."""
    temperature = number(draw + TEMPERATURE, real)
    random = (tl.load(draw + TOKEN, real, 0) == NONE) & (temperature != 0)
    return random, tl.where(random, temperature, 1.0)


@triton.jit
def read(row, token, wanted, VOCABULARY: tl.constexpr):
    """Logits as float32, from the addresses of their rows. NaN and the unwanted are -inf."""
    inside = wanted & (token < VOCABULARY)
    x = tl.load(row + token, inside, 0.0).to(tl.float32)
    return tl.where(inside & (x == x), x, -INFINITY)


@triton.jit
def weigh(x, peak, temperature):
    """The weights of logits, beside a peak whose weight is 1. Only a finite peak gives any."""
    finite = tl.abs(peak) < INFINITY
    gap = tl.where(finite, x, -INFINITY) - tl.where(finite, peak, 0.0)
    weight = tl.exp(tl.div_rn(gap, tl.broadcast_to(temperature, gap.shape)))
    return tl.where(gap == 0, 1.0, weight)
