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
        down, across = self.held.strides
        steps = (divmod(stride, self.columns) for stride in strides)
        return np.lib.stride_tricks.as_strided(
            self.part(offset, shape, strides).held,
            shape,
            [rows * down + columns * across for rows, columns in steps],
            writeable=False,
        )

    def part(self, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> InMemory:
        """Only the rows and columns that a view covers."""
        if 0 in shape:
            return replace(self, held=self.held[:0, :0])
        corner = divmod(offset // self.held.itemsize, self.columns)
        top, left = corner[0] - self.corner[0], corner[1] - self.corner[1]
        steps = [(n - 1, *divmod(s, self.columns)) for n, s in zip(shape, strides, strict=True)]
        height = 1 + sum(count * rows for count, rows, _ in steps)
        width = 1 + sum(count * columns for count, _, columns in steps)
        held = self.held[top : top + height, left : left + width]
        assert held.shape == (height, width), "The view reaches beyond what is held"
        return replace(self, held=held, corner=corner)
