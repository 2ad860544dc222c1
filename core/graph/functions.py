"""The functions that a model is written in. Each checks its widths and adds one node."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import is_dataclass

from core.graph import ops
from core.graph.nodes import Node
from core.weights.weight import Weight


def _expect(x: Node, width: int, user: str) -> None:
    if x.width != width:
        raise TypeError(f"{user} takes a width of {width}, but was given {x}")


def apply(op: ops.Op, *inputs: Node, width: int | None = None) -> Node:
    """Any op, such as a plugin's own. Its value is as wide as its first input, or else `width`."""
    if not isinstance(op, ops.Op):
        raise TypeError(f"{type(op).__name__} must be a subclass of core.models.Op")
    if op.name in ops.OPS and not type(op).__module__.startswith(ops.__name__):
        raise TypeError(f"{type(op).__name__} is named {op.name}, as an op of core's is; rename it")
    if isinstance(op, ops.Attention) and type(op) is not ops.Attention:
        raise TypeError(f"{op.name} cannot subclass Attention: backends would ignore what it adds")
    if not (is_dataclass(type(op)) and isinstance(op, Hashable)):
        raise TypeError(f"{op.name} must be a frozen dataclass; add @dataclass(frozen=True)")
    picked = {x.picked for x in inputs}
    if len(picked) != 1:
        raise TypeError(f"{op.name} takes one input or more, all of the same rows")
    if True in picked and (op.cache or op.reads_positions):
        raise TypeError(f"{op.name} takes every token, so it cannot follow pick")
    return Node(op, inputs, width or inputs[0].width, picked.pop())


def _checked(op: ops.Op, width: int, *inputs: tuple[Node, int]) -> Node:
    """`apply`, for inputs that each come with the width that they must have."""
    for x, wanted in inputs:
        _expect(x, wanted, op.name)
    return apply(op, *(x for x, _ in inputs), width=width)


def named_input(label: str, width: int, *, exact: bool = False) -> Node:
    return Node(ops.Input(label, exact), (), width, picked=False)


def named_output(x: Node, label: str) -> Node:
    """`x` again. Like any node, it is kept only if the graph's last node depends on it."""
    return apply(ops.Output(label), x)


def embed_tokens(table: Weight) -> Node:
    return Node(ops.Embed(table), (), table.shape[1], picked=False)


def embed_positions(table: Weight, offset: int = 0) -> Node:
    return Node(ops.Embed(table, "position", offset), (), table.shape[1], picked=False)


def linear(x: Node, weight: Weight, bias: Weight | None = None) -> Node:
    _expect(x, weight.shape[1], weight.name)
    return Node(ops.Linear(weight, bias), (x,), weight.shape[0], x.picked)


def rms_norm(
    x: Node, weight: Weight, eps: float, *, offset: float = 0.0, per_head: bool = False
) -> Node:
    if not per_head or x.width % weight.size:
        _expect(x, weight.size, weight.name)
    return Node(ops.RmsNorm(weight, eps, offset, per_head), (x,), x.width, x.picked)


def layer_norm(x: Node, weight: Weight, bias: Weight, eps: float) -> Node:
    _expect(x, weight.size, weight.name)
    return Node(ops.LayerNorm(weight, bias, eps), (x,), x.width, x.picked)


def activate(x: Node, kind: ops.ActivationKind) -> Node:
    return Node(ops.Activation(kind), (x,), x.width, x.picked)


def sigmoid(x: Node) -> Node:
    return apply(ops.Sigmoid(), x)


def scale(x: Node, factor: float) -> Node:
    return Node(ops.Scale(factor), (x,), x.width, x.picked)


def scale_columns(x: Node, weight: Weight) -> Node:
    return _checked(ops.ScaleColumns(weight), x.width, (x, weight.size))


def scale_by_position(x: Node, period: int, strength: float, offset: int = 0) -> Node:
    return apply(ops.ScaleByPosition(period, strength, offset), x)


def soft_cap(x: Node, cap: float) -> Node:
    return Node(ops.SoftCap(cap), (x,), x.width, x.picked)


