"""Where a tensor's elements lie: in a file, in memory, or behind a format that decodes them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from core.weights.digests import PIECE, Extent
from core.weights.dtypes import STORAGE, DType
from core.weights.in_memory import InMemory, Zeros
from core.weights.quantized import Encoding, Quantized

TILE_ROWS = 128


class Source(Protocol):
    """A matrix that is decoded as it is read. A stack of matrices counts as one tall one.

    It is a frozen dataclass, so that equal sources are the same values.
    """

    @property
    def columns(self) -> int: ...

    @property
    def bits_per_weight(self) -> float | None:
        """Its size in its quantised format, scales included. None if it holds floats."""

    def values(self, rows: range, columns: range) -> NDArray[Any]:
        """A fresh array, in the dtype of the `Stored` tensor that it is the source of."""

    def encoding_of(self, columns: range, width: int) -> Encoding | None:
        """The encoding of these columns, padded to `width`; None if they can only be floats."""

    def quantized(self, rows: range, columns: range, group: int) -> Quantized:
        """Fresh arrays. `group` is the one that `encoding_of` gave for these columns."""

    def band(self, rows: range, columns: range) -> Source:
        """A source from which a few of these rows at a time are quick to read."""

    def extents(self, rows: range) -> tuple[Extent, ...]:
        """The parts of files that decide these rows. There are none if it is not read from any."""


def packed_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True)
class Stored:
    """A tensor in a file, in a format that core may or may not be able to compute with."""

    source: Path | bytes | InMemory | Zeros | Source
    offset: int
    """In bytes. A `Source` is addressed as the matrix of `dtype` that it decodes to."""
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements."""

    @classmethod
    def from_array(cls, values: NDArray[Any]) -> Stored:
        data = values.astype("<f4").tobytes()
        return cls(data, 0, "float32", values.shape, packed_strides(values.shape))

    @classmethod
    def holding(cls, values: NDArray[Any], dtype: DType) -> Stored:
        if values.dtype != STORAGE[dtype]:
            raise TypeError(f"{dtype} is held as {STORAGE[dtype]}, not as {values.dtype}")
        return cls(InMemory.of(values), 0, dtype, values.shape, packed_strides(values.shape))

    def __reduce__(self) -> tuple[Any, ...]:
        """A shard of a tensor in memory is sent to its rank without the rest."""
        source = self.source
        if isinstance(source, InMemory):
            source = source.part(self.offset, self.shape, self.strides)
        return Stored, (source, self.offset, self.dtype, self.shape, self.strides)

    @property
    def is_transposed(self) -> bool:
        """Whether it is a matrix that lies column by column."""
        return len(self.shape) == 2 and self.strides[0] == 1 < self.strides[1]

    @property
    def span(self) -> int:
        """Elements from the first to the last, gaps included."""
        if 0 in self.shape:
            return 0
        return 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))

    def read(self, storage: np.dtype[Any], name: str, short_gap: int = 0) -> NDArray[Any]:
        """The elements of a tensor in a file or in memory, as a fresh array in any order.

        Gaps of up to `short_gap` bytes are read through, not skipped.
        """
        if not self.span or isinstance(self.source, Zeros):
            return np.zeros(self.shape, storage)
        strides = [step * storage.itemsize for step in self.strides]
        if isinstance(self.source, bytes | InMemory):
            view = (
                self.source.view(self.offset, self.shape, self.strides)
                if isinstance(self.source, InMemory)
                else np.ndarray(self.shape, storage, self.source, self.offset, strides)
            )
            return transposed_copy(view.T) if self.is_transposed else view.copy()
        if len(strides) == 2 and self.span > math.prod(self.shape) and 1 in self.strides:
            # Some columns of the file's matrix: skip the others, which may be another rank's.
            order = 1 if self.strides[1] == 1 else -1
            runs = np.empty(self.shape[::order], storage)
            stride = strides[::order][0]
            is_dense = 0 < stride - runs[0].nbytes <= short_gap
            (self._sift if is_dense else self._fill)(runs, stride, name)
            return runs if order == 1 else runs.T
        flat = np.empty((1, self.span), storage)
        self._fill(flat, 0, name)
        return np.ndarray(self.shape, storage, flat, 0, strides)

    def _sift(self, runs: NDArray[Any], stride: int, name: str) -> None:
        """Like `_fill`, but the gaps are read too, into a buffer that stays in the cache."""
        step = max(1, PIECE // stride)
        buffer = np.empty((1, step * stride), np.uint8)
        for start in range(0, len(runs), step):
            some = runs[start : start + step]
            piece = replace(self, offset=self.offset + start * stride)
            piece._fill(buffer[:, : (len(some) - 1) * stride + some[0].nbytes], 0, name)
            some[:] = np.ndarray(some.shape, some.dtype, buffer, 0, (stride, some.itemsize))

    def _fill(self, runs: NDArray[Any], stride: int, name: str) -> None:
        """Read into `runs`. With mmap, the pages would stay resident beside the worker's copy."""
        assert isinstance(self.source, Path), "A `Source` reads itself"
        with self.source.open("rb", buffering=0) as file:
            for index, run in enumerate(runs.view(np.uint8)):
                file.seek(self.offset + index * stride)
                rest = run.data
                while rest:
                    if not (count := file.readinto(rest)):
                        raise ValueError(f"{self.source} ends inside {name}; download it again")
                    rest = rest[count:]


def transposed_copy(values: NDArray[Any]) -> NDArray[Any]:
    """A few rows at a time, so that they stay in the processor's cache."""
    copy = np.empty(values.shape[::-1], values.dtype)
    for start in range(0, len(values), TILE_ROWS):
        copy[:, start : start + TILE_ROWS] = values[start : start + TILE_ROWS].copy().T
    return copy
