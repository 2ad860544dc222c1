"""The definitions of the ops without a cache. None writes to its inputs."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from core.plugin import (
    AxialRope,
    Embed,
    LayerNorm,
    Op,
    PickGroups,
    RmsNorm,
    Rope,
    Scale,
    ScaleByPosition,
    SoftCap,
)
from core.plugin.step import Ints

Array = NDArray[Any]
"""Always float32, which numpy's annotations lose track of in arithmetic."""
Kernel = Callable[..., Array]

# Abramowitz and Stegun's formula 7.1.26 for erfc, which numpy lacks. It is good to 1.5e-7.
_ERFC_P = 0.3275911
_ERFC_TERMS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


def in_heads(x: Array, size: int) -> Array:
    """[rows, heads, size], even with no rows."""
    return x.reshape(len(x), x.shape[1] // size, size)


def embed(op: Embed, index: Ints, table: Array) -> Array:
    return table[index + op.offset]


def partial_embed(op: Embed, index: Ints, table: Array) -> Array:
    wanted = index + op.offset
    rows = table.take(wanted, axis=0, mode="clip")
    rows[(wanted < 0) | (wanted >= len(table))] = 0
    return rows


def linear(op: Op, x: Array, weight: Array, bias: Array | None) -> Array:
    y: Array = x @ weight.T
    if bias is not None:
        y += bias
    return y


def rms_norm(op: RmsNorm, x: Array, weight: Array) -> Array:
    runs = in_heads(x, len(weight))
    y: Array = runs / np.sqrt(np.square(runs).mean(-1, keepdims=True) + op.eps)
    y *= weight + op.offset
    return y.reshape(x.shape)


def layer_norm(op: LayerNorm, x: Array, weight: Array, bias: Array) -> Array:
    y: Array = x - x.mean(-1, keepdims=True)
    y /= np.sqrt(np.square(y).mean(-1, keepdims=True) + op.eps)
    y *= weight
    y += bias
    return y


def rope(op: Rope, x: Array, positions: Ints) -> Array:
    angles = np.outer(positions.astype(np.float32), np.array(op.frequencies, np.float32))
    return _rotated(x, op.head_size, np.cos(angles) * op.scale, np.sin(angles) * op.scale)


def axial_rope(op: AxialRope, x: Array, coordinates: Array, frequencies: Array) -> Array:
    by_axis = zip(coordinates.T, frequencies.reshape(op.axes, -1), strict=True)
    angles = sum(np.outer(*each) for each in by_axis)
    return _rotated(x, op.head_size, np.cos(angles), np.sin(angles))


def _rotated(x: Array, head_size: int, cos: Array, sin: Array) -> Array:
    heads, n, cos, sin = in_heads(x, head_size), cos.shape[1], cos[:, None], sin[:, None]
    a, b, y = heads[..., :n], heads[..., n : 2 * n], heads.copy()
    y[..., :n] = a * cos - b * sin
    y[..., n : 2 * n] = b * cos + a * sin
    return y.reshape(x.shape)


def sigmoid(op: Op, x: Array) -> Array:
    y: Array = np.exp(-x)
    y += 1
    np.reciprocal(y, out=y)
    return y


def silu(op: Op, x: Array) -> Array:
    y = sigmoid(op, x)
    y *= x
    return y


def gelu(op: Op, x: Array) -> Array:
    t = 1 / (1 + np.abs(x) * (_ERFC_P / math.sqrt(2)))
    y = np.exp(np.square(x) * -0.5)
    series = np.zeros_like(x)
    for term in _ERFC_TERMS:
        series += 0.5 * term
        series *= t
    series *= y  # The normal distribution's tail beyond |x|.
    np.subtract(1, series, out=series, where=x > 0)
    series *= x
    return series


def gelu_tanh(op: Op, x: Array) -> Array:
    y = sigmoid(op, (np.square(x) * 0.044715 + 1) * x * math.sqrt(8 / math.pi))
    y *= x  # Since (1 + tanh(u)) / 2 is sigmoid(2u).
    return y


def relu(op: Op, x: Array) -> Array:
    y: Array = np.maximum(x, 0)
    return y


def scale(op: Scale, x: Array) -> Array:
    return x * op.factor


def scale_by_position(op: ScaleByPosition, x: Array, positions: Ints) -> Array:
    periods = ((positions + op.offset) // op.period).astype(np.float32)
    y: Array = x * (1 + op.strength * np.log1p(periods))[:, None]
    return y


def soft_cap(op: SoftCap, x: Array) -> Array:
    y = x / op.cap
    np.tanh(y, out=y)
    y *= op.cap
    return y


def add(op: Op, a: Array, b: Array) -> Array:
    y: Array = a + b
    return y


def multiply(op: Op, a: Array, b: Array) -> Array:
    y: Array = a * b
    return y


def pick(op: Op, x: Array, rows: Ints) -> Array:
    return x[rows]


def pick_joined(op: PickGroups, x: Array, rows: Ints) -> Array:
    members = rows[:, None] + np.arange(op.count)
    return x.take(members, axis=0, mode="clip").reshape(len(rows), op.count * x.shape[1])


def pick_mean(op: PickGroups, x: Array, rows: Ints) -> Array:
    total = np.zeros((len(rows), x.shape[1]), np.float32)
    for offset in range(op.count):
        total += x.take(rows + offset, axis=0, mode="clip")
    return total / op.count


def replace_rows(op: Op, x: Array, new: Array, flag: Array) -> Array:
    return np.where(flag != 0, new, x)


def concat(op: Op, a: Array, b: Array) -> Array:
    return np.hstack([a, b])


def lora(op: Op, y: Array, x: Array, slot: Array, down: Array, up: Array) -> Array:
    result = y.copy()
    for index in np.unique(slot[slot > 0]).astype(int):
        rows = slot[:, 0] == index
        result[rows] += x[rows] @ down[index - 1].T @ up[index - 1].T
    return result
