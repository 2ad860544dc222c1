"""The sizes of step that have a graph, and padding a step to the smallest that holds it.

Kernels read lengths and block tables on the device, so a shape has no context, and a mixed step
needs only room for its tokens. That is why the worker pads for itself and declares no `Buckets`.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from core.plugin import SPARE_BLOCK, SPARE_SLOT, Batch, Settings, Shape, StepPlan
from core_gpu_kernels.tuning import Tuning, tiles


def ladder(tuning: Tuning, settings: Settings, *, decodes: bool, mixed: bool) -> tuple[Shape, ...]:
    """Smallest first. Only a shape for decodes has as many sequences as tokens."""
    most, blocks = settings.max_num_seqs, tiles(settings.max_model_len, settings.block_size)
    rows, shapes = max(most, settings.max_scored_rows), set()
    for size in tuning.decode_buckets if decodes else ():
        count = min(size, most, settings.max_num_batched_tokens)
        shapes.add(Shape(count, count, blocks, count))
    for size in tuning.mixed_buckets if mixed else ():
        if (tokens := min(size, settings.max_num_batched_tokens)) > 1:
            shapes.add(Shape(min(tokens - 1, most), tokens, blocks, min(tokens, rows)))
    return tuple(sorted(shapes, key=lambda shape: (shape.tokens, -shape.sequences)))


def smallest(plan: StepPlan, shapes: tuple[Shape, ...]) -> Shape | None:
    tokens, sequences, rows = len(plan.batch.tokens), len(plan.batch.cached), len(plan.rows)
    for shape in shapes:
        fits = shape.tokens >= tokens and shape.sequences >= sequences and shape.rows >= rows
        if fits and (tokens == sequences or shape.tokens != shape.sequences):
            return shape
    return None


def padded(plan: StepPlan, shape: Shape, tables: bool) -> StepPlan:
    """Only core's references need `tables` with a row for each empty sequence."""
    batch, sequences = plan.batch, shape.sequences
    slots, windows = batch.state_slots, batch.window_tables
    batch = Batch(
        _longer(batch.tokens, shape.tokens, 0),
        _longer(batch.starts, sequences + 1, len(batch.tokens)),
        _longer(batch.cached, sequences, 0),
        batch.block_table,
        batch.block_size,
        shape,
        windows,
        None if slots is None else _longer(slots, sequences, SPARE_SLOT),
    )
    if tables:
        batch.block_table = _longer(batch.block_table, sequences, SPARE_BLOCK)
        batch.window_tables = windows and {
            window: _longer(table, sequences, SPARE_BLOCK) for window, table in windows.items()
        }
    return replace(plan, batch=batch, rows=_longer(plan.rows, shape.rows, 0))


def _longer(values: NDArray[Any], size: int, fill: int) -> NDArray[Any]:
    if len(values) == size:
        return values
    longer = np.empty((size, *values.shape[1:]), values.dtype)
    longer[: len(values)], longer[len(values) :] = values, fill
    return longer
