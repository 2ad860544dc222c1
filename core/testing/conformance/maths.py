"""A graph's expected output, in float64. This shares no code with any worker, nor with torch."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from core.graph import ops
from core.plugin import Graph, Node, Weight
from core.testing.conformance import steered_maths

Array = NDArray[Any]
Equations = Mapping[type[ops.Op], Callable[..., Array]]
"""By op class, a function of the op, the positions and the inputs."""

TOLERANCES = {"float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}
"""The error allowed in each value, relative to the largest value in its row."""
ANGLE_ERROR = 2.0**-23
"""What a rope's angle in float32 may be off by, as a share of it."""

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": lambda x: x / 2 * (1 + np.tanh(x / 2)),
    "gelu": lambda x: x / 2 * (1 + np.vectorize(math.erf, [float])(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "relu": lambda x: np.maximum(x, 0),
}


def attend(
    op: ops.Attention,
    positions: Array,
    q: Array,
    k: Array,
    v: Array,
    *,
    distances: range | None = None,
    stop: float = math.inf,
    kv_head: Array | None = None,
) -> Array:
    """A query sees the keys at `distances` from it and before `stop`, in its head's `kv_head`."""
    if distances is None:
        distances = range(op.window or positions[-1] + 1)
    if kv_head is None:
        kv_head = np.arange(op.heads) // (op.heads // op.kv_heads)
    q, k, v = (x.reshape(len(x), -1, op.head_size).swapaxes(0, 1) for x in (q, k, v))
    distance = np.subtract.outer(positions, positions)
    visible = (distances.start <= distance) & (distance < distances.stop) & (positions < stop)
    scores = q @ k[kv_head].swapaxes(1, 2) * op.scale
    if op.soft_cap is not None:
        scores = op.soft_cap * np.tanh(scores / op.soft_cap)
    mixed: Array = _softmax(np.where(visible, scores, -1e300)) @ v[kv_head]
    return mixed.swapaxes(0, 1).reshape(q.shape[1], -1)


def evaluate(
    graph: Graph,
    tokens: Sequence[int],
    named: Mapping[str, Array] | None = None,
    positions: Array | None = None,
    instead: Equations | None = None,
) -> Array:
    """The output for each token of one whole sequence. Inputs that are not `named` are zeros.

    With `positions`, the sequence has gaps, in which no op finds anything.
    """
    positions = np.arange(len(tokens)) if positions is None else positions
    values: dict[Node, Array] = {}
    for node in graph.nodes:
        inputs = [values[source] for source in node.inputs]
        match op := node.op:
            case _ if instead and type(op) in instead:
                value = instead[type(op)](op, positions, *inputs)
            case ops.Embed():
                index = np.array(tokens) if op.by == "token" else positions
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
                value = rotate(op, positions, *inputs)
            case ops.Attention():
                value = attend(op, positions, *inputs)
            case ops.SinkAttention() | ops.ChunkedAttention():
                value = _attend_by_token(op, positions, *inputs)
            case ops.EncoderAttention():
                value = _attend_both_ways(op, *inputs)
            case ops.LatentAttention():
                value = _attend_to_latents(op, *inputs)
            case ops.CausalConv():
                value = _convolve(op, inputs[0])
            case ops.GatedDelta():
                value = _gated_delta(op, *inputs)
            case ops.SsmScan():
                value = _ssm_scan(op, *inputs)
            case ops.Sigmoid():
                value = _sigmoid(inputs[0])
            case ops.ScaleColumns():
                value = inputs[0] * _read(op.weight)
            case ops.ScaleByPosition():
                periods = (positions[:, None] + op.offset) // op.period
                value = inputs[0] * (1 + op.strength * np.log(1 + periods))
            case ops.Route():
                value = np.array([_route(op, logits) for logits in inputs[0]])
            case ops.RoutedExperts():
                value = _mix_routed(op, *inputs)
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
            case ops.Input():
                value = np.zeros((len(tokens), node.width)) + (named or {}).get(op.label, 0)
            case ops.Pick() | ops.Output():  # The caller takes the rows that it wants.
                value = inputs[0]
            case _:
                value = steered_maths.evaluate(op, inputs)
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
    inside = (index >= 0) & (index < len(table))
    return np.where(inside[:, None], table[index * inside], 0)


def _normalise(x: Array, eps: float) -> Array:
    normal: Array = x / np.sqrt((x * x).mean(1, keepdims=True) + eps)
    return normal


def _softmax(x: Array) -> Array:
    weights: Array = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)  # type: ignore[no-any-return]


