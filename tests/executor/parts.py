"""The default parts, for tests that make a worker without a plugin."""

import torch

from core.executor.discovery import create_parts
from core.plugin import API_VERSION, Backend, Rank


def default_parts():
    return create_parts(Backend(name="plain", api=API_VERSION), Rank())


def compiling_whole():
    """A `capture` that allows no graph break, and the list of the graphs that it has traced."""
    graphs = []

    def capture(forward, inputs):
        def compiler(graph, inputs):
            graphs.append(graph)
            return graph

        return torch.compile(forward, backend=compiler, fullgraph=True, dynamic=False)

    torch._dynamo.reset()
    return capture, graphs
