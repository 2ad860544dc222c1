"""Operator fusion: which nodes of a graph become one native instruction."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import cast

from core.plugin import (
    Activation,
    Add,
    AxialRope,
    CausalConv,
    Embed,
    Experts,
    Graph,
    LayerNorm,
    Linear,
    Multiply,
    Node,
    RmsNorm,
    Rope,
    RoutedExperts,
    Scale,
    Sigmoid,
    SoftCap,
    Weight,
)
from core_plugin_cpu.attention import GroupedQuery, WholeText
from core_plugin_cpu.codings import Coding
from core_plugin_cpu.rotary import Rotation

Pointwise = Activation | Scale | SoftCap


@dataclass(frozen=True)
class Product:
    """Linear nodes that share an input, and the epilogue fused into their matmul.

    Either several plain ones side by side, or `activation(linears[0]) * linears[1] + residual`,
    of which any part but the first may be absent.
    """

    linears: tuple[Node, ...]
    outputs: tuple[Node, ...]
    activation: Pointwise | None = None
    gated: bool = False
    residual: Node | None = None

    @property
    def inputs(self) -> tuple[Node, ...]:
        return self.linears[0].inputs + (() if self.residual is None else (self.residual,))


@dataclass(frozen=True)
class WithResidual:
    """A norm or a mixture of experts, fused with the residual add that gives `output`."""

    node: Node
    residual: Node
    output: Node

    @property
    def inputs(self) -> tuple[Node, ...]:
        return (*self.node.inputs, self.residual)


@dataclass(frozen=True)
class Gated:
    """An activation or a norm of heads, fused with the product by `other` that gives `output`."""

    node: Node
    other: Node
    output: Node

    @property
    def inputs(self) -> tuple[Node, ...]:
        return (*self.node.inputs, self.other)


@dataclass(frozen=True)
class Convs:
    """Convolutions of one kind, whose inputs are consecutive outputs of one product."""

    nodes: tuple[Node, ...]

    @property
    def inputs(self) -> tuple[Node, ...]:
        return tuple(node.inputs[0] for node in self.nodes)


@dataclass(frozen=True)
class FusedAttention:
    """Attention, with the optional per-head norms and RoPE of q and k fused in."""

    node: Node
    operands: tuple[Node, ...]
    """Those of the node, with q and k as they are before all that."""
    rotation: Rotation
    norms: tuple[RmsNorm, RmsNorm] | None

    @property
    def inputs(self) -> tuple[Node, ...]:
        coordinates = self.rotation.coordinates
        return self.operands if coordinates is None else (*self.operands, coordinates)


Work = Node | Product | WithResidual | Gated | Convs | FusedAttention


def fuse(graph: Graph, codings: Mapping[Weight, Coding]) -> list[Work]:
    """The graph's fused instructions, in execution order."""
    fusion = _Fusion(graph, codings)
    for node in graph.nodes:
        fusion.work[node] = fusion.absorb_inputs(node)
    fusion.stack_siblings()
    fusion.merge_convs()
    return list(fusion.work.values())


