"""A graph's expected output, in float64. This shares no code with any worker, nor with torch."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from core.graph import ops
from core.plugin import Graph, Node, Weight

Array = NDArray[Any]
Attend = Callable[[ops.Attention, Array, Array, Array], Array]

TOLERANCES = {"float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}
"""The error allowed in each value, relative to the largest value in its row."""

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": lambda x: x / 2 * (1 + np.tanh(x / 2)),
    "gelu": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "relu": lambda x: np.maximum(x, 0),
}


def attend(
    op: ops.Attention,
    q: Array,
    k: Array,
    v: Array,
    *,
    distances: range | None = None,
    kv_head: Array | None = None,
) -> Array:
    """`distances` are the query-key offsets that are visible; `kv_head` maps heads to KV heads."""
    if distances is None:
        distances = range(op.window or len(q))
    if kv_head is None:
        kv_head = np.arange(op.heads) // (op.heads // op.kv_heads)
    q, k, v = (x.reshape(len(x), -1, op.head_size).swapaxes(0, 1) for x in (q, k, v))
    distance = np.subtract.outer(np.arange(q.shape[1]), np.arange(q.shape[1]))
    visible = (distances.start <= distance) & (distance < distances.stop)
    scores = q @ k[kv_head].swapaxes(1, 2) * op.scale
    if op.soft_cap is not None:
        scores = op.soft_cap * np.tanh(scores / op.soft_cap)
    mixed: Array = _softmax(np.where(visible, scores, -1e300)) @ v[kv_head]
    return mixed.swapaxes(0, 1).reshape(q.shape[1], -1)


def evaluate(graph: Graph, tokens: Sequence[int], attend: Attend = attend) -> Array:
    """The output at every position of one whole sequence."""
    values: dict[Node, Array] = {}
    for node in graph.nodes:
        inputs = [values[source] for source in node.inputs]
        match op := node.op:
            case ops.Embed():
                index = np.array(tokens) if op.by == "token" else np.arange(len(tokens))
                value = _look_up(_read(op.table), index + op.offset)
            case ops.Linear():
                value = inputs[0] @ _read(op.weight).T + (_read(op.bias) if op.bias else 0)
            case ops.RmsNorm():
                normal = _normalise(inputs[0].reshape(-1, op.weight.size), op.eps)
                value = (normal * (op.offset + _read(op.weight))).reshape(inputs[0].shape)
            case ops.LayerNorm():
                centred = inputs[0] - inputs[0].mean(1, keepdims=True)
                value = _normalise(centred, op.eps) * _read(op.weight) + _read(op.bias)
            case ops.Rope():
                value = _rotate(op, inputs[0])
            case ops.Attention():
                value = attend(op, *inputs)
            case ops.Activation():
                value = ACTIVATIONS[op.name](inputs[0])
            case ops.Scale():
                value = inputs[0] * op.factor
            case ops.SoftCap():
                value = op.cap * np.tanh(inputs[0] / op.cap)
            case ops.Experts():
                value = _mix(op, *inputs)
            case ops.Add():
                value = inputs[0] + inputs[1]
            case ops.Multiply():
                value = inputs[0] * inputs[1]
            case _:  # Pick: the caller takes the rows that it wants.
                value = inputs[0]
        values[node] = value
    return values[graph.output]


def errors(actual: Array, expected: Array) -> Array:
    """The relative errors that `TOLERANCES` bounds: infinite where `actual` is not finite."""
    largest = np.abs(expected).max(1, keepdims=True)
    # A row that happens to be near zero is scaled by the median row instead.
    scale = np.maximum(largest, np.median(largest)).clip(min=1e-30)
    return np.where(np.isfinite(actual), np.abs(actual - expected) / scale, np.inf)


def _read(weight: Weight) -> Array:
    return weight.read_float32().astype(np.float64)


def _look_up(table: Array, index: Array) -> Array:
    return np.array([table[i] if 0 <= i < len(table) else 0 * table[0] for i in index])


def _normalise(x: Array, eps: float) -> Array:
    normal: Array = x / np.sqrt((x * x).mean(1, keepdims=True) + eps)
    return normal


def _softmax(x: Array) -> Array:
    weights: Array = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)  # type: ignore[no-any-return]


def _mix(op: ops.Experts, x: Array, scores: Array) -> Array:
    shares, total = _softmax(scores), np.zeros_like(x)
    chosen = np.argsort(-scores, kind="stable")[:, : op.chosen]
    if op.normalise:
        shares /= np.take_along_axis(shares, chosen, 1).sum(1, keepdims=True)
    for expert in np.unique(chosen):
        rows = (chosen == expert).any(1)
        gate, up, down = (_read(each[expert]).T for each in (op.gate, op.up, op.down))
        hidden = ACTIVATIONS[op.activation](x[rows] @ gate) * (x[rows] @ up)
        total[rows] += shares[rows, expert, None] * (hidden @ down)
    return total


def _rotate(op: ops.Rope, x: Array) -> Array:
    n, heads = len(op.frequencies), x.reshape(len(x), -1, op.head_size)
    # The contract rounds angles to float32.
    angles = np.arange(len(x), dtype=np.float32)[:, None] * np.array(op.frequencies, np.float32)
    turns = op.scale * np.exp(1j * angles.astype(np.float64))[:, None]
    pairs = (heads[..., :n] + 1j * heads[..., n : 2 * n]) * turns
    return np.concatenate([pairs.real, pairs.imag, heads[..., 2 * n :]], -1).reshape(x.shape)
