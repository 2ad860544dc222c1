"""The ways in which a tensor holds one field of a `Quantized`: its integers, scales or zeros.

Rows are a layer's outputs, so a format that stores [inputs, outputs] transposes its `Tensor`.
"""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from core.weights.dtypes import STORAGE, DType, to_float32
from core.weights.quant.base import covering
from core.weights.quant.tensor import Tensor
from core.weights.quantized import E4M3

E8M0 = np.append(np.ldexp(1.0, np.arange(-127, 128)), np.nan).astype(np.float32)
"""The value of each byte as a scale of the MX formats."""
POWERS = "uint8", "float8_e8m0fnu"
"""The dtypes in which such scales are saved."""
INT4_LEVELS = tuple(range(-8, 8))


@dataclass(frozen=True)
class Field(ABC):
    tensor: Tensor

    @property
    @abstractmethod
    def cover(self) -> tuple[int, int]:
        """The rows and columns of the field that one element of the tensor gives."""

    @abstractmethod
    def decode(self, elements: NDArray[Any]) -> NDArray[Any]:
        """Rows that would be alike need not be repeated."""

    def read(self, index: int, rows: range, columns: range) -> NDArray[Any]:
        height, width = self.cover
        window = covering(rows, height), covering(columns, width)
        values = self.decode(self.tensor.read(index, *window))
        values = values[:, columns.start % width :][:, : len(columns)]
        if len(values) == len(window[0]) * height:
            return values[rows.start % height :][: len(rows)]
        return values.take(np.arange(rows.start, rows.stop) // height - window[0].start, axis=0)

    def band(self, index: int, rows: range, columns: range) -> Field:
        window = map(covering, (rows, columns), self.cover)
        return replace(self, tensor=self.tensor.band(index, *window))


@dataclass(frozen=True)
class Bytes(Field):
    """Signed integers or the bits of FP8 numbers, each for `height` rows."""

    height: int = 1

    @property
    def cover(self) -> tuple[int, int]:
        return self.height, 1

    def decode(self, elements: NDArray[Any]) -> NDArray[np.int8]:
        return elements.view(np.int8)


@dataclass(frozen=True)
class Floats(Field):
    """Scales, each for `height` rows. Plain bytes are powers of two."""

    height: int = 1
    factor: float = 1
    inverted: bool = False

    @property
    def cover(self) -> tuple[int, int]:
        return self.height, 1

    @property
    def dtype(self) -> DType:
        """The narrowest precision that holds every value that there may be."""
        match self.tensor.stored.dtype:
            case "float8_e4m3fn":
                return "float16"
            case dtype if dtype in POWERS:
                return "bfloat16"
            case "float16" | "bfloat16" as dtype if self.factor == 1 and not self.inverted:
                return "float16" if dtype == "float16" else "bfloat16"
        return "float32"

    def decode(self, elements: NDArray[Any]) -> NDArray[np.float32]:
        if (dtype := self.tensor.stored.dtype) in STORAGE:
            values = to_float32(elements, dtype)
        else:
            values = (E4M3 if dtype == "float8_e4m3fn" else E8M0).take(elements)
        factor = np.float32(self.factor)
        return factor / values if self.inverted else factor * values


@dataclass(frozen=True)
class PackedColumns(Field):
    """Unsigned codes for consecutive columns, from each element's lowest bits up."""

    bits: int
    levels: tuple[int, ...] = INT4_LEVELS
    """The integer that each code of 4 bits stands for. One of 8 bits has 128 added to it."""

    @property
    def cover(self) -> tuple[int, int]:
        return 1, (32 if self.tensor.stored.dtype == "int32" else 8) // self.bits

    def decode(self, elements: NDArray[Any]) -> NDArray[np.int8]:
        codes = elements.view(np.uint8)
        if self.bits == 8:
            return (codes ^ np.uint8(128)).view(np.int8)
        indices = codes if codes.shape[1] % 2 else codes.view(np.uint16)
        return _table(self.levels, indices.itemsize).take(indices, mode="wrap").view(np.int8)


@functools.cache
def _table(levels: tuple[int, ...], size: int) -> NDArray[Any]:
    """For each value of `size` bytes, the integers that it stands for, as one element."""
    codes = np.arange(256**size)[:, None] >> np.arange(0, 8 * size, 4) & 15
    return np.array(levels, np.int8).take(codes).view(f"u{2 * size}").ravel()


@dataclass(frozen=True)
class PackedRows(Field):
    """Unsigned codes for consecutive rows, in words of 32 bits. The middle code stands for 0."""

    bits: int
    places: tuple[int, ...] = ()
    """Where in a word each row lies, if not in order from the lowest bits."""
    add_to_code: int = 0
    add_to_word: int = 0

    @property
    def cover(self) -> tuple[int, int]:
        return 32 // self.bits, 1

    def decode(self, elements: NDArray[Any]) -> NDArray[np.int8]:
        words, count = elements.view(np.uint32), self.cover[0]
        if self.add_to_word:
            words = words + np.uint32(self.add_to_word)
        codes = np.empty((len(words), count, words.shape[1]), np.uint8)
        for row, place in enumerate(self.places or range(count)):
            codes[:, row] = words >> np.uint32(place * self.bits)
        if self.add_to_code:
            codes += np.uint8(self.add_to_code)
        codes &= np.uint8((1 << self.bits) - 1)
        codes -= np.uint8(1 << self.bits - 1)
        return codes.reshape(-1, words.shape[1]).view(np.int8)
