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
LARGE_WINDOW = 520
LARGE_TILE = 8 * LARGE_WINDOW


def _verify(
    device: Device,
    output: Node,
    about: str,
    dtype: DType,
    count: int,
    inputs: Mapping[str, Array],
    suspect: str = "",
) -> None:
    """Check a tile in groups of `count`, then half of a small one, which a static shape pads."""
    graph, about = Graph.ending_at(output), f"{about} in {dtype}"
    device.require_dtype(dtype)
    device.require_ops(graph)
    most = len(next(iter(inputs.values())))
    sizes = device.capabilities.block_sizes or [device.capabilities.default_block_size]
    with contextlib.closing(device.worker()) as worker:
        settings = tower_settings(Tower(graph, most, most), worker.capabilities(), dtype, sizes[0])
        with as_failure(f"Loading a tower of {about}"):
            worker.load(graph, settings)
            size_groups(worker, GroupSizes())
            worker.start(2)
        for length in [most, most // 2] if most == MAX_ROWS else [most]:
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
                f"at row {rows[row]} of a tile of {length}, column {column}"
                + (f". Likely cause: {suspect}" if suspect else ""),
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


@group.check(name=("encoder_attention", "range_attention", "pick_groups"))
def large_tile(device: Device, name: str) -> None:
    """A row's reach does not fit bfloat16, so the narrowest dtype is the one to try."""
    graphs, size, rows = Graphs(), device.head_size(), np.arange(LARGE_TILE)
    q, k, v = (f.named_input(label, size) for label in "qkv")
    named = {label: graphs.values(LARGE_TILE, size) for label in "qkv"}
    heads = 1, 1, size, 2 * size**-0.5
    if name == "range_attention":
        named["reach"] = np.column_stack([rows % LARGE_WINDOW, -(rows + 1) % LARGE_WINDOW])
        reach = f.named_input("reach", 2, exact=True)
        output = f.range_attention(q, k, v, reach, ops.RangeAttention(*heads, LARGE_WINDOW))
    elif name == "encoder_attention":
        output = f.attention(q, k, v, ops.EncoderAttention(*heads))
    else:
        x = f.attention(q, k, v, ops.EncoderAttention(*heads, radius=260))
        output = f.concat(f.pick_groups(x, 16), f.pick_groups(x, 16, mean=True))
    dtype = min(device.capabilities.dtypes)  # bfloat16, float16 and float32 sort as their bits do.
    suspect = "only a part of a long sequence is read, or a row's index is held in too few bits"
    _verify(device, output, f"{name} on a large tile", dtype, 16, named, suspect)


@group.check(name=("encoder_attention", "range_attention"))
def many_heads(device: Device, name: str) -> None:
    graphs, heads, size = Graphs(), 72, device.head_size(80)
    q, k, v = (f.named_input(label, heads * size) for label in "qkv")
    named = {label: graphs.values(8, heads * size) for label in "qkv"}
    shape = heads, heads, size, size**-0.5
    if name == "range_attention":
        named["reach"] = np.column_stack([np.arange(8), np.arange(8)[::-1]])
        reach = f.named_input("reach", 2, exact=True)
        output = f.range_attention(q, k, v, reach, ops.RangeAttention(*shape, 8))
    else:
        output = f.attention(q, k, v, ops.EncoderAttention(*shape, bias=graphs.weight(heads, 5)))
    suspect = "a loop or a grid over the heads has a fixed limit"
    _verify(device, output, f"{name} with {heads} heads", device.dtype, 1, named, suspect)
