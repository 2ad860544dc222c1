"""GGUF's IQ1, IQ2 and IQ3 formats, in which an index into a codebook stands for 4 or 8 weights.

The codebooks are the gguf library's. Their entries have so few values that each is a level.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from core.weights.gguf_fields import Bytes, fields, half, signed, word_fields
from core.weights.quantized import Quantized


def _of_either_sign(*sizes: int) -> tuple[int, ...]:
    return tuple(sorted(sign * size for size in sizes for sign in (-1, 1)))


IQ1_LEVELS = _of_either_sign(1, 7, 9)
"""In eighths: a weight is -1, 0 or 1, and an eighth more or less."""
IQ2_LEVELS = _of_either_sign(8, 25, 43)
IQ3_XXS_LEVELS = _of_either_sign(*range(4, 60, 8), 62)
IQ3_S_LEVELS = _of_either_sign(*range(1, 16, 2))


def iq1_s(blocks: Bytes) -> Quantized:
    words = blocks[:, 34:].view("<u2")
    indices = _indices(blocks[:, 2:34], word_fields(words, 3))
    integers = _shifted(indices, (words >> 15).repeat(4, axis=1))
    return _scaled(integers, blocks, words >> 12 & 7, 1 / 8)


def iq1_m(blocks: Bytes) -> Quantized:
    """The block's scale lies in the top four bits of four words."""
    high, words = fields(blocks[:, 32:48], 4, 1), blocks[:, 48:].view("<u2")
    integers = _shifted(_indices(blocks[:, :32], high & 7), high >> 3)
    scale = blocks[:, 49::4] >> 4 | blocks[:, 51::4] & 0xF0
    return _scaled(integers, scale, word_fields(words, 3), 1 / 8)


def iq2_xxs(blocks: Bytes) -> Quantized:
    pairs = blocks[:, 2:].view("<u4")
    indices, words = np.ascontiguousarray(pairs[:, ::2]).view(np.uint8), pairs[:, 1::2]
    integers = _entries("IQ2_XXS", indices) * _even_signs(word_fields(words, 7))
    return _scaled(integers, blocks, words >> 28, 1 / 8)


def iq2_xs(blocks: Bytes) -> Quantized:
    words = blocks[:, 2:66].view("<u2")
    integers = _entries("IQ2_XS", words & 511) * _even_signs(words >> 9)
    return _scaled(integers, blocks, fields(blocks[:, 66:], 4, 1), 1 / 8)


def iq2_s(blocks: Bytes) -> Quantized:
    indices = _indices(blocks[:, 2:34], fields(blocks[:, 66:74], 2, 1))
    integers = _entries("IQ2_S", indices) * _signs(blocks[:, 34:66])
    return _scaled(integers, blocks, fields(blocks[:, 74:], 4, 1), 1 / 8)


def iq3_xxs(blocks: Bytes) -> Quantized:
    words = blocks[:, 66:].view("<u4")
    integers = _entries("IQ3_XXS", blocks[:, 2:66]) * _even_signs(word_fields(words, 7))
    return _scaled(integers, blocks, words >> 28, 1 / 4)


def iq3_s(blocks: Bytes) -> Quantized:
    indices = _indices(blocks[:, 2:66], np.unpackbits(blocks[:, 66:74], 1, bitorder="little"))
    integers = _entries("IQ3_S", indices) * _signs(blocks[:, 74:106])
    return _scaled(integers, blocks, fields(blocks[:, 106:], 4, 1))


def _scaled(
    integers: NDArray[np.int8], head: Bytes, steps: NDArray[Any], unit: float | None = None
) -> Quantized:
    """A group's scale is the float16 that starts `head`, times `2 * step + 1`, times any `unit`.

    The unit becomes a row scale: a float16 that was divided by it could lose its last bits.
    """
    factors = signed((2 * steps + 1).astype(np.uint8))
    units = None if unit is None else np.full((len(head), 1), unit, np.float32)
    return Quantized(integers, half(head, 0, steps.shape[1]), factors=factors, row_scales=units)


def _indices(low: Bytes, high: NDArray[Any]) -> NDArray[Any]:
    indices: NDArray[Any] = high.astype(np.uint16) << 8 | low
    return indices


def _entries(name: str, indices: NDArray[Any]) -> NDArray[np.int8]:
    return _codebook(name).take(indices).view(np.int8)


@functools.cache
def _codebook(name: str) -> NDArray[Any]:
    """Each entry's signed bytes as one word, so that a look-up fetches them all."""
    import gguf

    quant = getattr(gguf.quants, name)
    quant.init_grid()
    entries: NDArray[Any] = quant.grid.astype(np.int8, order="C").ravel()
    return entries.view(f"u{quant.grid_shape[1]}")


def _shifted(indices: NDArray[Any], is_lower: NDArray[Any]) -> NDArray[np.int8]:
    """IQ1's entries in eighths, each moved up or down by one."""
    shifts = _signs(is_lower.astype(np.uint8) * np.uint8(255))
    integers: NDArray[np.int8] = _entries("IQ1_S", indices) * np.int8(8) + shifts
    return integers


def _signs(bits: Bytes) -> NDArray[np.int8]:
    """For each bit, from the lowest up: -1 if it is set, and otherwise 1."""
    return np.int8(1) - np.int8(2) * np.unpackbits(bits, 1, bitorder="little").view(np.int8)


def _even_signs(sevens: NDArray[Any]) -> NDArray[np.int8]:
    """Seven signs are stored. The eighth makes the count of negative ones even."""
    return _signs(_WITH_PARITY.take(sevens))


_WITH_PARITY = np.array([bits | bits.bit_count() % 2 << 7 for bits in range(128)], np.uint8)