def route(logits: Node, op: ops.Route) -> Node:
    size, uneven = divmod(logits.width, op.groups)
    if uneven or op.group_top > size or not 1 <= op.chosen_groups <= op.groups:
        raise ValueError(
            f"{logits.width} experts cannot form {op.groups} groups of {op.group_top} or more, "
            f"of which a token chooses {op.chosen_groups}"
        )
    if not 1 <= op.chosen <= op.chosen_groups * size:
        raise ValueError(f"A token cannot choose {op.chosen} of {op.chosen_groups * size} experts")
    return _checked(op, logits.width, (logits, op.bias.size if op.bias else logits.width))


def experts(x: Node, scores: Node, op: ops.Experts | ops.RoutedExperts) -> Node:
    """`scores` are the router's logits for `Experts`, and routing weights for `RoutedExperts`."""
    count, inner = len(op.up), op.up[0].shape[0]
    shapes = [[weight.shape for weight in each] for each in (op.gate or op.up, op.up, op.down)]
    if shapes != [[(inner, x.width)] * count] * 2 + [[(x.width, inner)] * count]:
        raise TypeError(f"Experts must be all of one size, and take and give the width of {x}")
    if (scores.width, scores.picked) != (count, x.picked):
        raise TypeError(f"{count} experts take a score each for every row, but got {scores}")
    return Node(op, (x, scores), x.width, x.picked)


def rope(x: Node, op: ops.Rope) -> Node:
    if x.picked or x.width % op.head_size:
        raise TypeError(f"rope takes every token's heads of {op.head_size}, but was given {x}")
    return Node(op, (x,), x.width, picked=False)


def axial_rope(x: Node, coordinates: Node, op: ops.AxialRope) -> Node:
    if x.width % op.head_size or 2 * op.frequencies.size > op.axes * op.head_size:
        raise TypeError(f"axial_rope cannot turn {x} in heads of {op.head_size}")
    return _checked(op, x.width, (x, x.width), (coordinates, op.axes))


def attention(q: Node, k: Node, v: Node, op: ops.GroupedQuery) -> Node:
    """Layers that are given the same `k` and `v` nodes may share one cache."""
    return _checked(op, q.width, *_heads(q, k, v, op))


def range_attention(q: Node, k: Node, v: Node, reach: Node, op: ops.RangeAttention) -> Node:
    return _checked(op, q.width, *_heads(q, k, v, op), (reach, 2))


def _heads(q: Node, k: Node, v: Node, op: ops.GroupedQuery) -> list[tuple[Node, int]]:
    kv = op.kv_heads * op.head_size
    return [(q, op.heads * op.head_size), (k, kv), (v, kv)]


def latent_attention(
    q: Node, q_rope: Node, latent: Node, k_rope: Node, op: ops.LatentAttention
) -> Node:
    queries = (q, op.heads * op.key_size), (q_rope, op.heads * op.rope_size)
    cached = (latent, op.latent_size), (k_rope, op.rope_size)
    return _checked(op, op.heads * op.value_size, *queries, *cached)


def causal_conv(x: Node, weight: Weight, bias: Weight | None = None, *, silu: bool = False) -> Node:
    return _checked(ops.CausalConv(weight, bias, silu), x.width, (x, weight.shape[0]))


def gated_delta(q: Node, k: Node, v: Node, a: Node, b: Node, op: ops.GatedDelta) -> Node:
    keys, values = op.key_heads * op.key_size, op.heads * op.value_size
    return _checked(op, values, (q, keys), (k, keys), (v, values), (a, op.heads), (b, op.heads))


def ssm_scan(x: Node, dt: Node, b: Node, c: Node, op: ops.SsmScan) -> Node:
    width, states = op.heads * op.head_size, op.groups * op.state_size
    return _checked(op, width, (x, width), (dt, op.heads), (b, states), (c, states))


def pick(x: Node) -> Node:
    return x if x.picked else Node(ops.Pick(), (x,), x.width, picked=True)


def pick_groups(x: Node, count: int, *, mean: bool = False) -> Node:
    if x.picked:
        raise TypeError("pick_groups takes every token, so it cannot follow pick")
    return Node(ops.PickGroups(count, mean), (x,), x.width * (1 if mean else count), picked=True)


def replace_rows(x: Node, new: Node, flag: Node) -> Node:
    return _checked(ops.ReplaceRows(), x.width, (x, x.width), (new, x.width), (flag, 1))


def concat(a: Node, b: Node) -> Node:
    return apply(ops.Concat(), a, b, width=a.width + b.width)
