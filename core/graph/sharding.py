"""One graph for each rank. Sharding is derived from the graph, so models need no annotations."""

from __future__ import annotations

from core.graph.nodes import Graph
from core.graph.pipeline import cut_into_stages
from core.graph.tensor_parallel import Cut, split_layers
from core.weights.weight import cut


def shard(graph: Graph, tensor_size: int, pipeline_size: int, cut: Cut = cut) -> list[Graph]:
    """The graph of rank `stage * tensor_size + index`, for each stage and each index in it."""
    pipelines = [
        cut_into_stages(tensor_shard, range(index, tensor_size * pipeline_size, tensor_size))
        for index, tensor_shard in enumerate(split_layers(graph, tensor_size, cut))
    ]
    return [graph for stage in zip(*pipelines, strict=True) for graph in stage]
