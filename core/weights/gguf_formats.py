"""GGUF's block formats, unpacked into integers and per-group scales."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from core.weights.quantized import FP4_LEVELS, Encoding, Quantized

log = logging.getLogger(__name__)

IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

Bytes = NDArray[Any]
"""uint8, [blocks, bytes per block]."""


def _half(blocks: Bytes, at: int, groups: int = 1) -> NDArray[np.float16]:
    return blocks[:, at : at + 2].view("<f2").repeat(groups, axis=1)


def _signed(values: Bytes, zero: int = 0) -> NDArray[np.int8]:
    signed: NDArray[np.int8] = values.view(np.int8) - np.int8(zero)
    return signed


def _fields(packed: Bytes, bits: int, run: int) -> Bytes:
    """Unpack bit fields. Each `run` bytes hold `run` values in their low bits, the next above."""
    runs = packed.reshape(len(packed), -1, run)
    planes = [runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return np.concatenate(planes, axis=2).reshape(len(packed), -1)


def _five_bits(packed: Bytes) -> Bytes:
    high = np.unpackbits(packed[:, :4], axis=1, bitorder="little")
    values: Bytes = high << 4 | _fields(packed[:, 4:], 4, 16)
    return values


def _q8_0(blocks: Bytes) -> Quantized:
    return Quantized(_signed(blocks[:, 2:]), _half(blocks, 0))


def _q4_0(blocks: Bytes) -> Quantized:
    return Quantized(_signed(_fields(blocks[:, 2:], 4, 16), 8), _half(blocks, 0))


def _q4_1(blocks: Bytes) -> Quantized:
    return Quantized(_signed(_fields(blocks[:, 4:], 4, 16)), _half(blocks, 0), _half(blocks, 2))


def _q5_0(blocks: Bytes) -> Quantized:
    return Quantized(_signed(_five_bits(blocks[:, 2:]), 16), _half(blocks, 0))


def _q5_1(blocks: Bytes) -> Quantized:
    return Quantized(_signed(_five_bits(blocks[:, 4:])), _half(blocks, 0), _half(blocks, 2))


def _iq4_nl(blocks: Bytes) -> Quantized:
    levels = np.array(IQ4_LEVELS, np.int8)
    return Quantized(levels[_fields(blocks[:, 2:], 4, 16)], _half(blocks, 0))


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


def _q4_k(blocks: Bytes) -> Quantized:
    return _with_k_scales(blocks, _fields(blocks[:, 16:], 4, 32))


def _q5_k(blocks: Bytes) -> Quantized:
    low, high = _fields(blocks[:, 48:], 4, 32), _fields(blocks[:, 16:48], 1, 32)
    return _with_k_scales(blocks, high << 4 | low)


def _with_k_scales(blocks: Bytes, integers: Bytes) -> Quantized:
    from gguf.quants import Q4_K

    factors, minimum_factors = map(_signed, Q4_K.get_scale_min(blocks[:, 4:16]))
    scales, minimums = _half(blocks, 0, 8), -_half(blocks, 2, 8)
    return Quantized(_signed(integers), scales, minimums, factors, minimum_factors)


def _q6_k(blocks: Bytes) -> Quantized:
    low, high = _fields(blocks[:, :128], 4, 64), _fields(blocks[:, 128:192], 2, 32)
    integers, factors = _signed(high << 4 | low, 32), _signed(blocks[:, 192:208])
    return Quantized(integers, _half(blocks, 208, 16), factors=factors)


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
}
"""The unpacker of each format. Every field of its result has one row per block."""

ENCODINGS = {encoding.name: encoding for encoding in UNPACK}
