"""The equations of the ops for adapters and images, a row at a time and in float64."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from core.graph import ops

Array = NDArray[Any]


def evaluate(op: ops.Op, inputs: list[Array]) -> Array:
    """The op's value at every position of one whole sequence."""
    return np.array([_row(op, inputs, t) for t in range(len(inputs[0]))], np.float64)


def _row(op: ops.Op, inputs: list[Array], t: int) -> Any:
    own, last = [x[t] for x in inputs], len(inputs[0]) - 1
    match op:
        case ops.Lora():
            y, x, (slot,) = own
            down, up = (each[int(slot) - 1].read_float32() for each in (op.down, op.up))
            return y + up @ (down @ x) if slot else y
        case ops.AxialRope():
            return _turn(op, *own)
        case ops.ReplaceRows():
            return own[1] if own[2][0] else own[0]
        case ops.Concat():
            return np.concatenate(own)
        case ops.PickGroups():
            group = inputs[0][np.arange(t, t + op.count).clip(max=last)]
            return group.mean(0) if op.mean else group.ravel()
        case ops.RangeAttention():
            before, after = own[3].astype(int)
            return _attend(op, own[0], inputs, slice(t - before, t + after + 1))
        case ops.LookaheadAttention():
            first = max(t + 1 - op.window, 0) if op.window else 0
            return _attend(op, own[0], inputs, slice(first, t + int(own[3][0]) + 1))
    raise NotImplementedError(f"The conformance suite has no equations for {op.name}")


def _turn(op: ops.AxialRope, x: Array, coordinates: Array) -> Array:
    angles = coordinates @ op.frequencies.read_float32().reshape(op.axes, -1)
    n, heads = len(angles), x.reshape(-1, op.head_size)
    pairs = (heads[:, :n] + 1j * heads[:, n : 2 * n]) * np.exp(1j * angles)
    return np.concatenate([pairs.real, pairs.imag, heads[:, 2 * n :]], 1).ravel()


def _attend(op: ops.GroupedQuery, q: Array, inputs: list[Array], seen: slice) -> Array:
    outputs = []
    for head, query in enumerate(q.reshape(op.heads, -1)):
        first = head // (op.heads // op.kv_heads) * op.head_size
        keys, values = (x[seen, first : first + op.head_size] for x in inputs[1:3])
        scores = op.scale * keys @ query
        weights = np.exp(scores - scores.max())
        outputs.append(weights @ values / weights.sum())
    return np.concatenate(outputs)
