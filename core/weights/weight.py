"""Lazy weight loading. A `Weight` is a view of a file, read when a worker asks for its values."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from core.version import __version__
from core.weights.digests import Extent, covering_digests, stamp
from core.weights.dtypes import STORAGE, DType, itemsize, to_float32
from core.weights.in_memory import InMemory, Zeros
from core.weights.progress import count_read
from core.weights.quantized import Encoding, Quantized, each_field
from core.weights.stored import Source, Stored, packed_strides

STRIP_ELEMENTS = 1 << 20
STRIPS_IN_BAND = 16
"""A transposed matrix is read this many strips at a time, since each column takes a read."""


@dataclass(frozen=True, repr=False)
class Weight:
    """A vector or a matrix of a model. Equal weights are the same bytes: store them once."""

    name: str
    dtype: DType
    _stored: Stored
    _padded: tuple[int, ...] | None = None
    """The shape, if it is padded with zeros beyond what is stored."""
    _order: tuple[int, bytes] | None = None
    """If set, an axis, and as int32 the stored rows (0) or columns (1) that it has, in order."""
    _as_floats: bool = False
    """Whether its encoding is hidden, from a worker that does not know the kind."""

    @classmethod
    def from_array(cls, name: str, values: NDArray[Any]) -> Weight:
        """A float32 copy, equal to any other of the same name and values."""
        return cls(name, "float32", Stored.from_array(values))

    @classmethod
    def holding(cls, name: str, values: NDArray[Any], dtype: DType = "float32") -> Weight:
        """The array itself, which nobody may change afterwards; bfloat16 comes as uint16 bits.

        It is equal only to itself, in any process, so comparing it reads none of its values.
        """
        return cls(name, dtype, Stored.holding(values, dtype))

    @classmethod
    def zeros(cls, name: str, shape: tuple[int, ...], dtype: DType = "float32") -> Weight:
        """Takes no memory until it is read. Zeros of different names are different weights."""
        return cls(name, dtype, Stored(Zeros(), 0, dtype, shape, packed_strides(shape)))

    @property
    def shape(self) -> tuple[int, ...]:
        return self._padded or self._unpadded

    @property
    def _unpadded(self) -> tuple[int, ...]:
        if self._order is None:
            return self._stored.shape
        return _resized(self._stored.shape, self._order[0], len(_indices(self._order[1])))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def encoding(self) -> Encoding | None:
        """The quantisation format, if `read_quantized` works."""
        source = self._source
        if source is None or self._as_floats or self._stored.strides != (source.columns, 1):
            return None
        if self._order and self._order[0] == 1:
            return None
        return source.encoding_of(self._window(source)[1], self.shape[1])

    @property
    def _source(self) -> Source | None:
        source = self._stored.source
        return None if isinstance(source, Path | bytes | InMemory | Zeros) else source

    @property
    def fingerprint(self) -> str | None:
        """A disk cache key that changes with the file and core's version. None if it is in no file.

        It reads all of the weight's bytes, with the GIL released.
        """
        return fingerprints([self])[self]

    @property
    def _extents(self) -> tuple[Extent, ...]:
        stored = self._stored
        if source := self._source:  # Whole rows, even for a shard or a transpose.
            return source.extents(self._window(source)[0] if len(self.shape) == 2 else range(1))
        if not isinstance(stored.source, Path):
            return ()
        return (Extent(stored.source, stored.offset, stored.span * itemsize(self.dtype)),)

    def __repr__(self) -> str:
        return f"Weight({self.name!r}, {self.dtype}, {self.shape})"

    def transposed(self) -> Weight:
        stored = self._stored
        stored = replace(stored, shape=stored.shape[::-1], strides=stored.strides[::-1])
        order = self._order and (len(self.shape) - 1 - self._order[0], self._order[1])
        padded = self._padded and self._padded[::-1]
        return replace(self, _stored=stored, _padded=padded, _order=order)

    def rows(self, start: int, stop: int) -> Weight:
        return cut(self, 0, range(start, min(stop, self.shape[0])))

    def take(self, rows: Iterable[int]) -> Weight:
        """These rows, in this order: for example one projection's, out of heads of several."""
        wanted = np.fromiter(rows, np.int32)
        if not len(wanted) or wanted.min() < 0 or wanted.max() >= self._unpadded[0]:
            raise IndexError(f"{self} lacks some of the rows that are wanted of it")
        if self._order and self._order[0] == 1:
            raise ValueError(f"{self} cannot have both its rows and its columns reordered")
        stored = _indices(self._order[1])[wanted] if self._order else wanted
        return _padded_to(_reordered(self, 0, stored), (len(wanted), *self.shape[1:]))

    def read(self) -> NDArray[Any]:
        """The values in `dtype`, in a fresh C-ordered array; bfloat16 comes as uint16 bits."""
        values = self._read_stored()
        count_read(self.size)
        return _pad(self._in_order(values), self.shape)

    def view(self) -> NDArray[Any]:
        """Like `read`, but not to be written to: an array that is held in memory is not copied."""
        stored = self._stored
        if isinstance(stored.source, InMemory) and not (self._order or self._padded):
            values = stored.source.view(stored.offset, stored.shape, stored.strides)
            if values.flags.c_contiguous:
                count_read(self.size)
                return values
        return self.read()

    def read_quantized(self) -> Quantized:
        """The integers and scales, not dequantised, in fresh C-ordered arrays. See `encoding`."""
        source, encoding, (rows, columns) = self._source, self.encoding, self.shape
        if encoding is None or source is None:
            raise ValueError(f"{self.name} has no encoding; use read()")
        numbers = source.quantized(*self._window(source), encoding.group)
        count_read(self.size)

        def fitted(field: NDArray[Any], n: int) -> NDArray[Any]:
            return _pad(self._in_order(field) if field.size else field, (rows, columns // n))

        if numbers.row_scales is not None:
            numbers = numbers._replace(row_scales=fitted(numbers.row_scales, columns))
        return each_field(numbers, encoding.group, fitted)

    def _in_order(self, values: NDArray[Any]) -> NDArray[Any]:
        return values.take(_indices(self._order[1]), self._order[0]) if self._order else values

    def _window(self, source: Source) -> tuple[range, range]:
        """The rows and columns of the source matrix that this weight covers."""
        stored = self._stored
        row, column = divmod(stored.offset // itemsize(self.dtype), source.columns)
        rows, columns = stored.shape[:: 1 if stored.strides[1] == 1 else -1]
        return range(row, row + rows), range(column, column + columns)

    def _read_stored(self) -> NDArray[Any]:
        stored, source = self._stored, self._source
        if source is None or not stored.span:
            return stored.read(STORAGE[self.dtype], self.name)
        values = source.values(*self._window(source))
        return values if stored.strides[1] == 1 else values.T

    def read_float32(self) -> NDArray[np.float32]:
        return to_float32(self.read(), self.dtype)

    def strips(self) -> Iterator[tuple[int, Weight]]:
        """(first row, rows) in pieces of a few megabytes; all but the last have 64n rows."""
        step = max(1, STRIP_ELEMENTS // math.prod(self.shape[1:]) // 64) * 64
        in_bands = self._stored.is_transposed and isinstance(self._stored.source, Path)
        for first in range(0, self.shape[0], step * STRIPS_IN_BAND):
            band = self.rows(first, first + step * STRIPS_IN_BAND)
            if in_bands and band.shape[0] > step:
                band = band._in_memory()
            elif (source := band._source) and len(self.shape) == 2 and band.shape[0] > step:
                held = source.band(*band._window(source))
                band = replace(band, _stored=replace(band._stored, source=held))
            for start in range(0, band.shape[0], step):
                yield first + start, band.rows(start, start + step)

    def _in_memory(self) -> Weight:
        """The same transposed matrix, in the order that it has in its file."""
        shape, data = self._stored.shape, self._read_stored().tobytes("F")
        return replace(self, _stored=Stored(data, 0, self.dtype, shape, (1, shape[0])))


def fingerprints(weights: Iterable[Weight], threads: int = 1) -> dict[Weight, str | None]:
    """Keys like `Weight.fingerprint`, which read only once the bytes that views have in common."""
    extents = {weight: weight._extents for weight in weights}
    digests = covering_digests(itertools.chain(*extents.values()), threads)

    def key(weight: Weight) -> str:
        files = [(stamp(extent.path), digests[extent]) for extent in extents[weight]]
        stored = weight._stored
        if isinstance(stored.source, Path):  # Every link to a file shares that file's keys.
            stored = replace(stored, source=Path())
        view = stored, weight._padded, weight._order, weight._as_floats
        return repr((__version__, files, weight.dtype, view))

    return {weight: key(weight) if found else None for weight, found in extents.items()}


def _pad(values: NDArray[Any], shape: tuple[int, ...]) -> NDArray[Any]:
    if values.shape == shape:
        return np.ascontiguousarray(values)
    padded = np.zeros(shape, values.dtype)
    padded[tuple(map(slice, values.shape))] = values
    return padded


def quantized_bytes(weight: Weight) -> int | None:
    """The bytes that a weight takes in its quantised format; None if it is stored as floats."""
    bits = weight._source and weight._source.bits_per_weight
    return round(weight.size * bits / 8) if bits else None


def as_floats(weight: Weight) -> Weight:
    """The same values, with no `encoding`."""
    return replace(weight, _as_floats=True)


def cut(weight: Weight, axis: int, part: range) -> Weight:
    """A shard of rows (axis 0) or columns (axis 1), zero-padded beyond the weight's end."""
    if weight._order and weight._order[0] == axis:
        shard = _reordered(weight, axis, _indices(weight._order[1])[part.start : part.stop])
    else:
        shard = _narrowed(weight, axis, part)
    return _padded_to(shard, _resized(weight.shape, axis, len(part)))


def _resized(shape: tuple[int, ...], axis: int, count: int) -> tuple[int, ...]:
    return (*shape[:axis], count, *shape[axis + 1 :])


def _indices(order: bytes) -> NDArray[np.int32]:
    return np.frombuffer(order, np.int32)


def _padded_to(weight: Weight, shape: tuple[int, ...]) -> Weight:
    return replace(weight, _padded=None if shape == weight._unpadded else shape)


def _narrowed(weight: Weight, axis: int, part: range) -> Weight:
    """The view of only those stored rows or columns that lie in `part`."""
    stored = weight._stored
    present = len(range(stored.shape[axis])[part.start : part.stop])
    offset = stored.offset + part.start * stored.strides[axis] * itemsize(weight.dtype)
    shape = _resized(stored.shape, axis, present)
    return replace(weight, _stored=replace(stored, offset=offset, shape=shape))


def _reordered(weight: Weight, axis: int, indices: NDArray[np.int32]) -> Weight:
    """The view of these stored rows or columns. It reads only the range in which they lie."""
    span = range(int(indices.min()), int(indices.max()) + 1) if len(indices) else range(0)
    order = None if np.array_equal(indices, span) else (axis, (indices - span.start).tobytes())
    return replace(_narrowed(weight, axis, span), _order=order)


def squeeze(weight: Weight) -> Weight:
    """A [rows, 1, columns] tensor as a matrix."""
    stored = weight._stored
    stored = replace(stored, shape=stored.shape[::2], strides=stored.strides[::2])
    return replace(weight, _stored=stored)


def unstack(weight: Weight) -> tuple[Weight, ...]:
    """Each entry of the first axis, as a weight of its own."""
    entries = (cut(weight, 0, range(i, i + 1))._stored for i in range(weight.shape[0]))
    return tuple(
        replace(weight, _stored=replace(each, shape=each.shape[1:], strides=each.strides[1:]))
        for each in entries
    )
