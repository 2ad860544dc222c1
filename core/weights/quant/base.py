"""What every quantised checkpoint format shares: cutting a matrix, and dequantising it."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from core.weights.digests import Extent
from core.weights.dtypes import itemsize
from core.weights.quantized import Encoding, Quantized, dequantize, each_field, stored_bits
from core.weights.stored import Stored, packed_strides

MIN_GROUP = 16
"""A cut that leaves smaller groups is read as floats: its scales would outweigh the saving."""


def covering(part: range, size: int) -> range:
    """The indices of the runs of `size` that `part` touches."""
    return range(part.start // size, -(-part.stop // size))


@dataclass(frozen=True)
class QuantizedMatrix(ABC):
    """A `Source` for which a format need only say how to `read` whole groups."""

    encoding: Encoding
    """As in the file. With one scale for a row or for the matrix, the group is `columns`."""
    columns: int

    @abstractmethod
    def read(self, rows: range, columns: range) -> Quantized:
        """`columns` are whole groups, except that the matrix's last one may be short."""

    def band(self, rows: range, columns: range) -> QuantizedMatrix:
        return self

    def extents(self, rows: range) -> tuple[Extent, ...]:
        return ()

    def stored(self, *shape: int) -> Stored:
        """The tensor that it stands for: a matrix, or a stack of them."""
        return Stored(self, 0, "float32", shape, packed_strides(shape))

    @property
    def bits_per_weight(self) -> float:
        encoding = self.encoding
        per_group = 8 * itemsize(encoding.scale_dtype) + encoding.bits * encoding.has_zeros
        return stored_bits(encoding) + per_group / encoding.group

    def encoding_of(self, columns: range, width: int) -> Encoding | None:
        """A cut inside a group makes all groups smaller. Their scales repeat, so it stays exact."""
        group = math.gcd(len(columns), width)
        if self.encoding.group < self.columns:
            group = math.gcd(group, columns.start, self.encoding.group)
        return replace(self.encoding, group=group) if group >= MIN_GROUP else None

    def whole_groups(self, columns: range) -> range:
        size = self.encoding.group
        groups = covering(columns, size)
        return range(groups.start * size, min(groups.stop * size, self.columns))

    def quantized(self, rows: range, columns: range, group: int) -> Quantized:
        size = self.encoding.group
        if not rows or not columns:  # The shard is all padding.
            integers, scales = np.empty((0, 0), np.int8), np.empty((0, 0), np.float32)
            zeros = integers if self.encoding.has_zeros else None
            row_scales = scales if self.encoding.has_row_scales else None
            return Quantized(integers, scales, zeros=zeros, row_scales=row_scales)
        whole = self.whole_groups(columns)
        numbers = self.read(rows, whole)
        start, stop = columns.start - whole.start, columns.stop - whole.start

        def wanted(field: NDArray[Any], n: int) -> NDArray[Any]:
            if field is numbers.integers:
                return field[:, start:stop]
            return field.take(np.arange(start, stop, group) // size, axis=1)

        return each_field(numbers, group, wanted)

    def values(self, rows: range, columns: range) -> NDArray[np.float32]:
        group = math.gcd(self.encoding.group, columns.start, columns.stop)
        return dequantize(self.quantized(rows, columns, group), replace(self.encoding, group=group))
