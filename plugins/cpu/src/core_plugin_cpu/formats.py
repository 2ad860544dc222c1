"""The format in which each value is written, which follows from what reads it."""

from __future__ import annotations

from collections.abc import Iterator

from core.plugin import (
    AllGather,
    AllReduce,
    AxialRope,
    Concat,
    Experts,
    GatedDelta,
    Graph,
    Input,
    LatentAttention,
    Linear,
    Lora,
    Node,
    Op,
    PickGroups,
    Receive,
    RmsNorm,
    Rope,
    Route,
    RoutedExperts,
    SsmScan,
    Weight,
)
from core_plugin_cpu.builder import FLOAT32, Builder

ONLY_FLOAT32 = (
    Rope,
    AllReduce,
    AllGather,
    Receive,
    Input,
    Route,
    GatedDelta,
    SsmScan,
    LatentAttention,
    AxialRope,
    PickGroups,
    Concat,
    Lora,
)


def format_for(builder: Builder, graph: Graph, node: Node, op: Op, writer: Weight | None) -> int:
    """That of `node`'s readers, if all are matmuls that agree on one, and `op` can write it."""
    weights = _multipliers(graph, node)
    formats = {builder.operand_format(w) if w else FLOAT32 for w in weights} or {FLOAT32}
    if isinstance(op, ONLY_FLOAT32) or (isinstance(op, RmsNorm) and op.per_head):
        formats.add(FLOAT32)
    if writer:
        formats.add(builder.operand_format(writer))
    return formats.pop() if len(formats) == 1 else FLOAT32


def is_rounded(builder: Builder, graph: Graph, node: Node) -> bool:
    """Whether it is in bfloat16, or all that reads it rounds it more coarsely."""
    in_bytes = [w is not None and builder.codings[w].rotated for w in _multipliers(graph, node)]
    return builder.engine.dtype == "bfloat16" or all(in_bytes or [False])


def _multipliers(graph: Graph, node: Node) -> Iterator[Weight | None]:
    """The weights that multiply `node`, and None for each other use of it."""
    for user in graph.users[node]:
        if node in user.inputs[1:]:
            yield None
        elif isinstance(user.op, Experts | RoutedExperts):
            yield from user.op.up
        else:
            yield user.op.weight if isinstance(user.op, Linear) else None
