"""The ops of vision towers, under the settings and the shapes that core gives a tower."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

import numpy as np

from core.executor.optional_methods import size_groups
from core.executor.tower import Tower, encode, tower_settings
from core.graph import functions as f
from core.graph import ops
from core.plugin import DType, Graph, GroupSizes, Node
from core.testing.conformance import maths
from core.testing.conformance.check import CheckGroup, as_failure, expect
from core.testing.conformance.device import DTYPES, Device
from core.testing.conformance.graphs import Graphs
from core.testing.conformance.maths import Array

group = CheckGroup("tower")

MAX_ROWS = 96


def _verify(
    device: Device, output: Node, about: str, dtype: DType, count: int, inputs: Mapping[str, Array]
) -> None:
    """Check a whole tile and then half of one, which a static shape pads, in groups of `count`."""
    graph, about = Graph.ending_at(output), f"{about} in {dtype}"
    device.require_dtype(dtype)
    device.require_ops(graph)
    sizes = device.capabilities.block_sizes or [device.capabilities.default_block_size]
    with contextlib.closing(device.worker()) as worker:
        settings = tower_settings(Tower(graph, MAX_ROWS), worker.capabilities(), dtype, sizes[0])
        with as_failure(f"Loading a tower of {about}"):
            worker.load(graph, settings)
            size_groups(worker, GroupSizes())
            worker.start(2)
        for length in MAX_ROWS, MAX_ROWS // 2:
            named = {label: x[:length].astype(np.float32) for label, x in inputs.items()}
            starts = np.array([0, length], np.int32)
            rows = np.arange(0, length, count, dtype=np.int32)
            with as_failure(f"A tile of {about}"):
                actual = encode(lambda plan: worker.step(plan)(), settings, named, starts, rows)
            expected = maths.evaluate(graph, [0] * length, named=named)[rows]
            expect(actual.shape == expected.shape, f"{about} gives {actual.shape} values")
            errors = maths.errors(actual, expected)
            row, column = np.unravel_index(errors.argmax(), errors.shape)
            expect(
                errors.max() <= maths.TOLERANCES[dtype],
                f"{about} gives {actual[row, column]:.6g} instead of {expected[row, column]:.6g} "
                f"at row {rows[row]} of a tile of {length}, column {column}",
            )


def _patches(device: Device) -> tuple[Node, dict[str, Array]]:
    """Attention makes it an encoder, as every tower is."""
    size = device.head_size(22)
    x = f.named_input("pixels", 2 * size)
    mixed = f.attention(x, x, x, ops.EncoderAttention(2, 2, size, 1 / size))
    return x + mixed, {"pixels": Graphs().values(MAX_ROWS, x.width)}


@group.check(dtype=DTYPES)
def pick_joined(device: Device, dtype: DType) -> None:
    x, inputs = _patches(device)
    _verify(device, f.pick_groups(x, 4), "pick_joined of 4 rows", dtype, 4, inputs)


@group.check(dtype=DTYPES)
def pick_mean(device: Device, dtype: DType) -> None:
    x, inputs = _patches(device)
    _verify(device, f.pick_groups(x, 6, mean=True), "pick_mean of 6 rows", dtype, 6, inputs)


@group.check(dtype=DTYPES)
def concat(device: Device, dtype: DType) -> None:
    x, inputs = _patches(device)
    output = f.concat(f.pick(x), Graphs().linear(f.pick(x), 7))
    _verify(device, output, "concat", dtype, 1, inputs)


@group.check(dtype=DTYPES)
def range_attention(device: Device, dtype: DType) -> None:
    graphs, size = Graphs(), device.head_size(22)
    windows = [16, 1, 20, 11] * 2
    reach = np.array([(i, length - 1 - i) for length in windows for i in range(length)])
    inputs = {"q": 6, "k": 2, "v": 2}
    q, k, v = (f.named_input(label, heads * size) for label, heads in inputs.items())
    op = ops.RangeAttention(6, 2, size, 1.5 * size**-0.5, max(windows))
    output = f.range_attention(q, k, v, f.named_input("reach", 2, exact=True), op)
    named = {label: graphs.values(MAX_ROWS, heads * size) for label, heads in inputs.items()}
    _verify(device, output, "range_attention", dtype, 1, named | {"reach": reach})
