"""AWQ's GEMM layout: `qweight` is [inputs, outputs / 8], with 8 outputs shuffled in each word."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from core.weights.dtypes import STORAGE, to_float32
from core.weights.quant.base import QuantizedMatrix
from core.weights.quant.fields import Floats, PackedRows
from core.weights.quant.in_files import in_files
from core.weights.quant.module import Module
from core.weights.quantized import Encoding, Quantized
from core.weights.stored import Stored

PLACES = 0, 4, 1, 5, 2, 6, 3, 7


def awq(module: Module) -> Stored:
    columns, words = module.shape("qweight", 2)
    groups, rows = module.shape("scales", 2)[0], 8 * words
    scheme = module.scheme("int", 4, (rows, columns), (rows, groups))
    scales = Floats(module.take("scales", STORAGE, groups, rows).transposed())
    integers, zeros = (
        PackedRows(module.take(suffix, ["int32"], count, words).transposed(), 4, PLACES)
        for suffix, count in [("qweight", columns), ("qzeros", groups)]
    )
    return in_files("AWQ", scheme, (rows, columns), integers, scales, zeros)


@dataclass(frozen=True)
class _Divided(QuantizedMatrix):
    """A matrix with a divisor for each column. No encoding has those, so it is read as floats."""

    matrix: QuantizedMatrix
    divisors: bytes = field(repr=False)

    def read(self, rows: range, columns: range) -> Quantized:
        return self.matrix.read(rows, columns)

    def encoding_of(self, columns: range, width: int) -> Encoding | None:
        return None

    def band(self, rows: range, columns: range) -> QuantizedMatrix:
        return replace(self, matrix=self.matrix.band(rows, columns))

    def values(self, rows: range, columns: range) -> NDArray[np.float32]:
        divisors = np.frombuffer(self.divisors, np.float32)[columns.start : columns.stop]
        return super().values(rows, columns) / divisors


def after_scaled_activation(module: Module, weights: dict[str, Stored]) -> dict[str, Stored]:
    """AutoAWQ may divide an MLP's activation by `scales`. The next matrix takes that over."""
    (inner,), mlp = module.shape("scales", 1), module.stem[:-1].rpartition(".")[0] + "."
    readers = [
        (name, stored.source)
        for name, stored in weights.items()
        if name.startswith(mlp) and isinstance(stored.source, QuantizedMatrix)
        if stored.source.columns == inner
    ]
    if len(readers) != 1:
        raise module.error("has scales, but it is not clear which matrix they are for")
    dtype, ((name, matrix),) = module["scales"].dtype, readers
    divisors = to_float32(module.values("scales", STORAGE, inner), dtype).tobytes()
    return {name: replace(weights[name], source=_Divided(matrix.encoding, inner, matrix, divisors))}
