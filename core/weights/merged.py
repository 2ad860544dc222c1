"""Matrices with an adapter merged in. They are computed a strip at a time, as they are read."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from core.weights.digests import Extent
from core.weights.dtypes import STORAGE, DType
from core.weights.progress import uncounted
from core.weights.quantized import Encoding, Quantized
from core.weights.stored import Stored, packed_strides
from core.weights.weight import Weight, cut, unstack

Wide = NDArray[np.float64]
"""Sums are made in float64, so a value does not depend on the shape of the strip that has it."""


@dataclass(frozen=True)
class Merged:
    """`base`, a matrix or a stack, with some rows replaced and then `left @ right` added."""

    base: Weight
    dtype: DType
    new_rows: tuple[tuple[int, ...], Weight] | None = None
    product: tuple[Weight, Weight] | None = None
    """`left` and `right`. For a stack, each has the rows of one matrix after those of another."""
    lengths: tuple[int, Weight] | None = None
    """For DoRA, an axis, and the length to which each of its rows (0) or columns (1) is scaled."""

    bits_per_weight = None

    def stored(self) -> Stored:
        return Stored(self, 0, self.dtype, self.base.shape, packed_strides(self.base.shape))

    @property
    def columns(self) -> int:
        return self.base.shape[-1]

    def values(self, rows: range, columns: range) -> NDArray[Any]:
        height, pieces = self.base.shape[-2], []
        with uncounted():
            for index in range(rows.start // height, (rows.stop - 1) // height + 1):
                first = index * height
                own = range(max(rows.start - first, 0), min(rows.stop - first, height))
                pieces.append(self._sum(index, own, columns))
            values = np.concatenate(pieces)
            if self.lengths and self.lengths[0] == 0:
                values *= self._gains[rows.start : rows.stop, None]
            elif self.lengths:
                values *= self._gains[columns.start : columns.stop]
        return _narrowed(values.astype(np.float32), self.dtype)

    @cached_property
    def _matrices(self) -> tuple[Weight, ...]:
        return unstack(self.base) if len(self.base.shape) == 3 else (self.base,)

    def _sum(self, index: int, rows: range, columns: range) -> Wide:
        values = _read(self._matrices[index], rows, columns)
        if self.new_rows:
            places, new = np.array(self.new_rows[0]), self.new_rows[1]
            inside = (places >= rows.start) & (places < rows.stop)
            if inside.any():
                replacements = _read(new, range(len(places)), columns)
                values[places[inside] - rows.start] = replacements[inside]
        if self.product:
            (left, right), first = self.product, index * self.base.shape[-2]
            rank = left.shape[1]
            own = _read(left, range(first + rows.start, first + rows.stop), range(rank))
            values += own @ _read(right, range(index * rank, (index + 1) * rank), columns)
        return values

    @cached_property
    def _gains(self) -> Wide:
        """It takes a pass over the whole matrix, since a rank may hold only part of a row."""
        assert self.lengths is not None
        axis, wanted = self.lengths
        squares = [
            np.square(self._sum(0, range(at, at + strip.shape[0]), range(self.columns))).sum(
                1 - axis
            )
            for at, strip in self.base.strips()
        ]
        total = np.sum(squares, 0) if axis else np.concatenate(squares)
        gains: Wide = wanted.read_float32() / np.sqrt(np.where(total > 0, total, 1))
        return gains

    def encoding_of(self, columns: range, width: int) -> Encoding | None:
        return None

    def quantized(self, rows: range, columns: range, group: int) -> Quantized:
        raise ValueError(f"{self.base.name} is merged with an adapter, and so has only floats")

    def band(self, rows: range, columns: range) -> Merged:
        return self

    def extents(self, rows: range) -> tuple[Extent, ...]:
        """None, since the adapter's values are in memory. So nothing of it is cached on disk."""
        return ()


def is_merged(weight: Weight) -> bool:
    """Whether its values differ from those in its files."""
    return isinstance(weight._stored.source, Merged)


def _read(matrix: Weight, rows: range, columns: range) -> Wide:
    return cut(cut(matrix, 0, rows), 1, columns).read_float32().astype(np.float64)


def _narrowed(values: NDArray[np.float32], dtype: DType) -> NDArray[Any]:
    if dtype != "bfloat16":
        return values.astype(STORAGE[dtype], copy=False)
    bits = values.view(np.uint32)
    to_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(values), 0x7FC0, to_even).astype(np.uint16)
