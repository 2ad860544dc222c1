"""The layout in which a torch worker holds a quantised matrix, and packing weights into it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from core.plugin import Encoding, Quantized, Weight
from core.weights.quantized import stored_bits

SHARED_COLUMNS = 256
"""In GGUF's formats with factors, so many columns share a scale and a minimum."""


@dataclass(eq=False)  # Not frozen, or older versions of dynamo could not make one.
class Packed:
    """A quantised [rows, columns] matrix on the device. A stack has a first axis more.

    A value is `number * (scale * factor * row_scale) + minimum * minimum_factor`, in float32,
    without the fields that are None. The number is `levels[code]` if there are levels, the e4m3
    number with the code's bits for the kind "fp8", and otherwise `code - zero`.

    Every tensor is contiguous. One with n entries a row has one for each `columns // n` columns.
    """

    encoding: Encoding
    columns: int
    codes: Tensor
    """uint8. Codes of 8 bits take a byte each. Of any others these are the low 4 bits: with n bytes
    a row, byte j has column j in its low half and column n + j in its high half.
    """
    scales: Tensor
    """In `encoding.scale_dtype`. No code stands for NaN: its group has a scale of NaN instead."""
    high_bits: Tensor | None = None
    """uint8. The 1 or 2 further bits of codes of 5 or 6. With n bytes a row, byte j has columns j,
    n + j, 2n + j and so on, from its lowest bits up.
    """
    zeros: Tensor | None = None
    """uint8. Without them, every group's is `zero`."""
    minimums: Tensor | None = None
    factors: Tensor | None = None
    minimum_factors: Tensor | None = None
    row_scales: Tensor | None = None
    levels: Tensor | None = None
    """`encoding.levels` as float32, padded with zeros to 16, the same for all rows."""
    zero: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-1], self.columns)

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: x for name, x in vars(self).items() if isinstance(x, Tensor)}

    def map(self, change: Callable[[Tensor], Tensor]) -> Packed:
        """A copy, with `change` applied to each tensor that has rows."""
        fields: dict[str, Any] = {n: change(x) for n, x in self.tensors.items() if n != "levels"}
        return replace(self, **fields)

    def to(self, device: str) -> Packed:
        fields: dict[str, Any] = {name: x.to(device) for name, x in self.tensors.items()}
        return replace(self, **fields)


def pack(weights: Sequence[Weight], stack: bool = False) -> Packed:
    """Join or stack weights of one encoding, strip by strip: no more than a strip is unpacked."""
    encoding, columns = weights[0].encoding, weights[0].shape[1]
    if encoding is None or any(weight.encoding != encoding for weight in weights):
        raise ValueError(f"Only weights of one encoding can be packed together, not {weights}")
    rows, done = sum(weight.shape[0] for weight in weights), 0
    fields: dict[str, Any] = {}
    for weight in weights:
        for start, strip in weight.strips():
            for name, part in _fields(strip.read_quantized(), encoding).items():
                if name not in fields:
                    fields[name] = torch.empty((rows, part.shape[1]), dtype=part.dtype)
                fields[name][done + start : done + start + len(part)] = part
        done += weight.shape[0]
    if encoding.has_factors and columns % SHARED_COLUMNS == 0:
        for name in fields.keys() & {"scales", "minimums"}:
            fields[name] = _without_repeats(fields[name], SHARED_COLUMNS // encoding.group)
    if stack:
        fields = {name: x.view(len(weights), -1, x.shape[1]) for name, x in fields.items()}
    if encoding.levels:
        unused = (0,) * (16 - len(encoding.levels))
        fields["levels"] = torch.tensor(encoding.levels + unused, dtype=torch.float32)
    return Packed(encoding, columns, zero=_zero(encoding), **fields)


def _zero(encoding: Encoding) -> int:
    """What is added to signed integers, to make codes of them."""
    is_signed = not (encoding.has_minimums or encoding.levels or encoding.kind == "fp8")
    return 1 << encoding.bits - 1 if is_signed else 0


def _fields(numbers: Quantized, encoding: Encoding) -> dict[str, Tensor]:
    arrays, zero = numbers._asdict(), np.uint8(_zero(encoding))
    codes, bits = arrays.pop("integers").view(np.uint8) + zero, stored_bits(encoding)
    if encoding.levels:
        codes = _indices(encoding.levels).take(codes)
    if encoding.kind == "fp8" and (is_nan := codes & 127 == 127).any():
        spoiled = is_nan.reshape(*numbers.scales.shape, -1).any(-1)
        arrays["scales"] = np.where(spoiled, np.float32("nan"), numbers.scales)
    if numbers.zeros is not None:
        arrays["zeros"] = numbers.zeros.view(np.uint8) + zero
    arrays["codes"] = codes if bits == 8 else _in_bytes(codes & 15, 4)
    if 4 < bits < 8:
        arrays["high_bits"] = _in_bytes(codes >> 4, bits - 4)
    fields = {name: torch.from_numpy(x) for name, x in arrays.items() if x is not None}
    return fields | {"scales": fields["scales"].to(getattr(torch, encoding.scale_dtype))}


@functools.cache
def _indices(levels: tuple[int, ...]) -> NDArray[np.uint8]:
    """By the byte of an integer, its first place among `levels`."""
    table = np.zeros(256, np.uint8)
    for level in levels:
        table[level % 256] = levels.index(level)
    return table


def _in_bytes(values: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    """Distant columns share a byte, so that unpacking joins long runs and interleaves nothing."""
    count = -(-values.shape[1] * bits // 8)
    packed = values[:, :count].copy()
    for place in range(1, 8 // bits):
        run = values[:, place * count : (place + 1) * count]
        packed[:, : run.shape[1]] |= run * np.uint8(1 << place * bits)
    return packed


def _without_repeats(values: Tensor, times: int) -> Tensor:
    """A cut or a shuffle may break up the blocks of a file, so the values themselves decide."""
    runs = values.view(len(values), -1, times)
    return runs[..., 0].contiguous() if (runs == runs[..., :1]).all() else values
