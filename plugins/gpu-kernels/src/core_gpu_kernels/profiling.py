"""How much memory a model needs beside its KV cache, found by running its largest steps."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from core.plugin import (
    BIAS,
    DRAW,
    NO_TOKEN,
    SPARE_BLOCK,
    Batch,
    Graph,
    Paged,
    RoutedExperts,
    Settings,
    Shape,
    StepPlan,
)
from core_gpu_kernels.gpu import Gpu, Usage

SLACK = 256 << 20
"""For fragmentation, and for kernels that are first loaded later."""
MAX_PER_GRAPH = 8 << 20
"""A cap on a graph's memory outside torch. Any more is put down to another process."""
COSTLIEST_CHUNK = 64
"""With chunks of this length, the references hold the most for a sequence and a token at once."""


def max_logit_rows(settings: Settings) -> int:
    """The most rows of logits in any step."""
    rows = min(settings.max_num_batched_tokens, settings.max_num_seqs + settings.max_scored_rows)
    return max([rows, *(shape.rows for shape in settings.shapes)])


def peak_bytes(
    gpu: Gpu, before: Usage, graph: Graph, settings: Settings, run: Callable[[StepPlan], object]
) -> int:
    """Peak memory use since `before`, measured by running the largest steps."""
    gpu.trim()
    gpu.api.reset_peak_memory_stats()
    for plan in _largest_step(settings), *_steps_for_references(graph, settings):
        run(plan)
    peak: int = gpu.api.max_memory_reserved()
    return peak - before.reserved + gpu.usage().since(before).outside + SLACK


def graph_bytes(
    gpu: Gpu, graph: Graph, settings: Settings, run: Callable[[StepPlan], object]
) -> int:
    """Memory for all graphs, estimated from the largest: the others reuse its working memory."""
    shapes, largest = settings.shapes, settings.shapes[-1]
    before = gpu.usage()
    run(_decode_step(settings, largest))
    grown = gpu.usage().since(before)
    outputs = grown.tensors * sum(shape.rows for shape in shapes[:-1]) // largest.rows
    reserved = grown.reserved
    if gathering := [shape for shape in shapes[:-1] if shape.tokens <= _gathering_tokens(graph)]:
        run(_decode_step(settings, gathering[-1]))
        reserved = gpu.usage().since(before).reserved
    return reserved + outputs + min(grown.outside, MAX_PER_GRAPH) * len(shapes)


def _largest_step(settings: Settings) -> StepPlan:
    tokens, sequences = settings.max_num_batched_tokens, settings.max_num_seqs
    return _step(settings, np.arange(sequences + 1) * tokens // sequences)


def _steps_for_references(graph: Graph, settings: Settings) -> Iterator[StepPlan]:
    """Unlike our kernels, core's references need memory that depends on more than the tokens."""
    tokens, context = settings.max_num_batched_tokens, settings.max_model_len
    if few := min(_gathering_tokens(graph), tokens, context):
        yield _step(settings, np.array([0, few]))
    caches = [cache for node, cache in graph.caches.items() if node not in graph.attentions]
    if not caches:
        return
    reads_context = any(isinstance(cache, Paged) for cache in caches)
    chunks = tokens // settings.max_num_seqs, COSTLIEST_CHUNK, tokens
    for chunk in sorted({min(chunk, tokens, context) for chunk in chunks}):
        starts = chunk * np.arange(min(tokens // chunk, settings.max_num_seqs) + 1)
        yield _step(settings, starts, cached=context - chunk if reads_context else 0)
    if settings.shapes and settings.enforce_eager:  # They read a bucket's padding too.
        yield _decode_step(settings, settings.shapes[-1])


def _gathering_tokens(graph: Graph) -> int:
    """The most tokens for which a reference copies the chosen experts, and does not run all."""
    ops = [node.op for node in graph.nodes if isinstance(node.op, RoutedExperts)]
    return max(((len(op.up) - 1) // op.chosen for op in ops), default=0)


def _step(settings: Settings, starts: NDArray[Any], cached: int = 0) -> StepPlan:
    blocks = -(-(cached + int(np.diff(starts).max())) // settings.block_size)
    plan = _greedy(_batch(starts, blocks, settings), min(max_logit_rows(settings), starts[-1]))
    plan.batch.cached += cached
    # Penalties need a copy of the logits.
    plan.history, plan.draws["history_stop"] = np.zeros(1, np.int32), 1
    return plan


def _decode_step(settings: Settings, shape: Shape) -> StepPlan:
    batch = _batch(np.arange(shape.sequences + 1), shape.blocks, settings)
    batch.shape = shape
    return _greedy(batch, shape.rows)


def _batch(starts: NDArray[Any], blocks: int, settings: Settings) -> Batch:
    """A dummy batch that uses only the spare block, so that a one-block KV cache will do."""
    sequences = len(starts) - 1
    return Batch(
        tokens=np.zeros(starts[-1], np.int32),
        starts=starts.astype(np.int32),
        cached=np.zeros(sequences, np.int32),
        block_table=np.full((sequences, blocks), SPARE_BLOCK, np.int32),
        block_size=settings.block_size,
    )


def _greedy(batch: Batch, rows: int) -> StepPlan:
    draws = np.zeros(rows, DRAW)
    draws["token"], draws["logprobs"], draws["mask"] = NO_TOKEN, -1, -1
    draws["top_p"] = draws["repetition_penalty"] = 1
    nothing = np.zeros(0, np.int32), np.zeros(0, BIAS), np.zeros((0, 0), np.uint32)
    return StepPlan(batch, np.arange(rows, dtype=np.int32), draws, *nothing)
