"""Masks, logit biases and penalties. The sparse ones are first scattered over the vocabulary."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from core_gpu_kernels.kernels.draws import (
    BIAS_START,
    BIAS_STOP,
    FREQUENCY,
    HISTORY_START,
    HISTORY_STOP,
    INFINITY,
    MASK,
    NONE,
    OUTPUT_START,
    PRESENCE,
    REPETITION,
    TOKEN,
    WORDS,
    by_chunk,
    own_chunks,
    read,
)
from core_gpu_kernels.tuning import Tuning

SPREAD = tl.constexpr(1024)


@triton.jit(do_not_specialize=["draws", "history", "biases"])
def _spread(offsets, marks, draws, history, biases, VOCABULARY: tl.constexpr):
    """A token's mark is twice its count in the output, plus one if it is in the prompt."""
    row = tl.program_id(0).to(tl.int64)
    draw, base = draws + row * WORDS, row * VOCABULARY
    stop = tl.load(draw + BIAS_STOP)
    for first in range(tl.load(draw + BIAS_START), stop, SPREAD):
        each = first + tl.arange(0, SPREAD)
        token = tl.load(biases + 2 * each, each < stop, 0)
        value = tl.load(biases + 2 * each + 1, each < stop, 0).to(tl.float32, bitcast=True)
        tl.store(offsets + base + token, value, each < stop)
    output, stop = tl.load(draw + OUTPUT_START), tl.load(draw + HISTORY_STOP)
    for first in range(tl.load(draw + HISTORY_START), stop, SPREAD):
        each = first + tl.arange(0, SPREAD)
        mark = marks + base + tl.load(history + each, each < stop, 0)
        tl.atomic_or(mark, 1, each < output, sem="relaxed")
        tl.atomic_add(mark, 2, (each >= output) & (each < stop), sem="relaxed")


@triton.jit(do_not_specialize=["draws", "masks", "rows", "masks_stride"])
def _edit(
    out, offsets, marks, logits, draws, masks, rows, stride, masks_stride,
    VOCABULARY: tl.constexpr, SOME: tl.constexpr,
):  # fmt: skip
    _, row, token = own_chunks(VOCABULARY, SOME)
    draw, inside = draws + row * WORDS, (row < rows) & (token < VOCABULARY)
    chooses = tl.load(draw + TOKEN, row < rows, 0) == NONE
    edits, place = inside & chooses, row * VOCABULARY + token
    x = read(logits + row * stride, token, row < rows, VOCABULARY)

    mask = tl.load(draw + MASK, chooses, -1).to(tl.int64)
    word = tl.load(masks + mask * masks_stride + token // 32, edits & (mask >= 0), -1)
    x = tl.where(((word >> (token % 32)) & 1) == 1, x, -INFINITY)
    x += tl.load(offsets + place, edits, 0.0)

    mark = tl.load(marks + place, edits, 0)
    repetition = tl.load(draw + REPETITION, chooses, 0).to(tl.float32, bitcast=True)
    frequency = tl.load(draw + FREQUENCY, chooses, 0).to(tl.float32, bitcast=True)
    presence = tl.load(draw + PRESENCE, chooses, 0).to(tl.float32, bitcast=True)
    repetition = tl.where(mark > 0, repetition, 1.0)
    x = tl.where(x > 0, tl.div_rn(x, repetition), x * repetition)
    x = tl.where(mark > 1, x - frequency * (mark >> 1).to(tl.float32) - presence, x)
    # Infinities that cancel leave the row without a token, as one that overflowed does.
    tl.store(out + place, tl.where(x == x, x, INFINITY), inside)


def edit(
    tuning: Tuning, logits: Tensor, draws: Tensor, history: Tensor, biases: Tensor, masks: Tensor
) -> Tensor:
    """Float32 logits for each draw. A draw that only scores a given token is left unedited."""
    shape = rows, vocabulary = draws.shape[0], logits.shape[1]
    offsets, marks = logits.new_zeros(shape, dtype=torch.float32), draws.new_zeros(shape)
    _spread[(rows,)](
        offsets, marks, draws, history, biases, vocabulary, **tuning.options(SPREAD.value)
    )
    out = logits.new_empty(shape, dtype=torch.float32)
    grid, constants = by_chunk(tuning, rows, vocabulary)
    _edit[grid](
        out, offsets, marks, logits, draws, masks, rows, logits.stride(0), masks.stride(0),
        **constants,
    )  # fmt: skip
    return out
