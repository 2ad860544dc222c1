"""Pipeline parallelism: each rank runs some of the layers, and hands one value to the next."""

from __future__ import annotations

from dataclasses import replace

from core.graph import ops
from core.graph.nodes import Graph, Node


def cut_into_stages(graph: Graph, ranks: range) -> list[Graph]:
    """A graph for each of `ranks`. Early stages get leftover layers: the last has the head."""
    if len(ranks) == 1:
        return [graph]
    recomputed = _recomputed(graph)
    points = _cut_points(graph, recomputed)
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
            moved[node] = Node(ops.Receive(sender), (), node.width, picked=False)
    if labels := [label for stage in stages for label in stage.outputs]:
        raise ValueError(
            f"Only the last stage of a pipeline returns values, and the output {labels[0]!r} lies "
            "before it; lower pipeline_parallel_size"
        )
    return [*stages, Graph.ending_at(moved[graph.output])]


def _recomputed(graph: Graph) -> set[Node]:
    """Values that depend on no cache, such as embeddings. Each stage that needs one computes it."""
    found: set[Node] = set()
    for node in graph.body:
        if node.op.cache is None and found.issuperset(node.inputs):
            found.add(node)
    return found


def _cut_points(graph: Graph, recomputed: set[Node]) -> list[Node]:
    """Cut points between layers, where the residual stream is the only live value."""
    points: list[Node] = []
    unread: dict[Node, int] = {}  # For each live value, how many reads of it remain.
    latest = None
    for node in graph.body:
        if node in recomputed:
            continue
        if node.op.cache:
            if latest is not None:
                points.append(latest)
            latest = None
        for source in node.inputs:
            if source not in recomputed:
                unread[source] -= 1
                if not unread[source]:
                    del unread[source]
        unread[node] = len(graph.users[node])
        if len(unread) == 1 and graph.users[node][1:]:
            latest = node
    return points