class _Fusion:
    def __init__(self, graph: Graph, codings: Mapping[Weight, Coding]) -> None:
        self.work: dict[Node, Work] = {}
        """Keyed by output node, in the graph's order."""
        self._users, self._codings = graph.users, codings
        self._tables = {node.op.table for node in graph.nodes if isinstance(node.op, Embed)}

    def absorb_inputs(self, node: Node) -> Work:
        if isinstance(node.op, Linear):
            return Product((node,), (node,))
        if isinstance(node.op, GroupedQuery | WholeText):
            return self._absorb_into_attention(node, node.op)
        if isinstance(node.op, CausalConv):
            return Convs((node,))
        for source, other in zip(node.inputs, reversed(node.inputs), strict=True):
            if (extended := self._extend(source, node, other)) is not None:
                del self.work[source]
                return replace(extended, outputs=(node,))
            if isinstance(node.op, Add) and self._takes_residual(source):
                del self.work[source]
                return WithResidual(source, other, node)
            if isinstance(node.op, Multiply) and self._takes_gate(source):
                del self.work[source]
                return Gated(source, other, node)
        return node

    def stack_siblings(self) -> None:
        """Merge plain linear nodes that share an input, such as Q, K and V, into one matmul."""
        first: dict[tuple[Node, Coding], Node] = {}
        for node in [node for node in self.work if self._stackable(node)]:
            leader = first.setdefault(self._stack_key(node), node)
            product = self.work[leader]
            if leader is not node and isinstance(product, Product):
                self.work[leader] = Product((*product.linears, node), (*product.outputs, node))
                del self.work[node]

    def merge_convs(self) -> None:
        """Order each product's outputs so that convolutions of one kind can be one instruction."""
        order = {node: index for index, node in enumerate(self.work)}
        for leader, product in list(self.work.items()):
            if not isinstance(product, Product) or len(product.outputs) == 1:
                continue
            kinds: dict[tuple[int, bool], list[Node]] = {}
            for linear in product.outputs:
                conv = self._users[linear][0]
                if isinstance(conv.op, CausalConv):
                    kinds.setdefault((conv.op.weight.shape[1], conv.op.silu), []).append(conv)
            first = [conv.inputs[0] for convs in kinds.values() for conv in convs]
            linears = tuple(dict.fromkeys([*first, *product.outputs]))
            self.work[leader] = Product(linears, linears)
            for convs in kinds.values():
                earliest, *others = sorted(convs, key=order.__getitem__)
                self.work[earliest] = Convs(tuple(convs))
                for conv in others:
                    del self.work[conv]

    def _extend(self, source: Node, node: Node, other: Node) -> Product | None:
        """The product that gives `source`, with `node` fused into it; None if they cannot fuse."""
        product = self.work[source]
        if not (
            isinstance(product, Product) and self._has_one_user(source) and product.residual is None
        ):
            return None
        if isinstance(node.op, Add):
            return replace(product, residual=other)
        if isinstance(node.op, Pointwise) and not (product.activation or product.gated):
            return replace(product, activation=node.op)
        gate = product.linears[0]
        paired = all(map(self._stackable, (gate, other))) and self._stack_key(
            gate
        ) == self._stack_key(other)
        if (
            isinstance(node.op, Multiply)
            and paired
            and self._has_one_user(other)
            and not product.gated
        ):
            del self.work[other]
            return replace(product, linears=(gate, other), gated=True)
        return None

    def _takes_residual(self, node: Node) -> bool:
        whole_row = isinstance(node.op, RmsNorm) and not node.op.per_head
        can = whole_row or isinstance(node.op, LayerNorm | Experts | RoutedExperts)
        return can and self._has_one_user(node)

    def _takes_gate(self, node: Node) -> bool:
        by_head = isinstance(node.op, RmsNorm) and node.op.per_head
        can = by_head or isinstance(node.op, Pointwise | Sigmoid)
        return can and self.work[node] is node and self._has_one_user(node)

    def _absorb_into_attention(self, node: Node, op: GroupedQuery | WholeText) -> FusedAttention:
        q, k, *others = node.inputs
        rope = axial = coordinates = norms = None
        same_rope = isinstance(q.op, Rope) and q.op == k.op and q.op.head_size == op.head_size
        if same_rope and self._absorb(q, k):
            rope, q, k = cast(Rope, q.op), q.inputs[0], k.inputs[0]
        if isinstance(q.op, AxialRope) and (q.op, q.inputs[1:]) == (k.op, k.inputs[1:]):
            same_pairs = not rope or q.op.axes * len(rope.frequencies) == q.op.frequencies.size
            if q.op.head_size == op.head_size and same_pairs and self._absorb(q, k):
                axial, (q, coordinates), k = q.op, q.inputs, k.inputs[0]
        if isinstance(q.op, RmsNorm) and isinstance(k.op, RmsNorm) and q.op.eps == k.op.eps:
            by_head = q.op.weight.size == k.op.weight.size == op.head_size
            if by_head and self._absorb(q, k):
                norms, q, k = (q.op, k.op), q.inputs[0], k.inputs[0]
        return FusedAttention(node, (q, k, *others), Rotation(rope, axial, coordinates), norms)

    def _absorb(self, *nodes: Node) -> bool:
        """Take the nodes out of the work, unless something else reads one of them."""
        if not all(map(self._has_one_user, nodes)):
            return False
        for node in nodes:
            del self.work[node]
        return True

    def _has_one_user(self, node: Node) -> bool:
        return len(self._users[node]) == 1

    def _stack_key(self, node: Node) -> tuple[Node, Coding]:
        """Linear nodes can share a matrix only if this is equal."""
        return node.inputs[0], self._codings[cast(Linear, node.op).weight]

    def _stackable(self, node: Node) -> bool:
        """A tied matrix stays by itself, so that it is stored once."""
        return isinstance(node.op, Linear) and node.op.weight not in self._tables
