"""Decides in which form a worker gets each matrix: quantised as it is, newly so, or as floats."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from core.config import EngineConfig
from core.executor.memory import size_text
from core.graph.nodes import Graph
from core.graph.rewrites import with_weights
from core.graph.roles import Role, matrix_roles
from core.plugin import Capabilities, Settings
from core.weights.dtypes import itemsize
from core.weights.quant.base import MIN_GROUP
from core.weights.quant.rounded import rounded
from core.weights.quantized import stored_bits
from core.weights.weight import Weight, as_floats, quantized_bytes

log = logging.getLogger(__name__)


class WeightForms:
    """Rounds matrices unless the worker does that, and hides the encodings that it lacks."""

    def __init__(self, graph: Graph, capabilities: Capabilities, config: EngineConfig) -> None:
        self._wanted = None if config.rounding in capabilities.quantizations else config.rounding
        self._roles = matrix_roles(graph) if self._wanted else {}
        self._kinds = frozenset() if config.dequantize else capabilities.encodings

    def __call__(self, weight: Weight, values: Weight) -> Weight:
        """`values`, as the worker must get them in the place of the graph's `weight`."""
        if self._wanted:
            values = _rounded(values, self._roles.get(weight), self._wanted)
        encoding = values.encoding
        return as_floats(values) if encoding and encoding.kind not in self._kinds else values

    def report_unrounded(self) -> None:
        wanted, roles = self._wanted or "", self._roles.items()
        if left := [w for w, role in roles if role and not _rounded(w, role, wanted).encoding]:
            log.warning(
                "%d matrices, such as %s, are not rounded to %s: their widths do not divide by %d",
                *(len(left), left[0].name, wanted, MIN_GROUP),
            )


def prepare_weights(graph: Graph, capabilities: Capabilities, config: EngineConfig) -> Graph:
    """The graph with each weight in the form in which the worker gets it."""
    forms = WeightForms(graph, capabilities, config)
    forms.report_unrounded()
    return with_weights(graph, lambda weight: forms(weight, weight))


def _rounded(weight: Weight, role: Role | None, wanted: str) -> Weight:
    bits = 4 if wanted == "int4" and role != "vocabulary" else 8
    given = weight.encoding
    if role is None or (given and stored_bits(given) <= bits):
        return weight
    return rounded(weight, bits)


def report_expanded(
    graphs: Sequence[Graph], settings: Settings, capabilities: Capabilities, config: EngineConfig
) -> None:
    """Log what it costs that some quantised matrices will be held as floats."""
    expanded = [
        (weight, size)
        for graph in graphs
        for weight in graph.weights
        if (size := quantized_bytes(weight))
        if not (weight.encoding and capabilities.keeps_quantized)
    ]
    if not expanded or config.dequantize or settings.quantization:
        return
    floats = sum(weight.size for weight, _ in expanded) * itemsize(settings.dtype)
    log.warning(
        "The %s plugin cannot keep %d matrices quantised, such as %s: in %s they take %s, not %s",
        *(config.device, len(expanded), expanded[0][0].name, settings.dtype),
        *(size_text(floats), size_text(sum(size for _, size in expanded))),
    )
