"""Projections: a product with the ops around it, which a plugin may run as one kernel.

With few rows, a product is bound by reading its weights, and the ops around it by their launches.
So a plugin offers these kernels for short steps only, and longer steps keep their own calls.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, replace
from typing import Any

from core.plugin import (
    Activation,
    Add,
    Attention,
    Graph,
    LayerNorm,
    Linear,
    Multiply,
    Node,
    Pick,
    RmsNorm,
    Rope,
)
from core.reference.fusion import Fusion, KernelCall

PROJECTION, QKV_PROJECTION = "projection", "qkv_projection"
PROJECTIONS = (PROJECTION, QKV_PROJECTION)


@dataclass(frozen=True)
class Projection:
    """The ops of one call, in their order. At most one of its three endings is set."""

    linears: tuple[Linear, ...]
    """They read one input, and their weights are joined as for `merged_linear`."""
    picks: bool = False
    """Whether only the `rows` of `x`, and of any `residual`, are read."""
    sums: bool = False
    """Whether the norm is of `x + addend`. The kernel then returns its result and that sum."""
    norm: RmsNorm | LayerNorm | None = None

    adds: bool = False
    """Whether `residual` is added to the product."""
    activation: Activation | None = None
    """Of `linears[gate]`. If there is another linear, the result is multiplied by it."""
    gate: int = 0
    attention: Attention | None = None
    """The linears are its q, k and v. The kernel writes k and v to `cache`, and returns q."""
    head_norms: tuple[RmsNorm, ...] = ()
    """Those of q and of k, or none."""
    rope: Rope | None = None
    """Of q and k, after their norms, by `cos` and `sin`."""


@dataclass(frozen=True)
class ShortKernel:
    """A kernel for `Projection`s, in steps of at most `rows` tokens.

    `bind(projection, weights)` is called at load, and raises `NotImplementedError` to leave those
    ops as they are. `weights` has, for `linears` and for each norm, what its own kernel would take.
    It returns a function of `x` and, by keyword, of the tensors that the projection's fields name.
    One with attention also gets the attention backend's `meta`.
    """

    bind: Callable[[Projection, Mapping[Any, list[Any]]], Callable[..., Any]]
    rows: int


class Matcher:
    """Finds the nodes around each product of a graph."""

    def __init__(self, graph: Graph, names: Container[str]) -> None:
        self._users, self._names = graph.users, names
        self._order = {node: place for place, node in enumerate(graph.nodes)}

    def around(self, products: tuple[Node, ...], taken: Container[Node]) -> Fusion:
        """The largest projection of these merged linears that has none of the `taken` nodes."""
        op = Projection(tuple(node.op for node in products))  # type: ignore[misc]
        found = self._attending(op, products) or self._ending(op, products, taken)
        op, after = found or (op, ())
        outputs, nodes = after[-1:] or products, [*products, *after]
        (x,), others = products[0].inputs, []
        if op.adds:
            others = [each for each in after[0].inputs if each is not products[0]]

        is_norm = isinstance(x.op, LayerNorm) or (isinstance(x.op, RmsNorm) and not x.op.per_head)
        if is_norm and self._users[x] == list(products):
            op, norm, x = replace(op, norm=x.op), x, x.inputs[0]  # type: ignore[arg-type]
            nodes.append(norm)
            # The call runs in the place of its first output, too late for an earlier reader.
            readers = (self._order[each] for each in self._users[x] if each is not norm)
            is_late = all(place > self._order[outputs[0]] for place in readers)
            if isinstance(x.op, Add) and x not in taken and is_late:
                op, outputs, others = replace(op, sums=True), (*outputs, x), [x.inputs[1], *others]
                nodes.append(x)
                x = x.inputs[0]
        elif all(isinstance(n.op, Pick) and {*self._users[n]} <= {*nodes} for n in (x, *others)):
            op = replace(op, picks=True)
            nodes += [x, *others]
            x, *others = (each.inputs[0] for each in (x, *others))

        name = QKV_PROJECTION if op.attention else PROJECTION
        call = KernelCall(name, op, (x, *others), outputs, op.rope)
        return tuple(dict.fromkeys([outputs[0], *nodes])), call

    def _next(self, node: Node, kind: type) -> Node | None:
        """The node's only reader, if that is of this kind."""
        users = self._users[node]
        return users[0] if len(users) == 1 and isinstance(users[0].op, kind) else None

    def _ending(
        self, op: Projection, products: tuple[Node, ...], taken: Container[Node]
    ) -> tuple[Projection, tuple[Node, ...]] | None:
        add = self._next(products[0], Add)
        if len(products) == 1 and add is not None and add not in taken:
            return replace(op, adds=True), (add,)
        for gate, product in enumerate(products if len(products) <= 2 else ()):
            if (activation := self._next(product, Activation)) is None:
                continue
            op = replace(op, activation=activation.op, gate=gate)  # type: ignore[arg-type]
            if len(products) == 1:
                return op, (activation,)
            gated = self._next(activation, Multiply)
            if gated is not None and self._next(products[1 - gate], Multiply) is gated:
                return op, (activation, gated)
        return None

    def _attending(
        self, op: Projection, products: tuple[Node, ...]
    ) -> tuple[Projection, tuple[Node, ...]] | None:
        if QKV_PROJECTION not in self._names or len(products) != 3:
            return None
        q, k, v = products
        if (node := self._next(v, Attention)) is None:
            return None
        attention: Any = node.op
        op, after = replace(op, attention=attention), []
        for kind in RmsNorm, Rope:
            pair: list[Any] = [self._next(each, kind) for each in (q, k)]
            if None in pair:
                continue
            (q, k), ops = pair, tuple(each.op for each in pair)
            after += pair
            op = replace(op, rope=ops[0]) if kind is Rope else replace(op, head_norms=ops)
            if kind is Rope and (ops[0] != ops[1] or ops[0].head_size != attention.head_size):
                return None
        by_head = all(n.per_head and n.weight.size == attention.head_size for n in op.head_norms)
        is_unshared = self._users[q] == self._users[k] == [node]
        return (
            (op, (*after, node)) if by_head and is_unshared and node.inputs == (q, k, v) else None
        )