def _sigmoid(x: Array) -> Array:
    return np.exp(-_softplus(-x))


def _softplus(x: Array) -> Array:
    return np.logaddexp(0, x)


def _heads(x: Array, own: int, heads: int) -> Array:
    """[tokens, heads, size], in which head h is number `h // (heads // own)` of those in `x`."""
    return x.reshape(len(x), own, -1)[:, np.arange(heads) // (heads // own)]


def _best(values: Array, count: int) -> Array:
    """The indices of the `count` largest. The lower index wins a tie."""
    return np.argsort(-values, kind="stable")[:count]


def _route(op: ops.Route, logits: Array) -> Array:
    """One token's routing weights."""
    scores = _softmax(logits) if op.scoring == "softmax" else _sigmoid(logits)
    ranking = scores + (_read(op.bias) if op.bias else 0)
    groups = np.arange(len(logits)).reshape(op.groups, -1)
    merits = np.sort(ranking[groups])[:, -op.group_top :].sum(1)
    competing = np.sort(groups[_best(merits, op.chosen_groups)].ravel())
    chosen = competing[_best(ranking[competing], op.chosen)]
    weights = np.zeros_like(scores)
    weights[chosen] = scores[chosen] / (scores[chosen].sum() + 1e-20 if op.normalise else 1)
    return weights * op.scale


def _mix_routed(op: ops.RoutedExperts, x: Array, routing: Array) -> Array:
    total = np.zeros_like(x)
    for expert, column in enumerate(routing.T):
        rows = np.flatnonzero(column)
        weight = column[rows, None]
        if op.weighs_input:
            total[rows] += _expert(op, expert, weight * x[rows])
        else:
            total[rows] += weight * _expert(op, expert, x[rows])
    return total


def _expert(op: ops.RoutedExperts, expert: int, x: Array) -> Array:
    def project(x: Array, weights: Sequence[Weight], biases: Sequence[Weight] | None) -> Array:
        product: Array = x @ _read(weights[expert]).T
        return product + _read(biases[expert]) if biases else product

    up, kind = project(x, op.up, op.up_bias), op.activation
    gate = project(x, op.gate, op.gate_bias) if op.gate else up
    if isinstance(kind, ops.ClampedSwiGlu):
        gate, up = np.minimum(gate, kind.limit), up.clip(-kind.limit, kind.limit)
        hidden = (up + 1) * gate * _sigmoid(kind.alpha * gate)
    else:
        active = np.maximum(gate, 0) ** 2 if kind == "relu2" else ACTIVATIONS[kind](gate)
        hidden = active * up if op.gate else active
    return project(hidden, op.down, op.down_bias)


def _attend_by_token(
    op: ops.SinkAttention | ops.ChunkedAttention, positions: Array, q: Array, k: Array, v: Array
) -> Array:
    q = _heads(q, op.heads, op.heads)
    k, v = _heads(k, op.kv_heads, op.heads), _heads(v, op.kv_heads, op.heads)
    sinks = _read(op.sinks) if isinstance(op, ops.SinkAttention) else np.full(op.heads, -np.inf)
    outputs = []
    for t, position in enumerate(positions.tolist()):
        if isinstance(op, ops.ChunkedAttention):
            earliest = position // op.chunk * op.chunk
        else:
            earliest = position + 1 - op.window if op.window else 0
        first = np.searchsorted(positions, earliest)
        scores = op.scale * np.einsum("hd,khd->hk", q[t], k[first : t + 1])
        weights = _softmax(np.column_stack([scores, sinks]))[:, :-1]
        outputs.append(np.einsum("hk,khd->hd", weights, v[first : t + 1]).ravel())
    return np.array(outputs)


def _attend_both_ways(op: ops.EncoderAttention, q: Array, k: Array, v: Array) -> Array:
    q = _heads(q, op.heads, op.heads)
    k, v = _heads(k, op.kv_heads, op.heads), _heads(v, op.kv_heads, op.heads)
    bias = _read(op.bias) if op.bias else np.zeros((op.heads, 1))
    reach, radius = bias.shape[1] // 2, len(q) if op.radius is None else op.radius
    outputs = []
    for t in range(len(q)):
        seen = slice(max(t - radius, 0), min(t + radius + 1, len(q)))
        distances = np.arange(seen.start - t, seen.stop - t).clip(-reach, reach)
        scores = op.scale * np.einsum("hd,khd->hk", q[t], k[seen])
        weights = _softmax(scores + bias[:, reach + distances])
        outputs.append(np.einsum("hk,khd->hd", weights, v[seen]).ravel())
    return np.array(outputs)


def _attend_to_latents(
    op: ops.LatentAttention, q: Array, q_rope: Array, latent: Array, k_rope: Array
) -> Array:
    keys, values = latent @ _read(op.key_up).T, latent @ _read(op.value_up).T
    q, q_rope, keys, values = (_heads(x, op.heads, op.heads) for x in (q, q_rope, keys, values))
    outputs = []
    for t in range(len(q)):
        scores = np.einsum("hd,khd->hk", q[t], keys[: t + 1]) + q_rope[t] @ k_rope[: t + 1].T
        weights = _softmax(op.scale * scores)
        outputs.append(np.einsum("hk,khd->hd", weights, values[: t + 1]).ravel())
    return np.array(outputs)


def _convolve(op: ops.CausalConv, x: Array) -> Array:
    weight, taps = _read(op.weight), op.weight.shape[1]
    padded = np.pad(x, ((taps - 1, 0), (0, 0)))
    total = np.array([(weight.T * padded[t : t + taps]).sum(0) for t in range(len(x))])
    total += _read(op.bias) if op.bias else 0
    return ACTIVATIONS["silu"](total) if op.silu else total


def _gated_delta(op: ops.GatedDelta, q: Array, k: Array, v: Array, a: Array, b: Array) -> Array:
    q, k = _heads(q, op.key_heads, op.heads), _heads(k, op.key_heads, op.heads)
    q, k = (x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6) for x in (q, k))
    q, v = q / math.sqrt(op.key_size), _heads(v, op.heads, op.heads)
    kept = np.exp(-np.exp(_read(op.a_log)) * _softplus(a + _read(op.dt_bias)))
    state, outputs = np.zeros((op.heads, op.key_size, op.value_size)), []
    for t in range(len(q)):
        state *= kept[t, :, None, None]
        change = _sigmoid(b[t])[:, None] * (v[t] - np.einsum("hk,hkv->hv", k[t], state))
        state += np.einsum("hk,hv->hkv", k[t], change)
        outputs.append(np.einsum("hk,hkv->hv", q[t], state).ravel())
    return np.array(outputs)


