"""A graph's named inputs and outputs, which cross to native code side by side in wide rows."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from core.plugin import Graph, StepPlan

Floats = NDArray[np.float32]


class Row:
    """The columns of each label."""

    def __init__(self, widths: Mapping[str, int]) -> None:
        self.columns: dict[str, slice] = {}
        self.width = 0
        for label, width in widths.items():
            self.columns[label] = slice(self.width, self.width + width)
            self.width += width


class NamedValues:
    def __init__(self, graph: Graph) -> None:
        self.inputs = Row(graph.inputs)
        self.outputs = [
            Row({label: n.width for label, n in graph.outputs.items() if n.picked == picked})
            for picked in (False, True)
        ]
        """Those with a row for every token, and those with one for each that is picked."""

    def pack_inputs(self, plan: StepPlan) -> bytes:
        rows = np.zeros((len(plan.batch.tokens), self.inputs.width), np.float32)
        for label, columns in self.inputs.columns.items():
            if plan.inputs and (given := plan.inputs.get(label)) is not None:
                if given.shape != (wanted := rows[:, columns].shape):
                    raise ValueError(f"The input {label!r} must be {wanted}, not {given.shape}")
                rows[:, columns] = given
        return rows.tobytes()

    def output_bytes(self, plan: StepPlan) -> int:
        every, picked = self.outputs
        return 4 * (len(plan.batch.tokens) * every.width + len(plan.rows) * picked.width)

    def unpack_outputs(self, plan: StepPlan, data: bytearray, at: int) -> dict[str, Floats] | None:
        values: dict[str, Floats] = {}
        for row, count in zip(self.outputs, (len(plan.batch.tokens), len(plan.rows)), strict=True):
            rows: Floats = np.ndarray((count, row.width), np.float32, data, at)
            values |= {label: rows[:, columns].copy() for label, columns in row.columns.items()}
            at += rows.nbytes
        return values or None
