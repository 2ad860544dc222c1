"""A whole worker in numpy."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from core.numpy_reference.kernels import NUMPY_OPS
from core.numpy_reference.nodes import NumpyNodes
from core.numpy_reference.ops import Array, Kernel
from core.numpy_reference.working_memory import working_bytes
from core.plugin import (
    Capabilities,
    Footprint,
    Graph,
    GroupSizes,
    Memory,
    Node,
    Output,
    Parts,
    Settings,
    StepPlan,
    StepResult,
    Weight,
    host_memory,
    sample,
)


class NumpyWorker:
    """Runs a graph node by node on the host, in float32. It uses no attention part.

    Args:
        kernels: By op name, functions that replace those of `DEFINITIONS` or add to them. They are
            used as they are: only conformance checks them.
    """

    def __init__(self, parts: Parts, *, kernels: Mapping[str, Kernel] | None = None) -> None:
        self._parts, self._kernels, self._sizes = parts, dict(kernels or {}), GroupSizes()
        self._loaded: tuple[Graph, NumpyNodes] | None = None

    def capabilities(self) -> Capabilities:
        ops = NUMPY_OPS.union(self._kernels)
        return Capabilities(description=f"numpy {np.__version__}", dtypes=("float32",), ops=ops)

    def memory(self) -> Memory:
        return host_memory()

    def load(self, graph: Graph, settings: Settings) -> Footprint:
        nodes = NumpyNodes(graph, graph.nodes, settings, self._parts.communicator, self._kernels)
        self._loaded, held = (graph, nodes), nodes.footprint
        return replace(held, fixed=held.fixed + working_bytes(graph, settings))

    def size_groups(self, sizes: GroupSizes) -> None:
        self._sizes = sizes

    def start(self, blocks: int) -> None:
        self._model[1].start(blocks, self._sizes)

    def step(self, plan: StepPlan) -> Callable[[], StepResult]:
        graph, nodes = self._model
        values: dict[Node, Array] = {}
        for node in graph.nodes:
            values[node] = nodes.run(node, [values[each] for each in node.inputs], plan)
            for source in node.inputs:
                if graph.users[source][-1] is node and not isinstance(source.op, Output):
                    values.pop(source, None)
        if not self._parts.rank.samples:
            return lambda: StepResult(np.zeros(0, np.int32))
        result = sample(values[graph.output], plan, self._parts.generator)
        rows = {False: plan.batch.starts[-1], True: len(plan.draws)}  # Without any padding.
        named = {label: values[node][: rows[node.picked]] for label, node in graph.outputs.items()}
        result.outputs = named or None
        return lambda: result

    def update_weights(self, changes: Mapping[Weight, Weight]) -> None:
        self._model[1].update_weights(changes)

    def close(self) -> None:
        self._loaded = None

    @property
    def _model(self) -> tuple[Graph, NumpyNodes]:
        assert self._loaded is not None, "This call must come between load() and close()"
        return self._loaded
