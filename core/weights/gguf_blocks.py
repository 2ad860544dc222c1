"""Reading part of a GGUF matrix, whose rows may be quantised in blocks, or permuted."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from core.weights.quantized import ENCODINGS, UNPACK, Quantized, each_field

FLOATS = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


@dataclass(frozen=True)
class Blocks:
    """A matrix of a GGUF file. A stack of matrices counts as one tall one."""

    path: Path
    offset: int
    kind: str
    """GGUF's name for the format."""
    block_size: int
    block_bytes: int
    columns: int
    paired_head: int = 0
    """If set, the two halves of each head of so many rows are interleaved in the file."""

    def values(self, rows: range, columns: range) -> NDArray[Any]:
        """Floats as they are stored, and anything else as float32."""
        blocks, skipped = self._read(rows, columns)
        flat = blocks.reshape(len(rows), -1)
        if self.kind in FLOATS:
            return flat.view(FLOATS[self.kind])
        import gguf

        values = gguf.dequantize(flat, gguf.GGMLQuantizationType[self.kind])
        return values[:, skipped : skipped + len(columns)]

    def quantized(self, rows: range, columns: range) -> Quantized:
        """`columns` must be whole groups, which need not be whole blocks."""
        encoding = ENCODINGS[self.kind]
        if not rows or not columns:  # The shard is all padding: return empty fields.
            numbers = UNPACK[encoding](np.zeros((1, self.block_bytes), np.uint8))
            return each_field(numbers, encoding.group, lambda field, _: field[:0, :0])
        blocks, skipped = self._read(rows, columns)

        def wanted(field: NDArray[Any], group: int) -> NDArray[Any]:
            part = slice(skipped // group, (skipped + len(columns)) // group)
            return field.reshape(len(rows), -1)[:, part]

        numbers = UNPACK[encoding](blocks.reshape(-1, self.block_bytes))
        return each_field(numbers, encoding.group, wanted)

    def _read(self, rows: range, columns: range) -> tuple[NDArray[np.uint8], int]:
        """The [rows, blocks, bytes] that cover `columns`, and how many leading columns to skip."""
        head = self.paired_head or 1
        start, stop = rows.start // head * head, -(-rows.stop // head) * head
        data = np.empty((stop - start, self.columns // self.block_size, self.block_bytes), np.uint8)
        with self.path.open("rb") as file:
            file.seek(self.offset + start * data[0].nbytes)
            if file.readinto(data.data) < data.nbytes:
                raise ValueError(f"{self.path} ends inside a tensor; download it again")
        if self.paired_head:
            data = unpair(data, head)
        first, skipped = divmod(columns.start, self.block_size)
        last = -(-columns.stop // self.block_size)
        return np.ascontiguousarray(data[rows.start - start :][: len(rows), first:last]), skipped


def unpair(rows: NDArray[Any], head: int) -> NDArray[Any]:
    """Undo llama.cpp's permutation of Q and K: from interleaved RoPE pairs to two half heads."""
    return rows.reshape(len(rows) // head, head // 2, 2, -1).swapaxes(1, 2).reshape(rows.shape)
