"""A convolution whose stride is its size, as the linear layer that it is."""

from __future__ import annotations

import math
from dataclasses import replace

from core.weights.stored import packed_strides
from core.weights.weight import Weight


def flattened(weight: Weight) -> Weight:
    """A tensor of [outputs, ...] as a matrix. It stays a view, unless its axes lie out of order."""
    stored = weight._stored
    shape = stored.shape[0], math.prod(stored.shape[1:])
    if stored.strides != packed_strides(stored.shape):
        return Weight.holding(weight.name, weight.read().reshape(shape), weight.dtype)
    return replace(weight, _stored=replace(stored, shape=shape, strides=packed_strides(shape)))
