"""The limits and the steps of a vision tower, which is an encoder with a row for each patch."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from core.config import EngineConfig
from core.executor import buckets, microbatches
from core.executor.lowering import missing_ops, simplify
from core.executor.negotiate import check_graph
from core.graph.nodes import Graph
from core.graph.ops import Pick, PickGroups
from core.plugin import (
    SPARE_BLOCK,
    Batch,
    Capabilities,
    DType,
    Settings,
    Shape,
    StepPlan,
    StepResult,
)
from core.plugin.step import Floats, Ints, greedy_plan

log = logging.getLogger(__name__)

MAX_SEQUENCES = 256
SMALLEST_BUCKET = 256
MOST_WARMED_ROWS = 4096
"""A larger shape is compiled when an image first needs it: few do, and it costs the square."""


class Tower(NamedTuple):
    graph: Graph
    max_rows: int
    """The most rows in one step."""
    min_rows: int = 1


def tower_config(config: EngineConfig) -> EngineConfig:
    """A tower is not rounded. A tile always runs alone, so no batch can change its bits."""
    return config.model_copy(update={"quantization": None, "batch_invariant": False})


def with_room_for(run: int, config: EngineConfig, capabilities: Capabilities) -> EngineConfig:
    """Enlarge steps that could not hold `run` tokens, which see each other, beside any decode."""
    tokens = config.max_num_batched_tokens or capabilities.default_max_num_batched_tokens
    if tokens > run:
        return config
    sequences = min(config.max_num_seqs or capabilities.default_max_num_seqs, tokens)
    log.warning(
        "This model computes the %d tokens of an image in one step, so max_num_batched_tokens is "
        "%d instead of %d; language_model_only would keep it",
        *(run, run + sequences, tokens),
    )
    limits = {"max_num_batched_tokens": run + sequences, "max_num_seqs": sequences}
    return config.model_copy(update=limits)


def tower_settings(
    tower: Tower, capabilities: Capabilities, dtype: DType, block_size: int, eager: bool = False
) -> Settings:
    """The plugin's buckets are sized for text, so a tower's halve from `max_rows` instead."""
    is_static = capabilities.buckets is not None and not capabilities.buckets.decode_only
    max_rows, smallest = tower.max_rows, max(tower.min_rows, SMALLEST_BUCKET)
    halvings = range(max(max_rows // smallest, 1).bit_length()) if is_static else ()
    sizes = sorted(-(-max_rows >> count) for count in halvings)
    picks = (node.op for node in tower.graph.head if isinstance(node.op, Pick | PickGroups))
    group = min(op.count if isinstance(op, PickGroups) else 1 for op in picks)
    return Settings(
        dtype=dtype,
        block_size=block_size,
        max_model_len=max_rows,
        max_num_seqs=1 if is_static else min(MAX_SEQUENCES, max_rows),
        max_num_batched_tokens=max_rows,
        max_scored_rows=max_rows // group,
        enforce_eager=eager,
        shapes=tuple(Shape(1, n, -(-n // block_size), n // group) for n in sizes),
        logits_only=True,
    )


def why_no_images(
    capabilities: Capabilities, decoder: Graph, tower: Graph, config: EngineConfig
) -> str | None:
    """Why a worker cannot run this decoder and tower, or None if it can. It reads no weights."""
    for what, graph in ("its decoder", decoder), ("its vision tower", tower):
        simple = simplify(graph, capabilities)
        if missing := [op.name for op in missing_ops(simple, capabilities)]:
            return f"{what} needs {', '.join(missing)}, which the {config.device} plugin lacks"
        try:
            check_graph(simple, capabilities, config.device)
        except ValueError as error:
            return f"the {config.device} plugin cannot run {what} ({error})"
        by_reference = sorted({node.op.name for node in simple.nodes} - capabilities.ops)
        if by_reference and config.batch_invariant and graph is decoder:
            return (
                f"the {config.device} plugin has no kernel for {', '.join(by_reference)}, and the "
                "reference cannot promise the same bits in any batch, as batch_invariant asks"
            )
    return None


def encode(
    run: Callable[[StepPlan], StepResult],
    settings: Settings,
    inputs: Mapping[str, Floats],
    starts: Ints,
    rows: Ints,
) -> Floats:
    """The tower's output at `rows`, in as few steps as its settings allow."""
    starts, rows = np.asarray(starts, np.int32), np.asarray(rows, np.int32)
    count, lengths = int(starts[-1]), np.diff(starts)
    if count > settings.max_model_len:
        raise ValueError(f"The tower takes {settings.max_model_len} rows at a time, not {count}")
    width = -(-int(lengths.max()) // settings.block_size)
    table = np.full((len(lengths), width), SPARE_BLOCK, np.int32)
    tokens, cached = np.zeros(count, np.int32), np.zeros(len(lengths), np.int32)
    ordered, places = np.unique(rows, return_inverse=True)
    plan = greedy_plan(Batch(tokens, starts, cached, table, settings.block_size), ordered)
    plan = replace(plan, inputs=inputs, return_logits=True)

    def padded(part: StepPlan) -> StepPlan:
        holding = [shape for shape in settings.shapes if shape.tokens >= len(part.batch.tokens)]
        return buckets.pad(part, holding[0]) if holding else part

    cuts = [*starts[: -1 : settings.max_num_seqs].tolist(), count]
    parts = microbatches.parts(plan, cuts) if len(cuts) > 2 else [plan]
    outputs = microbatches.join(plan, [run(padded(part)) for part in parts]).logits
    assert outputs is not None, "The plan set return_logits, but the worker returned no logits"
    return outputs if np.array_equal(ordered, rows) else outputs[places]
