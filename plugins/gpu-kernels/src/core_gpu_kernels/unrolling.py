"""Runs a step with a few tokens per sequence as a decode step, which has a captured graph.

Speculative decoding makes mostly such steps, and launched kernel by kernel they would leave the GPU
waiting for the host. Each token becomes a sequence that shares its original's blocks. That is sound
for `PagedAttention`, which writes all of a step's keys before it reads any.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from core.plugin import SPARE_BLOCK, Batch, Shape, StepPlan

MAX_REREAD = 1 << 16
"""The most extra context tokens to read: unrolled tokens no longer share a pass over their keys."""


def unrolled(plan: StepPlan, shapes: tuple[Shape, ...]) -> StepPlan:
    """The plan, unrolled and padded to the smallest shape that fits; or unchanged, if faster."""
    batch, count, rows = plan.batch, len(plan.batch.tokens), len(plan.rows)
    width = batch.block_table.shape[1]
    if count > shapes[-1].tokens or not batch.cached.all():  # First chunks keep the prefill tile.
        return plan
    shape = next((s for s in shapes if s.tokens >= max(count, rows) and s.blocks >= width), None)
    positions = batch.positions()
    if shape is None or positions.sum() - positions[batch.starts[1:] - 1].sum() > MAX_REREAD:
        return plan

    tokens, cached, picked = np.zeros((3, shape.tokens), np.int32)
    tokens[:count], cached[:count], picked[:rows] = batch.tokens, positions, plan.rows
    table = np.full((shape.sequences, shape.blocks), SPARE_BLOCK, np.int32)
    table[:count, :width] = batch.block_table.repeat(np.diff(batch.starts), 0)
    starts = np.arange(shape.sequences + 1, dtype=np.int32).clip(max=count)
    return replace(
        plan, batch=Batch(tokens, starts, cached, table, batch.block_size, shape), rows=picked
    )
