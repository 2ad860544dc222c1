"""How much memory a model needs beside its KV cache, found by running its largest steps."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from core.plugin import (
    BIAS,
    DRAW,
    NO_TOKEN,
    SPARE_BLOCK,
    Batch,
    Settings,
    Shape,
    StepPlan,
)
from core_gpu_kernels.gpu import Gpu, Usage

SLACK = 256 << 20
"""For fragmentation, and for kernels that are first loaded later."""
MAX_PER_GRAPH = 8 << 20
"""A cap on a graph's memory outside torch. Any more is put down to another process."""


def max_logit_rows(settings: Settings) -> int:
    """The most rows of logits in any step."""
    rows = min(settings.max_num_batched_tokens, settings.max_num_seqs + settings.max_scored_rows)
    return max([rows, *(shape.rows for shape in settings.shapes)])


def peak_bytes(
    gpu: Gpu, before: Usage, settings: Settings, run: Callable[[StepPlan], object]
) -> int:
    """Peak memory use since `before`, measured by running the largest step."""
    gpu.trim()
    gpu.api.reset_peak_memory_stats()
    run(_largest_step(settings))
    peak: int = gpu.api.max_memory_reserved()
    return peak - before.reserved + gpu.usage().since(before).outside + SLACK


def graph_bytes(gpu: Gpu, settings: Settings, run: Callable[[StepPlan], object]) -> int:
    """Memory for all graphs, estimated from the largest: the others reuse its working memory."""
    shapes, largest = settings.shapes, settings.shapes[-1]
    before = gpu.usage()
    run(_decode_step(settings, largest))
    grown = gpu.usage().since(before)
    outputs = grown.tensors * sum(shape.rows for shape in shapes[:-1]) // largest.rows
    return grown.reserved + outputs + min(grown.outside, MAX_PER_GRAPH) * len(shapes)


def _largest_step(settings: Settings) -> StepPlan:
    tokens, sequences = settings.max_num_batched_tokens, settings.max_num_seqs
    starts = np.arange(sequences + 1) * tokens // sequences
    blocks = -(-int(np.diff(starts).max()) // settings.block_size)
    plan = _greedy(_batch(starts, blocks, settings), min(max_logit_rows(settings), tokens))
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
