"""What a worker says that it takes of memory, against what it needs and is seen to take."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from core.graph import functions as f
from core.plugin import Attention, Node, Paged, Weight
from core.testing.conformance.bench import Bench
from core.testing.conformance.catalogue import PAGED, Catalogue, Sizes
from core.testing.conformance.check import CheckGroup, Failure, expect
from core.testing.conformance.device import Device, Skip
from core.testing.conformance.graphs import TOKENS, Graphs
from core.testing.conformance.usage import Meter
from core.testing.harness import Chunk, table
from core.testing.quantized import ENCODINGS, random_quantized
from core.weights.dtypes import itemsize
from core.weights.quantized import ENCODING_KINDS

group = CheckGroup("memory")

MIB = 1 << 20
LEAK = 12 * MIB
"""The growth that is a leak, if it comes every time."""
STEP = 2048
"""Tokens."""
SLACK = 24 * MIB
"""What a worker may take beyond its word, with a quarter more, for its runtime's own needs."""

_SMALL: dict[str, Any] = {"context": 16, "sequences": 1, "tokens": 16, "room": 1}
_LARGE: dict[str, Any] = {"context": STEP, "sequences": 1, "tokens": STEP, "room": 1}


def _sum_of(weights: list[Weight]) -> Node:
    x = Graphs().input(weights[0].shape[1])
    return functools.reduce(operator.add, (f.linear(x, weight) for weight in weights))


def _matrices(count: int) -> Node:
    """Of 4 million values each, with all of float32's bits, so that none can be stored smaller."""
    rng = np.random.default_rng(0)
    values = ((rng.random((2048, 2048), np.float32) - 0.5) / 16 for _ in range(count))
    return _sum_of([Weight.holding(f"matrix{i}", each) for i, each in enumerate(values)])


def _quantized(kind: str, count: int, rows: int) -> tuple[Node, float]:
    """Matrices of the kind's first encoding, and the bytes that they would take at 16 bits."""
    encoding = next(each for each in ENCODINGS.values() if each.kind == kind)
    weights = [random_quantized(f"matrix{i}", encoding, rows, 1024, 0.03) for i in range(count)]
    return _sum_of(weights), 2 * count * rows * 1024


def _attend(device: Device, x: Node, heads: int = 1) -> Node:
    graphs, size = Graphs(), device.head_size()
    q, k, v = (graphs.linear(x, n * size) for n in (heads, 1, 1))
    return graphs.linear(f.attention(q, k, v, Attention(heads, 1, size, 0.25)), x.width)


def _blocks_in(device: Device, size: int) -> int:
    """How many blocks of one `_attend` take so many bytes."""
    per_token = 2 * device.head_size() * itemsize(device.dtype)
    return size // (per_token * device.capabilities.default_block_size)


def _experts() -> Node:
    """With 8 million values."""
    graphs = Graphs()
    return graphs.experts(graphs.input(256), graphs.values(TOKENS, 42), chosen=2, inner=256)


WEIGHTS: dict[str, Callable[[], Node]] = {
    "linear": lambda: _matrices(1),
    "embed": lambda: table(np.random.default_rng(0).random((2**15, 128), np.float32)),
    "experts": _experts,
}


@group.check(name=WEIGHTS)
def weights_are_counted(device: Device, name: str) -> None:
    with Bench(device, WEIGHTS[name](), f"a large {name}", **_SMALL) as bench:
        found = bench.footprint.fixed
    needed = itemsize(device.dtype) * sum(weight.size for weight in bench.graph.weights)
    expect(
        found >= 0.95 * needed,
        f"Footprint.fixed is {found:,} bytes for {bench.about}, but the weights alone take "
        f"{needed:,}",
    )


@group.check()
def working_memory_is_counted(device: Device) -> None:
    """The residual stream of a whole step has to outlast the attention."""
    x = Graphs().input(1024)
    output = Graphs().linear(f.pick(x + _attend(device, x)), 8)
    with Bench(device, output, "a wide layer", **_LARGE) as bench:
        found, tokens = bench.footprint.fixed, bench.settings.max_num_batched_tokens
    size = itemsize(device.dtype)
    needed = size * tokens * x.width
    expect(
        found >= needed,
        f"Footprint.fixed is {found:,} bytes, but one value of a step of {tokens} tokens takes "
        f"{needed:,}. It must count the working memory of the largest step, beside the weights",
    )


@group.check()
def every_cache_is_counted(device: Device) -> None:
    catalogue = Catalogue(Sizes(head_size=device.head_size(), window=32))
    layers = [each for each in map(catalogue.graph, PAGED) if device.runs(each)]
    output = functools.reduce(
        operator.add, layers, _attend(device, catalogue.input(layers[0].width))
    )
    with Bench(device, output, "every kind of attention", **_SMALL) as bench:
        found, settings = bench.footprint.per_block, bench.settings
    widths = sum(
        sum(each.widths) for each in bench.graph.caches.values() if isinstance(each, Paged)
    )
    needed = widths * settings.block_size * itemsize(settings.dtype)
    expect(
        found >= needed,
        f"Footprint.per_block is {found:,} bytes, but one block takes {needed:,} over all layers. "
        "It must count every op with a Paged cache",
    )
    owners = [node.op.cache for node in set(bench.graph.cache_owners.values())]
    for window, stated in bench.footprint.windows.items():
        caches = [each for each in owners if isinstance(each, Paged) and each.window == window]
        least = sum(sum(each.widths) for each in caches) * needed // widths
        expect(
            stated >= least,
            f"Footprint.windows[{window}] is {stated:,} bytes, but a block of it takes {least:,}",
        )


