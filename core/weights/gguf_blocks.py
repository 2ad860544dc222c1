"""Reading part of a GGUF matrix, which may be quantised in blocks, or permuted."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from io import BufferedReader
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from core.weights.digests import PIECE, Extent
from core.weights.gguf_formats import ENCODINGS, UNPACK
from core.weights.quantized import Encoding, Quantized, each_field

FLOATS = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


class Shuffle(NamedTuple):
    """A permutation by llama.cpp's converter, which transposes grids of rows or of columns.

    From `start` on, each [outer, inner, run] of the model lies in the file as [inner, outer, run].
    """

    outer: int
    inner: int
    run: int = 1
    start: int = 0

    def places(self, wanted: range) -> NDArray[np.intp]:
        """Where the file holds each of these."""
        indices = np.arange(wanted.start, wanted.stop)
        runs, within = np.divmod(indices - self.start, self.run)
        grid, cell = np.divmod(runs, self.outer * self.inner)
        outer, inner = np.divmod(cell, self.inner)
        moved = ((grid * self.inner + inner) * self.outer + outer) * self.run + within
        return np.where(indices < self.start, indices, self.start + moved)


@dataclass(frozen=True)
class Blocks:
    """A matrix of a GGUF file, as a `Source`."""

    path: Path
    offset: int
    kind: str
    """GGUF's name for the format."""
    block_size: int
    block_bytes: int
    columns: int
    row_shuffle: Shuffle | None = None
    column_shuffle: Shuffle | None = None

    @property
    def bits_per_weight(self) -> float | None:
        return None if self.kind in FLOATS else 8 * self.block_bytes / self.block_size

    def encoding_of(self, columns: range, width: int) -> Encoding | None:
        """None for floats, for formats with no unpacker, and if a cut or shuffle splits groups."""
        encoding, shuffle = ENCODINGS.get(self.kind), self.column_shuffle
        if encoding is None or math.gcd(columns.start, columns.stop, width) % encoding.group:
            return None
        if shuffle is None:
            return encoding
        together = math.gcd(shuffle.run, shuffle.start)
        if together % encoding.group:
            return None
        return replace(encoding, regrouped=together % self.block_size != 0)

    def values(self, rows: range, columns: range) -> NDArray[Any]:
        """Floats as they are stored, and anything else as float32."""
        blocks, skipped = self._read(rows, columns)
        flat = blocks.reshape(len(rows), -1)
        if self.kind in FLOATS:
            values = flat.view(FLOATS[self.kind])
        else:
            import gguf

            values = gguf.dequantize(flat, gguf.GGMLQuantizationType[self.kind])
        return self._wanted(values, columns, skipped)

    def quantized(self, rows: range, columns: range, group: int) -> Quantized:
        """`columns` must be whole groups, which need not be whole blocks."""
        encoding = ENCODINGS[self.kind]
        if not rows or not columns:  # The shard is all padding: return empty fields.
            numbers = UNPACK[encoding](np.zeros((1, self.block_bytes), np.uint8))
            return _first_row_scales(each_field(numbers, group, lambda field, _: field[:0, :0]), 0)
        blocks, skipped = self._read(rows, columns)
        numbers = each_field(
            UNPACK[encoding](blocks.reshape(-1, self.block_bytes)),
            group,
            lambda field, n: self._wanted(field.reshape(len(rows), -1), columns, skipped, n),
        )
        return _first_row_scales(numbers, len(rows))

    def band(self, rows: range, columns: range) -> Blocks:
        return self

    def extents(self, rows: range) -> tuple[Extent]:
        size = self.columns // self.block_size * self.block_bytes
        span = _span(rows, self.row_shuffle)
        return (Extent(self.path, self.offset + span.start * size, len(span) * size),)

    def _read(self, rows: range, columns: range) -> tuple[NDArray[np.uint8], int]:
        """The [rows, blocks, bytes] that cover `columns`, and the file's column of the first."""
        span, whole = _span(columns, self.column_shuffle), self.columns // self.block_size
        first, last = span.start // self.block_size, -(-span.stop // self.block_size)
        count = len(_span(rows, self.row_shuffle))
        blocks = np.empty((count, last - first, self.block_bytes), np.uint8)
        with self.path.open("rb") as file:
            file.seek(self.extents(rows)[0].start)
            if last - first == whole:
                self._fill(file, blocks)
            else:  # The other columns pass through a buffer that stays in the processor's cache.
                step = max(1, PIECE // (whole * self.block_bytes))
                buffer = np.empty((step, whole, self.block_bytes), np.uint8)
                for start in range(0, count, step):
                    self._fill(file, piece := buffer[: count - start])
                    blocks[start : start + step] = piece[:, first:last]
        if self.row_shuffle:
            places = self.row_shuffle.places(rows)
            blocks = blocks[places - places.min()]
        return blocks, first * self.block_size

    def _fill(self, file: BufferedReader, blocks: NDArray[np.uint8]) -> None:
        if file.readinto(blocks.reshape(-1).data) < blocks.size:
            raise ValueError(f"{self.path} ends inside a tensor; download it again")

    def _wanted(
        self, field: NDArray[Any], columns: range, skipped: int, n: int = 1
    ) -> NDArray[Any]:
        """`columns` of what `_read` gave, once decoded to a field with one entry for each `n`."""
        if self.column_shuffle:
            return field.take((self.column_shuffle.places(columns)[::n] - skipped) // n, axis=1)
        return field[:, (columns.start - skipped) // n : (columns.stop - skipped) // n]


def _first_row_scales(numbers: Quantized, rows: int) -> Quantized:
    """An unpacker gives one for each block, and they are all alike."""
    scales = numbers.row_scales
    return numbers if scales is None else numbers._replace(row_scales=scales[:rows])


def _span(wanted: range, shuffle: Shuffle | None) -> range:
    """The shortest range of the file's rows or columns that holds all of these."""
    if shuffle is None or not wanted:
        return wanted
    places = shuffle.places(wanted)
    return range(int(places.min()), int(places.max()) + 1)
