"""GGUF's block formats, unpacked into integers and per-group scales."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable

import numpy as np

from core.weights import gguf_codebooks as codebooks
from core.weights.gguf_fields import Bytes, fields, half, signed
from core.weights.quantized import FP4_LEVELS, Encoding, Quantized

log = logging.getLogger(__name__)

IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def _five_bits(packed: Bytes) -> Bytes:
    high = np.unpackbits(packed[:, :4], axis=1, bitorder="little")
    values: Bytes = high << 4 | fields(packed[:, 4:], 4, 16)
    return values


def _q8_0(blocks: Bytes) -> Quantized:
    return Quantized(signed(blocks[:, 2:]), half(blocks, 0))


def _q4_0(blocks: Bytes) -> Quantized:
    return Quantized(signed(fields(blocks[:, 2:], 4, 16), 8), half(blocks, 0))


def _q4_1(blocks: Bytes) -> Quantized:
    return Quantized(signed(fields(blocks[:, 4:], 4, 16)), half(blocks, 0), half(blocks, 2))


def _q5_0(blocks: Bytes) -> Quantized:
    return Quantized(signed(_five_bits(blocks[:, 2:]), 16), half(blocks, 0))


def _q5_1(blocks: Bytes) -> Quantized:
    return Quantized(signed(_five_bits(blocks[:, 4:])), half(blocks, 0), half(blocks, 2))


def _iq4_nl(blocks: Bytes) -> Quantized:
    return Quantized(_IQ4.take(fields(blocks[:, 2:], 4, 16)), half(blocks, 0))


def _iq4_xs(blocks: Bytes) -> Quantized:
    factors = signed(fields(blocks[:, 2:4], 2, 1) << 4 | fields(blocks[:, 4:8], 4, 1), 32)
    return Quantized(_IQ4.take(fields(blocks[:, 8:], 4, 16)), half(blocks, 0, 8), factors=factors)


_IQ4 = np.array(IQ4_LEVELS, np.int8)


def _mxfp4(blocks: Bytes) -> Quantized:
    """The integers are twice the FP4 levels, so a scale is half of its E8M0 byte's value."""
    packed = np.ascontiguousarray(blocks[:, 1:])
    integers = np.hstack([_FP4_DOUBLED.take(packed & 15), _FP4_DOUBLED.take(packed >> 4)])
    exponents = blocks[:, :1].astype(np.int32) - 128
    too_small, too_large = exponents < -24, exponents > 15  # For float16, subnormals included.
    if integers[too_large[:, 0]].any():
        raise ValueError(
            "A block of MXFP4 weights has a scale above 32,768, which no trained model has; "
            "download the file again"
        )
    if integers[too_small[:, 0]].any():
        _warn_of_underflow()
    scales = np.ldexp(np.float32(~(too_small | too_large)), exponents)
    return Quantized(integers, scales.astype(np.float16))


_FP4_DOUBLED = np.array(FP4_LEVELS, np.int8)


@functools.cache
def _warn_of_underflow() -> None:
    log.warning("Some blocks of MXFP4 weights are below 4e-7, too small for float16, and read as 0")


def _q2_k(blocks: Bytes) -> Quantized:
    integers, both = signed(fields(blocks[:, 16:80], 2, 32)), blocks[:, :16]
    scales, minimums = half(blocks, 80, 16), -half(blocks, 82, 16)
    return Quantized(integers, scales, minimums, signed(both & 15), signed(both >> 4))


def _q3_k(blocks: Bytes) -> Quantized:
    integers = signed(fields(blocks[:, :32], 1, 32) << 2 | fields(blocks[:, 32:96], 2, 32), 4)
    factors = signed(fields(blocks[:, 104:108], 2, 4) << 4 | fields(blocks[:, 96:104], 4, 8), 32)
    return Quantized(integers, half(blocks, 108, 16), factors=factors)


def _q4_k(blocks: Bytes) -> Quantized:
    return _with_k_scales(blocks, fields(blocks[:, 16:], 4, 32))


def _q5_k(blocks: Bytes) -> Quantized:
    low, high = fields(blocks[:, 48:], 4, 32), fields(blocks[:, 16:48], 1, 32)
    return _with_k_scales(blocks, high << 4 | low)


def _with_k_scales(blocks: Bytes, integers: Bytes) -> Quantized:
    from gguf.quants import Q4_K

    factors, minimum_factors = map(signed, Q4_K.get_scale_min(blocks[:, 4:16]))
    scales, minimums = half(blocks, 0, 8), -half(blocks, 2, 8)
    return Quantized(signed(integers), scales, minimums, factors, minimum_factors)


def _q6_k(blocks: Bytes) -> Quantized:
    low, high = fields(blocks[:, :128], 4, 64), fields(blocks[:, 128:192], 2, 32)
    integers, factors = signed(high << 4 | low, 32), signed(blocks[:, 192:208])
    return Quantized(integers, half(blocks, 208, 16), factors=factors)


_low_bit = functools.partial(Encoding, kind="gguf_low_bit", has_factors=True)
_with_unit = functools.partial(_low_bit, has_row_scales=True)

UNPACK: dict[Encoding, Callable[[Bytes], Quantized]] = {
    Encoding("Q8_0", 8, 32): _q8_0,
    Encoding("Q4_0", 4, 32): _q4_0,
    Encoding("Q4_1", 4, 32, has_minimums=True): _q4_1,
    Encoding("Q5_0", 5, 32): _q5_0,
    Encoding("Q5_1", 5, 32, has_minimums=True): _q5_1,
    Encoding("IQ4_NL", 8, 32, levels=IQ4_LEVELS): _iq4_nl,
    Encoding("MXFP4", 5, 32, levels=FP4_LEVELS): _mxfp4,
    Encoding("Q4_K", 4, 32, has_minimums=True, has_factors=True): _q4_k,
    Encoding("Q5_K", 5, 32, has_minimums=True, has_factors=True): _q5_k,
    Encoding("Q6_K", 6, 16, has_factors=True): _q6_k,
    _low_bit("Q2_K", 2, 16, has_minimums=True): _q2_k,
    _low_bit("Q3_K", 3, 16): _q3_k,
    _low_bit("IQ4_XS", 8, 32, levels=IQ4_LEVELS): _iq4_xs,
    _low_bit("IQ3_S", 5, 32, levels=codebooks.IQ3_S_LEVELS): codebooks.iq3_s,
    _with_unit("IQ3_XXS", 8, 32, levels=codebooks.IQ3_XXS_LEVELS): codebooks.iq3_xxs,
    _with_unit("IQ2_S", 8, 16, levels=codebooks.IQ2_LEVELS): codebooks.iq2_s,
    _with_unit("IQ2_XS", 8, 16, levels=codebooks.IQ2_LEVELS): codebooks.iq2_xs,
    _with_unit("IQ2_XXS", 8, 32, levels=codebooks.IQ2_LEVELS): codebooks.iq2_xxs,
    _with_unit("IQ1_M", 5, 16, levels=codebooks.IQ1_LEVELS): codebooks.iq1_m,
    _with_unit("IQ1_S", 5, 32, levels=codebooks.IQ1_LEVELS): codebooks.iq1_s,
}
"""The unpacker of each format. Every field of its result has one row per block, and any row scale
is the same for all blocks.
"""

ENCODINGS = {encoding.name: encoding for encoding in UNPACK}