@group.check(kind=sorted(ENCODING_KINDS))
def keeps_quantized(device: Device, kind: str) -> None:
    """Two loads are compared, so that working memory plays no part."""
    if not device.capabilities.keeps_quantized:
        raise Skip("keeps_quantized is not declared")
    if kind not in device.capabilities.encodings:
        raise Skip("encodings does not have it")
    found, expanded = [], []
    for count in 2, 4:
        output, size = _quantized(kind, count, 256)
        with Bench(device, output, f"matrices of {kind}", **_SMALL) as bench:
            found.append(bench.footprint.fixed)
        expanded.append(size)
    bits = 16 * (found[1] - found[0]) / (expanded[1] - expanded[0])
    expect(
        bits < 12,
        f"keeps_quantized is declared, but each value of a {kind} matrix adds {bits:.1f} bits to "
        "Footprint.fixed. Likely cause: the weights are expanded to floats at load",
    )


def _largest_step(bench: Bench) -> None:
    settings = bench.settings
    count = min(settings.max_num_batched_tokens, settings.max_model_len)
    cached = settings.max_model_len - count  # Its blocks are all one, which the table repeats.
    blocks = bench.allocate(1) * (cached // settings.block_size) if cached else []
    blocks += bench.allocate(count + cached % settings.block_size)
    chunk = Chunk(np.resize(np.arange(TOKENS), count).tolist(), blocks, cached)
    bench.run(bench.plan([chunk], range(max(count - settings.max_scored_rows, 0), count)))


def _wide_activations(device: Device) -> Node:
    graphs = Graphs()
    x = graphs.input(8)
    return graphs.linear(graphs.linear(x, 4096) + graphs.linear(x, 4096), 8)


LOADS: dict[str, Callable[[Device], tuple[Node, dict[str, Any]]]] = {
    "weights": lambda device: (_matrices(4), _SMALL),
    "quantized_weights": lambda device: (
        _quantized("int", 4, 3072)[0],
        _SMALL | {"enforce_eager": True},
    ),
    "activations": lambda device: (_wide_activations(device), _LARGE),
    "scores": lambda device: (_attend(device, Graphs().input(8), heads=4), _LARGE),
    "context": lambda device: (
        _attend(device, Graphs().input(8), heads=8),
        {"context": device.context(2**16), "sequences": 1, "tokens": 64, "blocks": 66},
    ),
    "logits": lambda device: (
        Graphs().linear(f.pick(Graphs().input(8)), 2**16),
        _SMALL | {"context": 256, "tokens": 256},
    ),
    "cache": lambda device: (
        _attend(device, Graphs().input(8)),
        _SMALL | {"blocks": _blocks_in(device, 64 * MIB)},
    ),
}
"""Graphs in which one thing takes tens of MiB, and their options."""


@group.check(part=LOADS)
def measured(device: Device, part: str) -> None:
    """An excess must show twice: a runtime takes some memory for good when it is first used."""
    (output, options), about = LOADS[part](device), part.replace("_", " ")

    def excess() -> str | None:
        meter = Meter(device)
        with Bench(device, output, f"a graph of large {about}", **options) as bench:
            stated = bench.footprint.fixed + (len(bench.free) + 1) * bench.footprint.per_block
            taken = meter.peak(bench.worker, functools.partial(_largest_step, bench))
        if taken <= 1.25 * stated + SLACK:
            return None
        return (
            f"The footprint comes to {stated / MIB:.0f} MiB, but {bench.about} took "
            f"{taken / MIB:.0f} MiB in its largest step. The KV cache gets what the footprint "
            f"leaves, so a full server would run out. Likely cause: it counts too little for the "
            + about
        )

    if excess() and (again := excess()):
        raise Failure(again)


@group.check()
def steps_free(device: Device) -> None:
    """The first steps may take memory for good, so only steady growth is a leak."""
    output, options = LOADS["logits"](device)
    growth = []
    with Bench(device, output, "a graph of large logits", **options) as bench:
        free = bench.free
        for _ in range(6):
            meter, bench.free = Meter(device), list(free)
            _largest_step(bench)
            growth.append(meter.kept())
            if growth[-1] < LEAK:
                return
    raise Failure(
        f"Each step leaves {min(growth) / MIB:.0f} MiB behind. Likely cause: the worker keeps "
        "every step's values or results, as in a cache without a limit"
    )


@group.check(name=("linear", "experts"))
def close_frees(device: Device, name: str) -> None:
    """An allocator may keep what is freed for the next worker, so only steady growth is a leak."""
    output = _attend(device, _matrices(2) if name == "linear" else _experts())
    options: dict[str, Any] = _SMALL | {"blocks": _blocks_in(device, 32 * MIB)}
    closed, growth = [], []
    for _ in range(4):
        meter = Meter(device)
        with Bench(device, output, "a model", **options) as bench:
            bench.run(bench.plan([Chunk([1], [1])]))
        closed.append(bench.worker)  # Core may hold on to it too.
        growth.append(meter.kept())
        if growth[-1] < LEAK:
            return
    raise Failure(
        f"Each worker that is closed leaves {min(growth) / MIB:.0f} MiB behind. close() must drop "
        "the weights, the caches and any captured graphs, though the worker itself lives on",
    )
