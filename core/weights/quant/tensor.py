"""Reading a window of one of the tensors that make up a quantised matrix."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from core.weights.digests import Extent
from core.weights.dtypes import ELEMENTS
from core.weights.stored import Stored, packed_strides, transposed_copy

SHORT_GAP = 1 << 13
"""Reading this many bytes that are not wanted takes about as long as a call to skip them."""


@dataclass(frozen=True)
class Tensor:
    """[matrices, rows, columns]. If it has one matrix, that serves a whole stack."""

    name: str
    stored: Stored
    origin: tuple[int, int] = (0, 0)
    """The first row and column that `stored` has, if it is a band of the file's tensor."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape

    @property
    def is_transposed(self) -> bool:
        return self.stored.strides[1] == 1 < self.stored.strides[2]

    def reshaped(self, *shape: int) -> Tensor:
        return replace(
            self, stored=replace(self.stored, shape=shape, strides=packed_strides(shape))
        )

    def transposed(self) -> Tensor:
        shape, strides = ((a, c, b) for a, b, c in (self.shape, self.stored.strides))
        return replace(self, stored=replace(self.stored, shape=shape, strides=strides))

    def read(self, index: int, rows: range, columns: range) -> NDArray[Any]:
        """A fresh C-ordered array."""
        values = self._read(index, rows, columns)
        return values if values.flags.c_contiguous else transposed_copy(values.T)

    def band(self, index: int, rows: range, columns: range) -> Tensor:
        """This window of a transposed tensor, in memory as it lies in the file."""
        values = self._read(index, rows, columns)
        shape, strides = (1, *values.shape), (0, 1, len(rows))
        held = Stored(values.tobytes("F"), 0, self.stored.dtype, shape, strides)
        return Tensor(self.name, held, (rows.start, columns.start))

    def extent(self, index: int) -> Extent | None:
        matrix = self._window(index, range(self.shape[1]), range(self.shape[2]))
        if not isinstance(matrix.source, Path):
            return None
        return Extent(matrix.source, matrix.offset, matrix.span * ELEMENTS[matrix.dtype].itemsize)

    def _read(self, index: int, rows: range, columns: range) -> NDArray[Any]:
        window = self._window(index, rows, columns)
        return window.read(ELEMENTS[window.dtype], self.name, SHORT_GAP)

    def _window(self, index: int, rows: range, columns: range) -> Stored:
        stored = self.stored
        first = index % self.shape[0], rows.start - self.origin[0], columns.start - self.origin[1]
        skipped = sum(n * stride for n, stride in zip(first, stored.strides, strict=True))
        offset = stored.offset + skipped * ELEMENTS[stored.dtype].itemsize
        shape = len(rows), len(columns)
        return Stored(stored.source, offset, stored.dtype, shape, stored.strides[1:])
