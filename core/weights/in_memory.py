"""Tensors that lie in no file: values that a program gave, and zeros that wait for such values."""

from __future__ import annotations

import os
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Zeros:
    """Takes no memory. Its views have strides like any other, so different shards are unequal."""


@dataclass(frozen=True)
class InMemory:
    """A C-ordered tensor, or a part of one. It is known by a random key, not by its values.

    Offsets and strides always address the whole tensor, seen as a matrix of `columns` columns. So
    a view stays equal to itself in a process that was sent only the part that the view covers.
    """

    key: bytes
    columns: int
    held: NDArray[Any] = field(compare=False, repr=False)
    corner: tuple[int, int] = field(default=(0, 0), compare=False, repr=False)
    """The row and the column at which `held` starts."""

    @classmethod
    def of(cls, values: NDArray[Any]) -> InMemory:
        columns = max((*values.shape[-1:], 1))
        return cls(os.urandom(16), columns, np.ascontiguousarray(values).reshape(-1, columns))

    def view(self, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> NDArray[Any]:
        """Not a copy. `offset` is in bytes, and `strides` are in elements."""
        rows, columns = self._covered(offset, shape, strides)
        held = self.part(offset, shape, strides).held
        assert held.shape == (len(rows), len(columns)), "The view reaches beyond what is held"
        held = held[:, offset // held.itemsize % self.columns - columns.start :]
        steps = (divmod(stride, self.columns) for stride in strides)
        in_bytes = [down * held.strides[0] + across * held.strides[1] for down, across in steps]
        return np.lib.stride_tricks.as_strided(held, shape, in_bytes, writeable=False)

    def part(self, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> InMemory:
        """Only those of its rows and columns that a view covers."""
        rows, columns = (
            slice(max(each.start - first, 0), max(each.stop - first, 0))
            for each, first in zip(self._covered(offset, shape, strides), self.corner, strict=True)
        )
        corner = self.corner[0] + rows.start, self.corner[1] + columns.start
        return replace(self, held=self.held[rows, columns], corner=corner)

    def _covered(
        self, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> tuple[range, range]:
        if 0 in shape:
            return range(0), range(0)
        top, left = bottom, right = divmod(offset // self.held.itemsize, self.columns)
        for count, stride in zip(shape, strides, strict=True):
            down, across = divmod(stride, self.columns)
            bottom, right = bottom + (count - 1) * down, right + (count - 1) * across
        if right >= self.columns:  # It joins several rows into one, as a flattened kernel does.
            return range(top, bottom + right // self.columns + 1), range(self.columns)
        return range(top, bottom + 1), range(left, right + 1)
