"""The one form in which backends get a quantised matrix, whatever format its file has."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from core.weights.dtypes import DType

EncodingKind = Literal["gguf", "int", "fp8", "fp4", "gguf_low_bit"]
ENCODING_KINDS: frozenset[EncodingKind] = frozenset(get_args(EncodingKind))
GGUF_KINDS: frozenset[EncodingKind] = frozenset({"gguf", "gguf_low_bit"})

FP4_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
"""Twice the value of each e2m1 code, which makes them integers."""


def _e4m3() -> NDArray[np.float32]:
    exponents, fractions = np.divmod(np.arange(128), 8)
    sizes = np.ldexp(fractions + 8.0 * (exponents > 0), np.maximum(exponents, 1) - 10)
    sizes[-1] = np.nan
    return np.concatenate([sizes, -sizes]).astype(np.float32)


E4M3 = _e4m3()
"""The value of each byte as an FP8 number, `float8_e4m3fn` in torch."""


@dataclass(frozen=True)
class Encoding:
    """How a matrix is quantised. Each `group` of columns in a row shares a scale."""

    name: str
    bits: int
    """The integers are in [0, 2**bits) if there are minimums, and otherwise signed."""
    group: int
    has_minimums: bool = False
    has_factors: bool = False
    regrouped: bool = False
    """Whether the file's blocks of 256 columns are broken up, so that scales need not repeat."""
    kind: EncodingKind = "gguf"
    """Only GGUF's two kinds have minimums or factors. "gguf" has 4 to 8 bits. "gguf_low_bit" may
    also have 2 or 3 bits, fewer than 16 levels, and row scales. "int" has 4 or 8 bits, and maybe
    zeros. The integers of "fp8" are the bits of e4m3 numbers. "fp4" has `levels`, and maybe row
    scales.
    """
    has_zeros: bool = False
    has_row_scales: bool = False
    scale_dtype: DType = "float16"
    """A precision that holds every one of `Quantized.scales` exactly."""
    levels: tuple[int, ...] = ()
    """If given, the only integers that occur: at most 16, so that 4 bits can stand for each."""


class Quantized(NamedTuple):
    """A value is `(integer - zero) * scale * factor * row_scale + minimum * minimum_factor`.

    `integers` is [rows, columns], `row_scales` is [rows, 1], and the others are
    [rows, columns // group], of either sign. A field that the encoding lacks is None.
    """

    integers: NDArray[np.int8]
    scales: NDArray[Any]
    """float16 for GGUF's kinds, and float32 for the others. Where there are factors, one scale
    and minimum is repeated for 256 columns of the file.
    """
    minimums: NDArray[np.float16] | None = None
    factors: NDArray[np.int8] | None = None
    minimum_factors: NDArray[np.int8] | None = None
    zeros: NDArray[np.int8] | None = None
    """In the same range as the integers."""
    row_scales: NDArray[np.float32] | None = None


def stored_bits(encoding: Encoding) -> int:
    """What a value takes, without its group's fields."""
    return 4 if encoding.levels else encoding.bits


def each_field(
    numbers: Quantized, group: int, change: Callable[[NDArray[Any], int], NDArray[Any]]
) -> Quantized:
    """Map `change(field, n)` over the fields whose columns each cover n columns of the matrix."""
    fields: list[Any] = [None if field is None else change(field, group) for field in numbers[1:-1]]
    return Quantized(change(numbers.integers, 1), *fields)._replace(row_scales=numbers.row_scales)


def dequantize(numbers: Quantized, encoding: Encoding) -> NDArray[np.float32]:
    rows, columns = numbers.integers.shape
    integers = numbers.integers.reshape(rows, columns // encoding.group, encoding.group)
    values: NDArray[np.float32] = (
        E4M3.take(integers.view(np.uint8)) if encoding.kind == "fp8" else integers.astype("f4")
    )
    if numbers.zeros is not None:
        values -= numbers.zeros[..., None]
    values *= _product(numbers.scales, numbers.factors, numbers.row_scales)
    if numbers.minimums is not None:
        values += _product(numbers.minimums, numbers.minimum_factors)
    return values.reshape(rows, columns)


def _product(first: NDArray[Any], *others: NDArray[Any] | None) -> NDArray[np.float32]:
    product = first.astype(np.float32)
    for other in others:
        if other is not None:
            product *= other
    return product[..., None]
