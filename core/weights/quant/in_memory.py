"""A quantised matrix whose numbers are given as arrays, as a test's are."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from core.weights.quant.base import QuantizedMatrix, covering
from core.weights.quantized import Encoding, Quantized
from core.weights.weight import Weight


@dataclass(frozen=True)
class InMemory(QuantizedMatrix):
    fields: tuple[tuple[bytes, str, int] | None, ...] = field(repr=False)
    """The data, dtype and row length of each field of a `Quantized`. Bytes can be hashed."""

    def read(self, rows: range, columns: range) -> Quantized:
        whole = [
            None if f is None else np.frombuffer(f[0], f[1]).reshape(-1, f[2]) for f in self.fields
        ]
        parts = columns, *[covering(columns, self.encoding.group)] * (len(whole) - 2), range(1)
        return Quantized._make(
            None if array is None else array[rows.start : rows.stop, part.start : part.stop].copy()
            for array, part in zip(whole, parts, strict=True)
        )


def quantized_weight(name: str, encoding: Encoding, numbers: Quantized) -> Weight:
    rows, columns = numbers.integers.shape
    fields = tuple(None if f is None else (f.tobytes(), f.dtype.str, f.shape[1]) for f in numbers)
    return Weight(name, "float32", InMemory(encoding, columns, fields).stored(rows, columns))
