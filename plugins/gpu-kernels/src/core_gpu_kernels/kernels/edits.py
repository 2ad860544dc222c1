"""Masks, logit biases and penalties, with no copy of the logits.

Biases and penalties touch few tokens. Their edited logits are the patches, which lie scattered in a
row that is otherwise never written, and a bitmap says where. Whatever reads logits applies the
draw's mask and then the patches.
"""

import triton
import triton.language as tl
from torch import Tensor

from core_gpu_kernels.kernels.draws import (
    BIAS_START,
    BIAS_STOP,
    CHUNK,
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
    number,
    own_rows,
    read,
    some,
    tokens_of,
)
from core_gpu_kernels.tuning import Tuning, tiles

SPREAD = tl.constexpr(2048)
"""How many entries of a history or of biases are taken at a time."""


@triton.jit
def resolved(token, previous):
    """Each `-1 - i` replaced by the token of draw i, or by 0 if that gave none."""
    return tl.where(token < 0, tl.maximum(tl.load(previous + (-1 - token), token < 0, 0), 0), token)


@triton.jit
def _span(draw, chooses, START: tl.constexpr, STOP: tl.constexpr):
    start = tl.load(draw + START, chooses, 0)
    return start, tl.load(draw + STOP, chooses, 0) - start


@triton.jit
def source_of(
    logits, stride, patches, patched, masks, masks_stride, row, draw, real,
    VOCABULARY: tl.constexpr,
):  # fmt: skip
    """What `edited` needs of some rows. A draw that only scores a given token has no edits."""
    chooses = tl.load(draw + TOKEN, real, 0) == NONE
    mask = tl.load(draw + MASK, chooses, -1).to(tl.int64)
    seen = _span(draw, chooses, HISTORY_START, HISTORY_STOP)[1]
    biased = _span(draw, chooses, BIAS_START, BIAS_STOP)[1]
    return (
        logits + row * stride,
        masks + mask * masks_stride,
        mask >= 0,
        patches + row * VOCABULARY,
        patched + row * ((VOCABULARY + 31) // 32),
        (seen > 0) | (biased > 0),
    )


@triton.jit
def _bits(bitmap, chunk, wanted, otherwise, VOCABULARY: tl.constexpr):
    """For each token of these chunks. A thread's eight tokens take one load."""
    byte = chunk * (CHUNK // 8) + tl.arange(0, CHUNK // 8)[None, None, :]
    places = bitmap.to(tl.pointer_type(tl.uint8)) + byte
    eight = tl.load(places, wanted & (byte * 8 < VOCABULARY), otherwise).to(tl.int32)
    bits = eight[:, :, :, None] >> tl.arange(0, 8)[None, None, None, :]
    return (tl.reshape(bits, eight.shape[0], eight.shape[1], CHUNK) & 1) == 1


@triton.jit
def edited(source, chunk, wanted, VOCABULARY: tl.constexpr):
    """Like `read`, for whole chunks, after the mask, biases and penalties."""
    logits, mask, has_mask, patches, patched, has_patches = source
    token = tokens_of(chunk)
    allowed = _bits(mask, chunk, wanted & has_mask, 255, VOCABULARY)
    replaced = _bits(patched, chunk, wanted & has_patches, 0, VOCABULARY)
    x = tl.where(allowed, read(logits, token, wanted, VOCABULARY), -INFINITY)
    return tl.where(replaced, number(patches + token, replaced), x)


@triton.jit
def _masked(source, token, wanted, VOCABULARY: tl.constexpr):
    logits, mask, has_mask = source[0], source[1], source[2]
    allowed = (tl.load(mask + (token >> 5), wanted & has_mask, -1) >> (token & 31) & 1) == 1
    return tl.where(allowed, read(logits, token, wanted, VOCABULARY), -INFINITY)


@triton.jit
def has_edits(source):
    return source[2] | source[5]


@triton.jit
def _penalised(x, mark, draw, wanted):
    """The bits of a patch."""
    repetition = tl.where(mark > 0, number(draw + REPETITION, wanted), 1.0)
    frequency, presence = number(draw + FREQUENCY, wanted), number(draw + PRESENCE, wanted)
    x = tl.where(x > 0, tl.div_rn(x, repetition), x * repetition)
    x = tl.where(mark > 1, x - frequency * (mark >> 1).to(tl.float32) - presence, x)
    # Infinities that cancel leave the row without a token, as one that overflowed does.
    return tl.where(x == x, x, INFINITY).to(tl.int32, bitcast=True)


@triton.jit
def _seen(entries, inside, previous):
    token = tl.load(entries, inside, 0)
    if previous is not None:
        token = resolved(token, previous)
    return token


@triton.jit(
    do_not_specialize=["history", "biases", "previous", "masks", "masks_stride", "draws", "rows"]
)
def _patch(
    history, biases, previous, logits, stride, patches, patched, masks, masks_stride, draws, rows,
    VOCABULARY: tl.constexpr, SOME: tl.constexpr,
):  # fmt: skip
    """Before its patch, a token's place holds its mark, if that is needed: twice its count in the
    output, plus one if it is in the prompt.
    """
    row, draw, real = own_rows(draws, rows, SOME)
    source = source_of(
        logits, stride, patches, patched, masks, masks_stride, row, draw, real, VOCABULARY
    )
    places, bitmap, wanted = source[3], source[4], source[5]
    if some(wanted):
        words: tl.constexpr = (VOCABULARY + 31) // 32
        each = tl.arange(0, SPREAD)[None, None, :]
        start, length = _span(draw, wanted, HISTORY_START, HISTORY_STOP)
        entries, prompt = history + start, tl.load(draw + OUTPUT_START, wanted, 0) - start
        start, biased = _span(draw, wanted, BIAS_START, BIAS_STOP)
        pairs = biases + 2 * start.to(tl.int64)
        counts = (number(draw + FREQUENCY, wanted) != 0) | (number(draw + PRESENCE, wanted) != 0)
        marked = tl.where(counts | (biased > 0), length, 0)

        for first in range(0, words, SPREAD):
            tl.store(bitmap + first + each, 0, wanted & (first + each < words))
        for first in range(0, tl.max(biased), SPREAD):
            inside = first + each < biased
            tl.store(places + tl.load(pairs + 2 * (first + each), inside, 0), 0, inside)
        for first in range(0, tl.max(marked), SPREAD):
            inside = first + each < marked
            tl.store(places + _seen(entries + first + each, inside, previous), 0, inside)
        tl.debug_barrier()
        for first in range(0, tl.max(marked), SPREAD):
            inside, output = first + each < marked, first + each >= prompt
            place = places + _seen(entries + first + each, inside, previous)
            tl.atomic_or(place, 1, inside & ~output, sem="relaxed")
            tl.atomic_add(place, 2, inside & output, sem="relaxed")
        tl.debug_barrier()
        for first in range(0, tl.max(biased), SPREAD):
            inside, pair = first + each < biased, pairs + 2 * (first + each)
            token = tl.load(pair, inside, 0)
            x = _masked(source, token, inside, VOCABULARY) + number(pair + 1, inside)
            mark = tl.load(places + token, inside, 0)
            tl.store(places + token, _penalised(x, mark, draw, wanted), inside)
            tl.atomic_or(bitmap + (token >> 5), 1 << (token & 31), inside, sem="relaxed")
        tl.debug_barrier()
        for first in range(0, tl.max(length), SPREAD):
            inside = first + each < length
            token = _seen(entries + first + each, inside, previous)
            bit = 1 << (token & 31)
            # Of a token's entries, the one that sets its bit writes its patch.
            inside &= (tl.atomic_or(bitmap + (token >> 5), bit, inside, sem="relaxed") & bit) == 0
            x = _masked(source, token, inside, VOCABULARY)
            mark = tl.load(places + token, inside & (marked > 0), 1)
            tl.store(places + token, _penalised(x, mark, draw, wanted), inside)


def patch(
    tuning: Tuning,
    logits: Tensor,
    draws: Tensor,
    history: Tensor,
    biases: Tensor,
    masks: Tensor,
    previous: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The patches and their bitmaps. Both are unwritten for a draw that has none."""
    rows, vocabulary = draws.shape[0], logits.shape[1]
    patches = draws.new_empty((rows, vocabulary))
    patched = draws.new_empty((rows, tiles(vocabulary, 32)))
    count = tuning.rows(rows, SPREAD.value)
    _patch[(tiles(rows, count),)](
        history, biases, previous, logits, logits.stride(0), patches, patched, masks,
        masks.stride(0), draws, rows, vocabulary, count, **tuning.options(count * SPREAD.value),
    )  # fmt: skip
    return patches, patched
