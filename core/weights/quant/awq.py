"""AWQ's GEMM layout: `qweight` is [inputs, outputs / 8], with 8 outputs shuffled in each word."""

from __future__ import annotations

from core.weights.dtypes import STORAGE
from core.weights.quant.fields import Floats, PackedRows
from core.weights.quant.in_files import in_files
from core.weights.quant.module import Module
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
