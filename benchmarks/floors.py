"""The least that a step of a model must read and compute, from its graph."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from core.config import EngineConfig
from core.graph import ops
from core.loader.model_info import load_model_info
from core.plugin import Graph
from core.weights.weight import quantized_bytes

BYTES_PER_VALUE = 2


class Work(NamedTuple):
    bytes: float
    operations: float


def graph_of(folder: Path, dummy: bool = False) -> Graph:
    given: dict[str, Any] = {"model": str(folder), "load_format": "dummy" if dummy else "auto"}
    return load_model_info(EngineConfig(**given, skip_tokenizer_init=True)).graph


def step_work(
    graph: Graph, chunks: Sequence[tuple[int, int]], cache_itemsize: int = BYTES_PER_VALUE
) -> Work:
    """`chunks` has each sequence's cached and new tokens. Experts are chosen evenly.

    Left out are the activations, and all operations but those of products with weights and of
    grouped-query attention.
    """
    tokens = sum(new for _, new in chunks)
    read, operations = 2.0 * graph.state_bytes * len(chunks), 0.0
    for node in graph.nodes:
        op, rows = node.op, len(chunks) if node.picked else tokens
        used = op.chosen / len(op.up) if isinstance(op, ops.Experts | ops.RoutedExperts) else 1
        for weight in () if isinstance(op, ops.Embed) else ops.weights_of(op):
            size = quantized_bytes(weight) or BYTES_PER_VALUE * weight.size
            read += size * (1 - (1 - used) ** rows)
            operations += 2 * weight.size * used * rows
        if isinstance(cache := op.cache, ops.Paged):
            width = op.heads * op.head_size if isinstance(op, ops.GroupedQuery) else 0
            for cached, new in chunks:
                window = cache.window or cached + new
                read += cache_itemsize * sum(cache.widths) * (min(cached, window - 1) + new)
                operations += 4 * width * (_pairs(cached + new, window) - _pairs(cached, window))
    return Work(read, operations)


def _pairs(tokens: int, window: int) -> int:
    """Of a query and a key that it sees, among a sequence's first `tokens`."""
    full = min(tokens, window)
    return full * (full + 1) // 2 + (tokens - full) * window
