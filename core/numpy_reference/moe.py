"""The definitions of the mixture-of-experts ops. Each expert runs once, on the rows sent to it."""

from __future__ import annotations

import numpy as np

from core.numpy_reference import ops
from core.numpy_reference.ops import Array, Kernel, in_heads
from core.plugin import ClampedSwiGlu, Experts, Route, RoutedExperts

ACTIVATIONS: dict[str, Kernel] = {
    **{each.__name__: each for each in (ops.silu, ops.gelu, ops.gelu_tanh, ops.relu)},
    "relu2": lambda op, x: np.square(ops.relu(op, x)),
}


def route(op: Route, logits: Array, bias: Array | None) -> Array:
    scores = _softmax(logits) if op.scoring == "softmax" else ops.sigmoid(op, logits)
    ranking = scores if bias is None else scores + bias
    if op.chosen_groups < op.groups:
        size = logits.shape[1] // op.groups
        merits = np.sort(in_heads(ranking, size))[..., -op.group_top :].sum(-1)
        competes = _is_best(merits, op.chosen_groups).repeat(size, axis=1)
        ranking = np.where(competes, ranking, np.float32(-np.inf))
    weights: Array = scores * _is_best(ranking, op.chosen)  # A product, so that NaN stays NaN.
    if op.normalise:
        weights /= weights.sum(-1, keepdims=True) + 1e-20
    return weights * op.scale


def experts(op: Experts, x: Array, scores: Array, gate: Array, up: Array, down: Array) -> Array:
    routing = route(Route("softmax", op.chosen, op.normalise), scores, None)
    routed = RoutedExperts(op.gate, op.up, op.down, op.chosen, op.activation)
    return routed_experts(routed, x, routing, gate, up, down, None, None, None)


def routed_experts(op: RoutedExperts, x: Array, routing: Array, *stacks: Array | None) -> Array:
    """`stacks` are the op's three matrices and three biases, each stacked as [experts, ...]."""
    total = np.zeros_like(x)
    for expert in np.flatnonzero((routing != 0).any(0)):
        rows = np.flatnonzero(routing[:, expert])
        share = routing[rows, expert, None]
        own = [None if stack is None else stack[expert] for stack in stacks]
        if op.weighs_input:
            total[rows] += _mlp(op, x[rows] * share, own)
        else:
            total[rows] += _mlp(op, x[rows], own) * share
    return total


def _mlp(op: RoutedExperts, x: Array, weights: list[Array | None]) -> Array:
    gate, up, down, gate_bias, up_bias, down_bias = weights
    assert up is not None and down is not None
    hidden, activation = ops.linear(op, x, up, up_bias), op.activation
    if isinstance(activation, ClampedSwiGlu):
        assert gate is not None
        gated = np.minimum(ops.linear(op, x, gate, gate_bias), activation.limit)
        hidden = hidden.clip(-activation.limit, activation.limit) + 1
        hidden *= gated * ops.sigmoid(op, gated * activation.alpha)
    elif gate is None:
        hidden = ACTIVATIONS[activation](op, hidden)
    else:
        hidden *= ACTIVATIONS[activation](op, ops.linear(op, x, gate, gate_bias))
    return ops.linear(op, hidden, down, down_bias)


def _softmax(x: Array) -> Array:
    weights: Array = np.exp(x - x.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    return weights


def _is_best(values: Array, count: int) -> Array:
    """Marks the `count` largest of each row. The lower index wins a tie."""
    marks = np.zeros(values.shape, bool)
    np.put_along_axis(marks, np.argsort(-values, kind="stable")[:, :count], True, axis=1)
    return marks