def _ssm_scan(op: ops.SsmScan, x: Array, dt: Array, b: Array, c: Array) -> Array:
    x = _heads(x, op.heads, op.heads)
    b, c = _heads(b, op.groups, op.heads), _heads(c, op.groups, op.heads)
    step = _softplus(dt + _read(op.dt_bias)).clip(*op.step_limit)
    kept, skip = np.exp(-np.exp(_read(op.a_log)) * step), _read(op.skip)[:, None]
    state, outputs = np.zeros((op.heads, op.state_size, op.head_size)), []
    for t in range(len(x)):
        state *= kept[t, :, None, None]
        state += np.einsum("hn,hd->hnd", b[t], step[t, :, None] * x[t])
        outputs.append((np.einsum("hn,hnd->hd", c[t], state) + skip * x[t]).ravel())
    return np.array(outputs)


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


def rotate(op: ops.Rope, positions: Array, x: Array) -> Array:
    n, heads = len(op.frequencies), x.reshape(len(x), -1, op.head_size)
    # The contract rounds angles to float32.
    angles = positions.astype(np.float32)[:, None] * np.array(op.frequencies, np.float32)
    turns = op.scale * np.exp(1j * angles.astype(np.float64))[:, None]
    pairs = (heads[..., :n] + 1j * heads[..., n : 2 * n]) * turns
    return np.concatenate([pairs.real, pairs.imag, heads[..., 2 * n :]], -1).reshape(x.shape)
