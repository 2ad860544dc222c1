"""A graph's named inputs and outputs. Only the inputs that a step has cross to native code."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from core.plugin import Graph, StepPlan

Floats = NDArray[np.float32]


class Row:
    """Outputs come side by side in wide rows. These are the columns of each label."""

    def __init__(self, widths: Mapping[str, int]) -> None:
        self.columns: dict[str, slice] = {}
        self.width = 0
        for label, width in widths.items():
            self.columns[label] = slice(self.width, self.width + width)
            self.width += width


class NamedValues:
    def __init__(self, graph: Graph) -> None:
        self.indices = {label: index for index, label in enumerate(graph.inputs)}
        self._widths = graph.inputs
        self.outputs = [
            Row({label: n.width for label, n in graph.outputs.items() if n.picked == picked})
            for picked in (False, True)
        ]
        """Those with a row for every token, and those with one for each that is picked."""
        self.has_outputs = bool(graph.outputs)

    def pack_inputs(self, inputs: Mapping[str, Floats], tokens: int) -> tuple[bytes, bytes]:
        """The indices of the inputs that the graph takes among those given, and their values."""
        given = {label: values for label, values in inputs.items() if label in self.indices}
        for label, values in given.items():
            if values.shape != (wanted := (tokens, self._widths[label])):
                raise ValueError(f"The input {label!r} must be {wanted}, not {values.shape}")
        return (
            np.array([self.indices[label] for label in given], np.int32).tobytes(),
            b"".join(np.asarray(values, np.float32).tobytes() for values in given.values()),
        )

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
