"""GGUF's block formats, unpacked into integers and per-group scales."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

log = logging.getLogger(__name__)

Bytes = NDArray[Any]
"""uint8, [blocks, bytes per block]."""


@dataclass(frozen=True)
class Encoding:
    """How a matrix is quantised. Each `group` of columns in a row shares a scale."""

    name: str
    bits: int
    """The integers are in [0, 2**bits) if there are minimums, and otherwise signed."""
    group: int
    has_minimums: bool
    has_factors: bool
    regrouped: bool = False
    """Whether the file's blocks of 256 columns are broken up, so that scales need not repeat."""


class Quantized(NamedTuple):
    """A value is exactly `scale * factor * integer + minimum * minimum_factor`, in float32.

    `integers` is [rows, columns], and the others are [rows, columns // group], of either sign.
    """

    integers: NDArray[np.int8]
    scales: NDArray[np.float16]
    """Where there are factors, one scale and minimum is repeated for 256 columns of the file."""
    minimums: NDArray[np.float16] | None = None
    factors: NDArray[np.int8] | None = None
    minimum_factors: NDArray[np.int8] | None = None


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
    from gguf.quants import IQ4_NL

    levels = np.array(IQ4_NL.kvalues, np.int8)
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


_FP4_DOUBLED = np.outer([1, -1], [0, 1, 2, 3, 4, 6, 8, 12]).astype(np.int8).ravel()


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

    factors = map(_signed, Q4_K.get_scale_min(blocks[:, 4:16]))
    return Quantized(_signed(integers), _half(blocks, 0, 8), -_half(blocks, 2, 8), *factors)


def _q6_k(blocks: Bytes) -> Quantized:
    low, high = _fields(blocks[:, :128], 4, 64), _fields(blocks[:, 128:192], 2, 32)
    integers, factors = _signed(high << 4 | low, 32), _signed(blocks[:, 192:208])
    return Quantized(integers, _half(blocks, 208, 16), factors=factors)


UNPACK: dict[Encoding, Callable[[Bytes], Quantized]] = {
    Encoding("Q8_0", 8, 32, has_minimums=False, has_factors=False): _q8_0,
    Encoding("Q4_0", 4, 32, has_minimums=False, has_factors=False): _q4_0,
    Encoding("Q4_1", 4, 32, has_minimums=True, has_factors=False): _q4_1,
    Encoding("Q5_0", 5, 32, has_minimums=False, has_factors=False): _q5_0,
    Encoding("Q5_1", 5, 32, has_minimums=True, has_factors=False): _q5_1,
    Encoding("IQ4_NL", 8, 32, has_minimums=False, has_factors=False): _iq4_nl,
    Encoding("MXFP4", 5, 32, has_minimums=False, has_factors=False): _mxfp4,
    Encoding("Q4_K", 4, 32, has_minimums=True, has_factors=True): _q4_k,
    Encoding("Q5_K", 5, 32, has_minimums=True, has_factors=True): _q5_k,
    Encoding("Q6_K", 6, 16, has_minimums=False, has_factors=True): _q6_k,
}
"""The unpacker of each format. Every field of its result has one row per block."""

ENCODINGS = {encoding.name: encoding for encoding in UNPACK}


def each_field(
    numbers: Quantized, group: int, change: Callable[[NDArray[Any], int], NDArray[Any]]
) -> Quantized:
    """Map `change(field, n)` over the fields, where a field's column covers n matrix columns."""
    fields: list[Any] = [None if field is None else change(field, group) for field in numbers[1:]]
    return Quantized(change(numbers.integers, 1), *fields)
