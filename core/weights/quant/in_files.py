"""A quantised matrix, or a stack of them, whose fields are tensors of a checkpoint."""

from __future__ import annotations

from dataclasses import dataclass, replace

from core.weights.digests import Extent
from core.weights.quant.base import QuantizedMatrix, covering
from core.weights.quant.fields import Field, Floats
from core.weights.quant.scheme import Scheme
from core.weights.quantized import FP4_LEVELS, Encoding, Quantized
from core.weights.stored import Stored


@dataclass(frozen=True)
class InFiles(QuantizedMatrix):
    height: int
    """The rows of each matrix. No read reaches across two of a stack."""
    integers: Field
    scales: Field
    zeros: Field | None
    row_scales: Field | None

    def read(self, rows: range, columns: range) -> Quantized:
        place, groups = self._place(rows), covering(columns, self.encoding.group)
        return Quantized(
            self.integers.read(*place, columns),
            self.scales.read(*place, groups),
            zeros=self.zeros.read(*place, groups) if self.zeros else None,
            row_scales=self.row_scales.read(*place, range(1)) if self.row_scales else None,
        )

    def band(self, rows: range, columns: range) -> InFiles:
        if not (self.integers.tensor.is_transposed and rows and columns):
            return self
        band = self.integers.band(*self._place(rows), self.whole_groups(columns))
        return replace(self, integers=band)

    def extents(self, rows: range) -> tuple[Extent, ...]:
        fields = self.integers, self.scales, self.zeros, self.row_scales
        extents = [field.tensor.extent(rows.start // self.height) for field in fields if field]
        return tuple(filter(None, extents)) if all(extents) else ()

    def _place(self, rows: range) -> tuple[int, range]:
        index, first = divmod(rows.start, self.height)
        assert first + len(rows) <= self.height, "A stack is read one matrix at a time"
        return index, range(first, first + len(rows))


def in_files(
    name: str,
    scheme: Scheme,
    shape: tuple[int, ...],
    integers: Field,
    scales: Floats,
    zeros: Field | None = None,
    row_scales: Floats | None = None,
) -> Stored:
    """The tensor of this shape that the fields stand for. `scheme` is as `Module.scheme` gives."""
    is_fp4 = scheme.kind == "fp4"
    encoding = Encoding(
        name,
        bits=5 if is_fp4 else scheme.bits,
        group=scheme.block[1],
        kind=scheme.kind,
        has_zeros=zeros is not None,
        has_row_scales=row_scales is not None,
        scale_dtype=scales.dtype,
        levels=FP4_LEVELS if is_fp4 else (),
    )
    rows, columns = shape[-2:]
    return InFiles(encoding, columns, rows, integers, scales, zeros, row_scales).stored(*shape)
