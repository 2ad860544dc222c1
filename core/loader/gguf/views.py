"""Views of a GGUF file's tensors. None reads a matrix, so a quantised one stays as it is."""

from __future__ import annotations

from dataclasses import replace
from typing import cast

import numpy as np
from numpy.typing import NDArray

from core.weights.dtypes import DType, itemsize
from core.weights.gguf_blocks import FLOATS, Blocks
from core.weights.stored import Stored, packed_strides
from core.weights.weight import Weight


def blocks_of(stored: Stored) -> Blocks:
    return cast(Blocks, stored.source)


def rows(stored: Stored, start: int, count: int) -> Stored:
    offset = stored.offset + start * stored.strides[0] * itemsize(cast(DType, stored.dtype))
    return replace(stored, offset=offset, shape=(count, *stored.shape[1:]))


def entry(stack: Stored, index: int) -> Stored:
    return replace(rows(stack, index, 1), shape=stack.shape[1:], strides=stack.strides[1:])


def unsqueezed(stored: Stored) -> Stored:
    """With an axis of one before its last, where llama.cpp's tools have dropped it."""
    shape = *stored.shape[:-1], 1, stored.shape[-1]
    return replace(stored, shape=shape, strides=packed_strides(shape))


def floats(stored: Stored) -> NDArray[np.float32]:
    """The values of a small tensor whose elements lie in order."""
    width = stored.shape[-1]
    matrix = replace(stored, shape=(stored.span // width, width), strides=(width, 1))
    return Weight("vector", cast(DType, stored.dtype), matrix).read_float32().reshape(stored.shape)


def less_one(gains: Stored) -> Stored:
    """A norm that multiplies by `1 + weight` is stored with the 1 added."""
    return Stored.from_array(floats(gains) - 1)


def simplest(stored: Stored) -> Stored:
    """Floats in their own order are read straight from the file, as any checkpoint's are."""
    blocks = stored.source
    if not isinstance(blocks, Blocks) or blocks.row_shuffle or blocks.column_shuffle:
        return stored
    if blocks.kind in FLOATS:
        return replace(stored, source=blocks.path, offset=blocks.offset + stored.offset)
    return Stored.from_array(floats(stored)) if len(stored.shape) == 1 else stored
