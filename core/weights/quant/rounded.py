"""Quantising at load, for `quantization="int8"` and `"int4"`: rounding to the nearest integer."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from core.weights.progress import uncounted
from core.weights.quant.base import MIN_GROUP, QuantizedMatrix
from core.weights.quantized import Encoding, Quantized
from core.weights.weight import Weight, cut

GROUPS = {8: 128, 4: 32}


@dataclass(frozen=True)
class Rounded(QuantizedMatrix):
    """Each group is rounded alone, so a matrix has the same values however it is cut."""

    weight: Weight

    def read(self, rows: range, columns: range) -> Quantized:
        with uncounted():
            values = cut(cut(self.weight, 0, rows), 1, columns).read_float32()
        groups = values.reshape(len(rows), -1, self.encoding.group)
        top = 1 << self.encoding.bits - 1
        low, high = groups.min(-1, initial=0), groups.max(-1, initial=0)
        if self.encoding.has_zeros:
            scales = _up_to_bfloat16((high - low) / (2 * top - 1))
        else:
            scales = _up_to_bfloat16(np.maximum(high, -low) / (top - 1))
        # A weight that is not finite makes its scale so, which is all that the group then needs.
        with np.errstate(invalid="ignore"):
            steps = np.where(scales > 0, scales, 1)
            integers, zeros = np.rint(groups / steps[..., None]), None
            if self.encoding.has_zeros:
                zeros = (-top - np.rint(low / steps)).astype(np.int8)
                integers += zeros[..., None]
            clipped = integers.clip(-top, top - 1).astype(np.int8)
        return Quantized(clipped.reshape(values.shape), scales, zeros=zeros)


def _up_to_bfloat16(sizes: NDArray[np.float32]) -> NDArray[np.float32]:
    up = (sizes.view(np.uint32) + np.uint32(0xFFFF) & np.uint32(0xFFFF0000)).view(np.float32)
    return np.where(np.isfinite(sizes), up, sizes)


def rounded(weight: Weight, bits: int) -> Weight:
    """`weight` in so many bits. It is returned as it is if its rows make no groups."""
    rows, columns = weight.shape
    if (group := math.gcd(GROUPS[bits], columns)) < MIN_GROUP:
        return weight
    encoding = Encoding(
        f"int{bits}", bits, group, kind="int", has_zeros=bits < 8, scale_dtype="bfloat16"
    )
    return Weight(weight.name, "float32", Rounded(encoding, columns, weight).stored(rows, columns))
