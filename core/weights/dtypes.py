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

ELEMENTS: dict[str, np.dtype[Any]] = STORAGE | {
    **{name: np.dtype(name).newbyteorder("<") for name in ("int8", "uint8", "int32", "int64")},
    **dict.fromkeys(["float8_e4m3fn", "float8_e8m0fnu"], np.dtype("u1")),
}
"""Also the types that quantised formats are made of."""


def itemsize(dtype: DType) -> int:
    return STORAGE[dtype].itemsize


def to_float32(values: NDArray[Any], dtype: str) -> NDArray[np.float32]:
    if dtype == "bfloat16":
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32, copy=False)
