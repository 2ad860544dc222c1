"""The precisions that core computes in, and how numpy holds them."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

DType = Literal["float32", "bfloat16", "float16"]

# numpy has no bfloat16, so its bits travel as uint16.
STORAGE: dict[str, np.dtype[Any]] = {
    "float32": np.dtype("<f4"),
    "bfloat16": np.dtype("<u2"),
    "float16": np.dtype("<f2"),
}


def itemsize(dtype: DType) -> int:
    return STORAGE[dtype].itemsize


def to_float32(values: NDArray[Any], dtype: str) -> NDArray[np.float32]:
    if dtype == "bfloat16":
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32, copy=False)
