"""Runs a step with a few tokens per sequence as a decode step, which has a captured graph.

Speculative decoding makes mostly such steps, and launched kernel by kernel they would leave the GPU
waiting for the host. Each token becomes a sequence that shares its original's blocks. That is sound
for `PagedAttention`, which writes all of a step's keys before it reads any. No graph with another
kind of cache is unrolled: a recurrent op, above all, must take a sequence's tokens in order.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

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
    windows = batch.window_tables
    decodes = replace(
        batch,
        tokens=tokens,
        starts=np.arange(shape.sequences + 1, dtype=np.int32).clip(max=count),
        cached=cached,
        block_table=_by_token(batch.block_table, batch, shape),
        window_tables=windows and {n: _by_token(each, batch, shape) for n, each in windows.items()},
        shape=shape,
    )
    return replace(plan, batch=decodes, rows=picked)  # Its inputs already have a row a token.


def _by_token(table: NDArray[np.int32], batch: Batch, shape: Shape) -> NDArray[np.int32]:
    rows = np.full((shape.sequences, shape.blocks), SPARE_BLOCK, np.int32)
    rows[: len(batch.tokens), : table.shape[1]] = table.repeat(np.diff(batch.starts), 0)
    return rows
