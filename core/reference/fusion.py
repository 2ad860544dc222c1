"""Op fusion: the patterns that a plugin may run as one kernel, and the reference for each.

A plugin offers a fused kernel like any other, under a name in `FUSED`. The exception is
`rope_attend`, an optional method of the attention backend: it takes the arguments of `attend`,
then `cos` and `sin`, and applies rope to q and k itself.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, get_args

from torch import Tensor

from core.graph.ops import ActivationKind, weights_of
from core.plugin import (
    Activation,
    Add,
    AllGather,
    AllReduce,
    Attention,
    Encoding,
    Graph,
    LayerNorm,
    Linear,
    Multiply,
    Node,
    RmsNorm,
    Rope,
    Send,
    Weight,
)
from core.reference.kernels import KERNELS

MERGED_LINEAR, ROPE_ATTEND = "merged_linear", "rope_attend"
_PLAIN = dict(KERNELS)  # The compiler of torch 2.1 cannot look into a read-only mapping.


def add_norm(op: RmsNorm | LayerNorm, a: Tensor, b: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
    total = a + b
    return total, _PLAIN[op.name](op, total, *weights)


def gated(op: Activation, gate: Tensor, up: Tensor) -> Tensor:
    return _PLAIN[op.name](op, gate) * up


FUSED: Mapping[str, Any] = MappingProxyType(
    {
        # Linears on one input, as one matmul. Later kernels get non-contiguous slices of it.
        MERGED_LINEAR: KERNELS["linear"],
        **{f"add_{name}": add_norm for name in ("rms_norm", "offset_rms_norm", "layer_norm")},
        **{f"gated_{name}": gated for name in get_args(ActivationKind)},
    }
)
"""The reference of each fused kernel."""


class KernelCall(NamedTuple):
    """One invocation of a kernel, which computes one node or several fused ones."""

    name: str
    op: Any
    """The kernel's first argument."""
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    rope: Rope | None = None
    """The rope whose cos and sin the kernel takes, if any."""


Fusion = tuple[tuple[Node, ...], KernelCall]
"""A set of nodes, and the call that can replace them all, at the position of the first."""


def calls_of(
    graph: Graph, kernels: Container[str], given: Iterable[Fusion] = ()
) -> list[KernelCall]:
    """The graph's calls in execution order: those `given`, and each fusion that `kernels` names."""
    fused = {node: call if node is nodes[0] else None for nodes, call in given for node in nodes}
    wanted = any(name in kernels for name in (*FUSED, ROPE_ATTEND))
    for nodes, call in _fusions(graph) if wanted else ():
        if call.name in kernels and not any(node in fused for node in nodes):
            fused |= {node: call if node is nodes[0] else None for node in nodes}
    calls = (fused.get(node, unfused(node)) for node in graph.nodes)
    return [call for call in calls if call is not None]


def unfused(node: Node) -> KernelCall:
    rope = node.op if isinstance(node.op, Rope) else None
    return KernelCall(node.op.name, node.op, node.inputs, (node,), rope)


def _fusions(graph: Graph) -> Iterator[Fusion]:
    uses = Counter(weight for node in graph.nodes for weight in weights_of(node.op))
    for node in graph.nodes:
        yield from _neighbour_fusions(graph, node)
        yield from _linear_merges(graph, node, uses)


def _neighbour_fusions(graph: Graph, node: Node) -> Iterator[Fusion]:
    op, users = node.op, graph.users
    if isinstance(op, Add):
        for norm in users[node]:
            if (name := f"add_{norm.op.name}") in FUSED:
                yield (node, norm), KernelCall(name, norm.op, node.inputs, (node, norm))
    elif isinstance(op, Multiply):
        for gate, up in node.inputs, node.inputs[::-1]:
            if isinstance(gate.op, Activation) and users[gate] == [node]:
                name = f"gated_{gate.op.name}"
                yield (node, gate), KernelCall(name, gate.op, (*gate.inputs, up), (node,))
    elif isinstance(op, Attention):
        q, k, v = node.inputs
        unshared = users[q] == users[k] == [node]
        if unshared and isinstance(q.op, Rope) and q.op == k.op and q.op.head_size == op.head_size:
            inputs = (*q.inputs, *k.inputs, v)
            yield (node, q, k), KernelCall(ROPE_ATTEND, op, inputs, (node,), q.op)


def _linear_merges(graph: Graph, node: Node, uses: Counter[Weight]) -> Iterator[Fusion]:
    alike: dict[tuple[bool, Encoding | None], tuple[Node, ...]] = defaultdict(tuple)
    for user in graph.users[node]:
        # A tied weight cannot join two merged tensors, and a communicator is never given a slice.
        tied = any(uses[weight] > 1 for weight in weights_of(user.op))
        sent = any(isinstance(each.op, (AllReduce, AllGather, Send)) for each in graph.users[user])
        if isinstance(user.op, Linear) and not tied and not sent:
            alike[user.op.bias is None, user.op.weight.encoding] += (user,)
    for group in alike.values():
        if len(group) > 1:
            yield group, KernelCall(MERGED_LINEAR, tuple(each.op for each in group), (node,), group)
