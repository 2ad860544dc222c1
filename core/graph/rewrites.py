"""Rewrites that help every backend."""

from __future__ import annotations

from dataclasses import replace

from core.graph import ops
from core.graph.functions import pick
from core.graph.nodes import Graph, Node

ROW_WISE = (
    ops.Linear, ops.RmsNorm, ops.LayerNorm, ops.Activation, ops.Add, ops.Multiply,
    ops.Scale, ops.SoftCap, ops.Experts,
)  # fmt: skip


def pick_early(graph: Graph) -> Graph:
    """Drop rows that need no logits after the last attention. A prefill saves most of a layer."""
    late: set[Node] = set()  # Body nodes of which only the picked rows are ever read.
    for node in reversed(graph.body):
        if isinstance(node.op, ROW_WISE) and all(u.picked or u in late for u in graph.users[node]):
            late.add(node)

    moved: dict[Node, Node] = {}
    for node in graph.nodes:
        if node.picked or node in late:
            for source in node.inputs:
                moved.setdefault(source, pick(source))
            inputs = tuple(moved[source] for source in node.inputs)
            is_pick = isinstance(node.op, ops.Pick)
            moved[node] = inputs[0] if is_pick else replace(node, inputs=inputs, picked=True)
    return Graph.ending_at(moved[graph.output])
