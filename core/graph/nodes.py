"""Symbolic values, and the graph that collects them."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

from core.graph import ops
from core.weights.dtypes import DType
from core.weights.quantized import GGUF_KINDS
from core.weights.weight import Weight, quantized_bytes


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """An op applied to earlier nodes, and the [rows, width] value that it gives."""

    op: ops.Op
    inputs: tuple[Node, ...]
    width: int
    picked: bool
    """Whether the rows are those that need logits, rather than every token of the step."""

    def __repr__(self) -> str:
        return f"Node({self.op.name}, width={self.width})"

    def __add__(self, other: Node) -> Node:
        return self._elementwise(ops.Add(), other)

    def __mul__(self, other: Node) -> Node:
        return self._elementwise(ops.Multiply(), other)

    def _elementwise(self, op: ops.Op, other: Node) -> Node:
        if not isinstance(other, Node) or (self.width, self.picked) != (other.width, other.picked):
            raise TypeError(f"Cannot {op.name} {self} and {other!r}: their shapes differ")
        return Node(op, (self, other), self.width, self.picked)

    def __bool__(self) -> NoReturn:
        raise TypeError("A model cannot branch on a value: it is traced once, for all inputs")

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            f"A model cannot call torch ({function.__name__}); use the functions of core.models"
        )


@dataclass(frozen=True)
class Graph:
    """Nodes in topological order. The last gives the logits, or sends to the next stage."""

    body: tuple[Node, ...]
    """Run once a step, on every token."""
    head: tuple[Node, ...]
    """Run on the rows that need logits, whole or in slices. Only the last stage has a head."""

    @classmethod
    def ending_at(cls, output: Node) -> Graph:
        """The nodes that `output` depends on. Ending at an inner node lets you read its value."""
        if not (output.picked or isinstance(output.op, ops.Send)):
            output = Node(ops.Pick(), (output,), output.width, picked=True)
        ordered: dict[Node, None] = {}
        stack = [output]
        while stack:  # Not recursive: the residual stream is as deep as the model.
            if unvisited := [node for node in stack[-1].inputs if node not in ordered]:
                stack += reversed(unvisited)
            else:
                ordered[stack.pop()] = None
        body = tuple(node for node in ordered if not node.picked)
        return cls(body, tuple(node for node in ordered if node.picked))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a flat list, since pickle would recurse along the residual stream."""
        index = {node: i for i, node in enumerate(self.nodes)}
        flat = [(n.op, [index[x] for x in n.inputs], n.width, n.picked) for n in self.nodes]
        return _unflatten, (flat, len(self.body))

    @property
    def nodes(self) -> tuple[Node, ...]:
        return self.body + self.head

    @property
    def output(self) -> Node:
        return (self.head or self.body)[-1]

    @cached_property
    def users(self) -> dict[Node, list[Node]]:
        """For each node, the nodes that read it, once for each time that they do."""
        users: dict[Node, list[Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for source in node.inputs:
                users[source].append(node)
        return users

    @property
    def weights(self) -> list[Weight]:
        """Each weight once, however many nodes share it."""
        return list(dict.fromkeys(w for node in self.nodes for w in ops.weights_of(node.op)))

    @property
    def attentions(self) -> dict[Node, ops.Attention]:
        """The nodes that go to the attention backend."""
        return {node: node.op for node in self.body if isinstance(node.op, ops.Attention)}

    @cached_property
    def caches(self) -> dict[Node, ops.Cache]:
        """The cache of each node that has one."""
        return {node: cache for node in self.body if (cache := node.op.cache)}

    @cached_property
    def cache_owners(self) -> dict[Node, Node]:
        """For each of `caches`, the first node that stores the same values, in the same way.

        A worker may give such nodes one cache. Attention layers that share keys are the only case.
        """
        first: dict[object, Node] = {}
        return {
            node: first.setdefault((node.op, node.inputs[1:]), node)
            if isinstance(node.op, ops.GroupedQuery) and node.inputs
            else node
            for node in self.caches
        }

    @property
    def is_encoder(self) -> bool:
        """Whether tokens see later ones, so that no sequence may be cut between steps."""
        return ops.WholeSequence() in self.caches.values()

    @property
    def state_bytes(self) -> int:
        """The size of one sequence's recurrent states, over all layers; 0 if there are none."""
        states = [cache for cache in self.caches.values() if isinstance(cache, ops.State)]
        return 4 * sum(math.prod(shape) for state in states for shape in state.shapes)

    @property
    def inputs(self) -> dict[str, int]:
        """The width of each named input."""
        return {n.op.label: n.width for n in self.body if isinstance(n.op, ops.Input)}

    @property
    def outputs(self) -> dict[str, Node]:
        """The named outputs, which a step returns beside its logits."""
        return {n.op.label: n for n in self.nodes if isinstance(n.op, ops.Output)}

    @property
    def stored_dtype(self) -> DType | None:
        """The precision of most of the checkpoint's floats. A quantised GGUF file has none."""
        sizes: Counter[DType] = Counter()
        slots = {w for n in self.nodes if isinstance(n.op, ops.Lora) for w in ops.weights_of(n.op)}
        for weight in self.weights:
            if weight.encoding and weight.encoding.kind in GGUF_KINDS:
                return None
            if not quantized_bytes(weight) and weight not in slots:
                sizes[weight.dtype] += weight.size
        return max(sizes, key=sizes.__getitem__, default=None)


def _unflatten(flat: list[tuple[ops.Op, list[int], int, bool]], body: int) -> Graph:
    nodes: list[Node] = []
    for op, inputs, width, picked in flat:
        nodes.append(Node(op, tuple(nodes[i] for i in inputs), width, picked))
    return Graph(tuple(nodes[:body]), tuple(nodes[body:]))
