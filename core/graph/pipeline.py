"""Pipeline parallelism: each rank runs some of the layers, and hands one value to the next."""

from __future__ import annotations

from dataclasses import replace

from core.graph import ops
from core.graph.nodes import Graph, Node


def cut_into_stages(graph: Graph, ranks: range) -> list[Graph]:
    """A graph for each of `ranks`. Early stages get leftover layers: the last has the head."""
    if len(ranks) == 1:
        return [graph]
    points = _cut_points(graph)
    layers = len(points) + 1
    if len(ranks) > layers:
        raise ValueError(
            f"This model can be cut into at most {layers} stage{'s' * (layers > 1)}, not "
            f"{len(ranks)}; set pipeline_parallel_size to {layers}{' or less' * (layers > 1)}"
        )
    each, spare = divmod(layers, len(ranks))
    cuts = [points[stage * each + min(stage, spare) - 1] for stage in range(1, len(ranks))]

    stages: list[Graph] = []
    moved: dict[Node, Node] = {}
    for node in graph.nodes:
        moved[node] = replace(node, inputs=tuple(moved[source] for source in node.inputs))
        if node in cuts:
            sender, receiver = ranks[len(stages) : len(stages) + 2]
            send = Node(ops.Send(receiver), (moved[node],), node.width, picked=False)
            stages.append(Graph.ending_at(send))
            moved = {node: Node(ops.Receive(sender), (), node.width, picked=False)}
    return [*stages, Graph.ending_at(moved[graph.output])]


def _cut_points(graph: Graph) -> list[Node]:
    """Cut points between layers, where the residual stream is the only live value."""
    points: list[Node] = []
    unread: dict[Node, int] = {}  # For each live value, how many reads of it remain.
    latest, attended = None, False
    for node in graph.body:
        if isinstance(node.op, ops.Attention):
            if latest is not None:
                points.append(latest)
            latest, attended = None, True
        for source in node.inputs:
            unread[source] -= 1
            if not unread[source]:
                del unread[source]
        unread[node] = len(graph.users[node])
        if attended and len(unread) == 1:
            latest = node
    return points
