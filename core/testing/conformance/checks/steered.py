"""The ops of a decoder that a named input steers, row by row: adapters and images."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from core.graph import functions as f
from core.graph import ops
from core.graph.ops.lora import ADAPTER
from core.plugin import DType, Node, Weight
from core.testing.conformance.bench import Bench
from core.testing.conformance.check import CheckGroup, expect
from core.testing.conformance.device import DTYPES, Device, Skip
from core.testing.conformance.graphs import Graphs
from core.testing.conformance.sequence import BenchSeq

group = CheckGroup("steered")


_bench = functools.partial(Bench, context=64, sequences=4)


def adapted(graphs: Graphs, x: Node, width: int, rank: int, means: Sequence[float]) -> Node:
    """A linear layer with a slot for each of `means`, which is that of the slot's values."""
    down, up = (
        tuple(graphs.weight(*shape, mean=mean, spread=shape[1] ** -0.5) for mean in means)
        for shape in ((rank, x.width), (width, rank))
    )
    slot = f.named_input(ADAPTER, 1, exact=True)
    inputs = graphs.linear(x, width, bias=True), x, f.pick(slot) if x.picked else slot
    return Node(ops.Lora(down, up), inputs, width, x.picked)


def _adapters() -> Node:
    """Slot 3 holds NaN, and no token uses it."""
    graphs, means = Graphs(), (0, 0, np.nan, 0)
    x = graphs.input(75)
    return f.pick(adapted(graphs, x, 37, 5, means)) + adapted(graphs, f.pick(x), 37, 16, means)


def _with_slot(bench: Bench, length: int, slot: int) -> BenchSeq:
    return bench.sequence(length, (), **{ADAPTER: np.full((length, 1), slot)})


@group.check(dtype=DTYPES)
def lora(device: Device, dtype: DType) -> None:
    with _bench(device, _adapters(), "lora with 4 slots", dtype) as bench:
        slots = (23, 4), (3, 0), (6, 1), (9, 4)
        bench.finish(*(_with_slot(bench, *each) for each in slots))
        bench.finish(bench.sequence(5), decoded=1)
        bench.finish(_with_slot(bench, 4, 2), decoded=1)


@group.check(dtype=DTYPES)
def lora_is_batch_invariant(device: Device, dtype: DType) -> None:
    if not device.capabilities.batch_invariant:
        raise Skip("batch_invariant is not declared")
    if "lora" not in device.capabilities.ops:
        raise Skip("lora runs by its reference, which promises nothing")
    with _bench(device, _adapters(), "lora", dtype, batch_invariant=True) as bench:
        sequences = [_with_slot(bench, *each) for each in ((19, 1), (3, 0), (2, 2), (7, 1))]
        for sequence, together in bench.advance(dict.fromkeys(sequences, 19)).items():
            sequence.cached = 0
            alone = [bench.step({sequence: 1})[sequence] for _ in sequence.tokens]
            expect(
                np.array_equal(together, np.concatenate(alone)),
                f"batch_invariant is declared, but lora in {dtype} is not bitwise identical for a "
                "token alone and among those of other adapters",
            )


@group.check(dtype=DTYPES)
def replace_rows(device: Device, dtype: DType) -> None:
    """The rows that are not taken hold NaN, so that a product cannot stand in for the choice."""
    graphs, flags = Graphs(), np.resize([0, 1, 1, 0, 0, 1, 1], (23, 1))
    output = f.replace_rows(graphs.input(75), f.named_input("new", 75), f.named_input("flag", 1))
    with _bench(device, output, "replace_rows", dtype) as bench:
        new = np.where(flags, graphs.values(23, 75), np.nan)
        bench.finish(bench.sequence(23, new=new, flag=flags), bench.sequence(5))
        bench.finish(bench.sequence(3), decoded=1)


@group.check(dtype=DTYPES)
def axial_rope(device: Device, dtype: DType) -> None:
    """Coordinates beyond 256 do not fit bfloat16. Every angle is exact in float32."""
    graphs, size, rng = Graphs(), device.head_size(40), np.random.default_rng(0)
    frequencies = Weight.from_array("frequencies", rng.integers(0, 64, 3 * (size // 4)) / 512)
    coordinates = f.named_input("coordinates", 3, exact=True)
    output = f.axial_rope(graphs.input(3 * size), coordinates, ops.AxialRope(size, 3, frequencies))
    with _bench(device, output, "axial_rope on three axes", dtype) as bench:
        turned = bench.sequence(23, coordinates=rng.integers(-600, 600, (23, 3)))
        bench.finish(turned, bench.sequence(5))


@group.check(dtype=DTYPES)
def lookahead_attention(device: Device, dtype: DType) -> None:
    graphs, size = Graphs(), device.head_size(22)
    full = ops.LookaheadAttention(6, 2, size, 1.5 * size**-0.5)
    ahead = f.named_input("ahead", 1, exact=True)
    a, b = (
        Node(op, (*(graphs.poisoned(n * size) for n in (6, 2, 2)), ahead), 6 * size, picked=False)
        for op in (full, replace(full, window=5))
    )
    about = "lookahead_attention, on a cache whose unwritten slots hold NaN,"
    with _bench(device, a + b, about, dtype, room=2) as bench:
        chunk = min(19, bench.settings.max_num_batched_tokens, bench.settings.max_scored_rows)
        image = np.arange(chunk)[::-1] * (np.arange(chunk) >= 2)
        reach = np.concatenate([image, image // 2, [0, 0]])[:, None]
        seeing, text = bench.sequence(len(reach), ahead=reach), bench.sequence(7)
        bench.fill(seeing.blocks + text.blocks)
        for _ in range(2):
            bench.advance({seeing: chunk, text: 2})
        bench.finish(seeing, text)


@group.check()
def large_image(device: Device) -> None:
    """An image of Gemma 3 has 256 tokens. The first token here sees 299 ahead."""
    graphs, size = Graphs(), device.head_size(8)
    inputs = *(graphs.input(size) for _ in "qkv"), f.named_input("ahead", 1, exact=True)
    output = Node(ops.LookaheadAttention(1, 1, size, 2 * size**-0.5), inputs, size, picked=False)
    about, dtype = "lookahead_attention on a large image", min(device.capabilities.dtypes)
    with Bench(device, output, about, dtype, context=300, tokens=300, sequences=1) as bench:
        bench.suspect = "the reach ahead is held in too few bits, or ends with a tile of queries"
        count = min(bench.settings.max_num_batched_tokens, bench.settings.max_model_len)
        image = bench.sequence(count, ahead=np.arange(count)[::-1, None])
        bench.step({image: count}, range(min(count, bench.settings.max_scored_rows)))
