"""Decides how a worker runs each op: by its own kernel, by a decomposition, or by the reference."""

from __future__ import annotations

import logging

from core.config import EngineConfig
from core.graph import ops
from core.graph.nodes import Graph
from core.graph.rewrites import decompose
from core.plugin import OPS, Capabilities

log = logging.getLogger(__name__)


def has_reference(op: ops.Op) -> bool:
    """Whether the op may run by its reference. A worker must name any op of the first release."""
    return op.name not in OPS and (op.name in ops.OPS or op.reference is not None)


def _runs(op: ops.Op, capabilities: Capabilities) -> bool:
    by_reference = capabilities.runs_references and op.name not in capabilities.declined_ops
    return op.name in capabilities.ops or (by_reference and has_reference(op))


def simplify(graph: Graph, capabilities: Capabilities) -> Graph:
    """Decompose ops into the worker's kernels. One that it still cannot run may use references."""
    graph = decompose(graph, lambda op: op.name in capabilities.ops)
    return decompose(graph, lambda op: _runs(op, capabilities))


def missing_ops(graph: Graph, capabilities: Capabilities) -> list[ops.Op]:
    """An op of each name that the worker has no way to run as it stands."""
    lacking = {node.op.name: node.op for node in graph.nodes if not _runs(node.op, capabilities)}
    return [lacking[name] for name in sorted(lacking)]


def lower(graph: Graph, capabilities: Capabilities, config: EngineConfig) -> Graph:
    """The graph to give the worker. Logs the ops that have no kernel of the worker's."""
    lowered = simplify(graph, capabilities)
    if missing_ops(lowered, capabilities):
        return lowered  # `check_graph` refuses it.
    before, after = ({node.op.name for node in each.nodes} for each in (graph, lowered))
    decomposed, by_reference = sorted(before - after), sorted(after - capabilities.ops)
    if by_reference and config.batch_invariant:
        raise ValueError(
            f"The {config.device} plugin has no kernel for {', '.join(by_reference)}, and the "
            "reference cannot promise the same bits in any batch; leave out batch_invariant"
        )
    for names, way in (decomposed, "as several simpler ops"), (by_reference, "in plain torch"):
        if names:
            log.warning(
                "These ops have no %s kernel and take a slow path, %s: %s",
                *(config.device, way, ", ".join(names)),
            )
    return lowered
