"""Copying a caller's tensor, and checking its values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from core.utils import pages
from core.weights.dtypes import STORAGE, DType, to_float32
from core.weights.stored import Stored

Copy = tuple[NDArray[Any], DType]
TorchCopier = Callable[[str, Any], Copy]
"""Copies a named torch tensor of floats to the host. The loader does not import torch."""

PIECE = 1 << 17
"""Elements checked at once, which stay in the processor's cache between the two passes."""
BEYOND_FLOAT16 = 65520.0
"""The least value that rounds to infinity."""


def shape_of(name: str, tensor: Any) -> tuple[int, ...]:
    if not isinstance(tensor, np.ndarray) and not hasattr(tensor, "is_floating_point"):
        raise ValueError(
            f"{name} is a {type(tensor).__name__}; give a torch tensor or a numpy array"
        )
    return tuple(tensor.shape)


def snapshot(name: str, tensor: Any, copy_torch: TorchCopier, precision: str) -> Stored:
    """A copy that is finite, and stays so in `precision`, the dtype that the model runs in."""
    is_array = isinstance(tensor, np.ndarray)
    if not (tensor.dtype.kind == "f" if is_array else tensor.is_floating_point()):
        raise ValueError(f"{name} has the dtype {tensor.dtype}; give floats")
    values, dtype = _copy_array(tensor) if is_array else copy_torch(name, tensor)
    largest = _largest(values, dtype)
    if not np.isfinite(largest):
        raise ValueError(f"{name} holds NaN or infinity; check whether training has diverged")
    if precision == "float16" and largest >= BEYOND_FLOAT16:
        raise ValueError(
            f'{name} holds {largest:g}, which overflows float16; load with dtype="bfloat16"'
        )
    return Stored.holding(values, dtype)


def _copy_array(values: NDArray[Any]) -> Copy:
    dtype: DType = "float16" if values.dtype.itemsize == 2 else "float32"
    copy = pages.empty(values.shape, STORAGE[dtype])
    with np.errstate(over="ignore"):
        copy[...] = values
    return copy, dtype


def _largest(values: NDArray[Any], dtype: DType) -> float:
    """The largest magnitude, or NaN. Floats of one sign are ordered as their bits are."""
    size = values.itemsize
    flat, magnitude, top = values.reshape(-1), (1 << 8 * size - 1) - 1, 0
    for start in range(0, len(flat), PIECE):
        piece = flat[start : start + PIECE]
        top = max(top, int(piece.view(f"<i{size}").max()))
        top = max(top, int(piece.view(f"<u{size}").max()) & magnitude)
    return float(to_float32(np.array([top], f"<u{size}").view(values.dtype), dtype)[0])
