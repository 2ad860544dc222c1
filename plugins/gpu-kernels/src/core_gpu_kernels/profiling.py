"""How much memory a model needs beside its KV cache, found by running its largest steps."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from core.plugin import BIAS, DRAW, NO_TOKEN, SPARE_BLOCK, Batch, Settings, Shape, StepPlan
from core_gpu_kernels.gpu import Gpu, Usage

SLACK = 256 << 20
"""For fragmentation, and for kernels that are first loaded later."""
MAX_PER_GRAPH = 8 << 20
"""A cap on a graph's memory outside torch. Any more is put down to another process."""


def max_logit_rows(settings: Settings) -> int:
    """The most rows of logits in any step."""
    return min(settings.max_num_batched_tokens, settings.max_num_seqs + settings.max_scored_rows)


def peak_bytes(gpu: Gpu, before: Usage, least: int, run: Callable[[], object]) -> int:
    """Peak memory use since `before`, through `run`. Its tensors count as `least` or more."""
    gpu.trim()
    gpu.api.reset_peak_memory_stats()
    run()
    peak: int = gpu.api.max_memory_reserved()
    return max(peak - before.reserved, least) + gpu.usage().since(before).outside + SLACK


def graph_bytes(gpu: Gpu, shapes: tuple[Shape, ...], capture: Callable[[Shape], object]) -> int:
    """Memory for all graphs, estimated from three: the others reuse their working memory."""
    before = gpu.usage()

    def kept(shape: Shape) -> int:
        then = gpu.usage()
        capture(shape)
        return gpu.usage().since(then).tensors

    kept(shapes[-1])  # The first also makes what all share, such as a workspace for products.
    outputs = 0.0
    if others := shapes[:-1]:
        large = max(others, key=lambda shape: (shape.rows, shape.tokens))
        shares = (max(each.tokens / large.tokens, each.rows / large.rows) for each in others)
        outputs = kept(large) * (sum(shares) - 1) + kept(others[0]) * (len(others) - 1)
    grown = gpu.usage().since(before)
    return grown.reserved + int(outputs) + min(grown.outside, MAX_PER_GRAPH) * len(shapes)


def largest_step(settings: Settings, logprobs: bool = False) -> StepPlan:
    """No graph holds the kernels for `logprobs`, so the first step to want them compiles them."""
    tokens, sequences = settings.max_num_batched_tokens, settings.max_num_seqs
    starts = np.unique(np.arange(sequences + 1) * tokens // sequences)
    plan = dummy_step(settings, starts, max_logit_rows(settings))
    if logprobs:
        plan.draws["logprobs"][0] = 0
    return plan


def dummy_step(settings: Settings, starts: NDArray[Any], rows: int) -> StepPlan:
    """A greedy step that uses only the spare block, so that a KV cache of one block will do."""
    sequences, blocks = len(starts) - 1, -(-int(np.diff(starts).max()) // settings.block_size)
    batch = Batch(
        tokens=np.zeros(starts[-1], np.int32),
        starts=starts.astype(np.int32),
        cached=np.zeros(sequences, np.int32),
        block_table=np.full((sequences, blocks), SPARE_BLOCK, np.int32),
        block_size=settings.block_size,
    )
    draws = np.zeros(rows, DRAW)
    draws["token"], draws["logprobs"], draws["mask"] = NO_TOKEN, -1, -1
    draws["top_p"] = draws["repetition_penalty"] = 1
    nothing = np.zeros(0, np.int32), np.zeros(0, BIAS), np.zeros((0, 0), np.uint32)
    return StepPlan(batch, np.arange(rows, dtype=np.int32), draws, *nothing)
