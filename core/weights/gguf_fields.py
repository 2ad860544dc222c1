"""The fields of GGUF's blocks: float16 scales, and integers that share bytes."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[Any]
"""uint8, [blocks, bytes per block]."""


def half(blocks: Bytes, at: int, groups: int = 1) -> NDArray[np.float16]:
    return blocks[:, at : at + 2].view("<f2").repeat(groups, axis=1)


def signed(values: Bytes, zero: int = 0) -> NDArray[np.int8]:
    integers: NDArray[np.int8] = values.view(np.int8) - np.int8(zero)
    return integers


def fields(packed: Bytes, bits: int, run: int) -> Bytes:
    """Unpack bit fields. Each `run` bytes hold `run` values in their low bits, the next above."""
    runs = packed.reshape(len(packed), -1, run)
    planes = [runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return np.concatenate(planes, axis=2).reshape(len(packed), -1)


def word_fields(words: NDArray[Any], bits: int) -> NDArray[Any]:
    """The four lowest bit fields of each word, in turn."""
    planes = [words >> shift & (1 << bits) - 1 for shift in range(0, 4 * bits, bits)]
    return np.stack(planes, axis=2).reshape(len(words), -1)
