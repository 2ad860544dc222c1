"""Paged attention: heads, blocks, windows, and whatever else may be in the cache."""

from __future__ import annotations

from typing import Any

from core.graph import functions as f
from core.plugin import Attention, DType
from core.testing.conformance.bench import Bench
from core.testing.conformance.cases import PAGED
from core.testing.conformance.check import CheckGroup
from core.testing.conformance.device import DTYPES, Device, Skip
from core.testing.conformance.graphs import Graphs, rotary

group = CheckGroup("attention")

LONG_CONTEXT = 700
MAX_SIZES = 8


def _bench(
    device: Device,
    about: str,
    dtype: DType | None = None,
    *,
    heads: tuple[int, int] = (4, 2),
    head_size: int | None = None,
    window: int | None = None,
    **options: Any,
) -> Bench:
    output = Graphs().attention(*heads, head_size or device.head_size(), window)
    return Bench(device, output, f"attention {about}", dtype, **options)


def _sizes_to_try(sizes: tuple[int, ...]) -> list[int]:
    """At most `MAX_SIZES` of `sizes`: the smallest ones, and the largest."""
    ordered = sorted(sizes)
    return ordered[:-1][: MAX_SIZES - 1] + ordered[-1:]


@group.check(ratio=("4/4", "14/2", "9/3", "8/1"), dtype=DTYPES)
def heads(device: Device, ratio: str, dtype: DType) -> None:
    query, kv = map(int, ratio.split("/"))
    about = f"with {query} heads on {kv} KV heads"
    with _bench(device, about, dtype, heads=(query, kv)) as bench:
        bench.finish(*map(bench.sequence, (37, 5, 70)))


@group.check(dtype=DTYPES)
def head_sizes(device: Device, dtype: DType) -> None:
    for size in _sizes_to_try(device.capabilities.head_sizes or (7, 24, 64, 80, 128, 256)):
        with _bench(device, f"with heads of size {size}", dtype, head_size=size) as bench:
            bench.finish(bench.sequence(37), bench.sequence(5))


@group.check(dtype=DTYPES)
def block_sizes(device: Device, dtype: DType) -> None:
    for size in _sizes_to_try(device.capabilities.block_sizes or (1, 5, 16, 64)):
        length = min(2 * size + 7, 300)
        about = f"with shuffled blocks of size {size}"
        with _bench(device, about, dtype, block_size=size, context=length, room=2) as bench:
            bench.finish(bench.sequence(length), bench.sequence(size + 1))


@group.check(dtype=DTYPES)
def block_edges(device: Device, dtype: DType) -> None:
    size = device.capabilities.default_block_size
    with _bench(device, "across the edges of blocks", dtype, context=3 * size + 2) as bench:
        lengths = (size - 1, size, size + 1, 2 * size, 2 * size + 1)
        bench.finish(*(bench.sequence(length) for length in lengths if length))
        chunked = bench.sequence(3 * size + 2)
        for count in size - 1, 1, 1, size - 1, size + 2:
            bench.advance({chunked: count})


@group.check(dtype=DTYPES)
def chunked_prefill(device: Device, dtype: DType) -> None:
    with _bench(device, "of a chunk that follows cached tokens", dtype) as bench:
        first, second = bench.sequence(100), bench.sequence(100)
        for counts in (7, 33), (19, 2), (3, 40), (50, 3):
            bench.advance(dict(zip((first, second), counts, strict=True)))


@group.check(dtype=DTYPES)
def decode(device: Device, dtype: DType) -> None:
    with _bench(device, "while sequences decode, finish and are reordered", dtype) as bench:
        running = [bench.sequence(length) for length in (9, 90, 14, 33, 12, 50, 21)]
        bench.advance({each: max(each.left - 9, 0) for each in running})
        while running:
            bench.advance(dict.fromkeys(running, 1))
            running = running[:0:-1]


@group.check(dtype=DTYPES)
def mixed_batches(device: Device, dtype: DType) -> None:
    if not device.mixes_batches:
        raise Skip("mixed_batches is not declared, or prefills are bucketed")
    with _bench(device, "in mixed batches of prefill and decode", dtype) as bench:
        sequences = [bench.sequence(100) for _ in range(5)]
        for counts in (20, 0, 33, 0, 0), (1, 17, 1, 0, 1), (9, 1, 1, 30, 1), (1, 1, 18, 1, 18):
            bench.advance(dict(zip(sequences, counts, strict=True)))


@group.check(dtype=DTYPES)
def shared_prefix(device: Device, dtype: DType) -> None:
    size = device.capabilities.default_block_size
    with _bench(device, "on blocks that sequences share", dtype, context=2 * size + 30) as bench:
        first = bench.sequence(2 * size + 9)
        bench.advance({first: first.left - 2})
        family = [first]
        for blocks, extra in (2, 1), (2, 21), (1, 4):
            blocks = min(blocks, first.cached // size)
            child = bench.sequence(blocks * size + extra, prefix=first.tokens[: blocks * size])
            child.blocks[:blocks], child.cached = first.blocks[:blocks], blocks * size
            family.append(child)
        bench.finish(*family)


@group.check(dtype=DTYPES)
def windows(device: Device, dtype: DType) -> None:
    for window in 5, 1, 16, 37, 1000:
        with _bench(device, f"with a window of {window}", dtype, window=window) as bench:
            bench.finish(*map(bench.sequence, (90, window + 1, 3)), decoded=3)


@group.check(dtype=DTYPES)
def soft_cap(device: Device, dtype: DType) -> None:
    for window in None, 11:
        output = Graphs().attention(4, 2, device.head_size(), window, soft_cap=1.25)
        about = f"capped_attention {'with' if window else 'without'} a window"
        with Bench(device, output, about, dtype) as bench:
            bench.finish(bench.sequence(37), bench.sequence(5))


@group.check(window=("causal", "window"), dtype=DTYPES)
def long_context(device: Device, window: str, dtype: DType) -> None:
    """Kernels split long contexts into parts, commonly of 256 or 512 positions."""
    about, reach = f"over a long context ({window})", 530 if window == "window" else None
    limits: dict[str, Any] = {"context": LONG_CONTEXT, "tokens": 256, "all_shapes": True}
    with _bench(device, about, dtype, window=reach, **limits) as bench:
        if (longest := bench.settings.max_model_len) <= 512:
            raise Skip(f"the declared buckets end at a context of {longest}")
        bench.finish(*map(bench.sequence, (LONG_CONTEXT, 514, 4)), decoded=3)


@group.check(dtype=DTYPES)
def reused_blocks(device: Device, dtype: DType) -> None:
    with _bench(device, "on reused blocks, which hold stale keys and values,", dtype) as bench:
        for lengths in (60, 41), (60, 41), (19, 3, 50):
            sequences = [bench.sequence(length) for length in lengths]
            bench.finish(*sequences)
            bench.release(*sequences)


@group.check(window=("causal", "window"), dtype=DTYPES)
def poisoned_cache(device: Device, window: str, dtype: DType) -> None:
    about = "attention on a KV cache whose unwritten slots hold NaN (and 0 * NaN is NaN)"
    reach = 6 if window == "window" else None
    output = Graphs().attention(4, 2, device.head_size(), reach, poisoned=True)
    with Bench(device, output, about, dtype, room=4) as bench:
        bench.fill(bench.free)
        bench.finish(*map(bench.sequence, (1, 5, bench.settings.block_size + 3, 70)))


@group.check(dtype=DTYPES)
def layers(device: Device, dtype: DType) -> None:
    output = Graphs().layers(device.head_size())
    with Bench(device, output, "attention in two layers, each with its own cache,", dtype) as bench:
        bench.finish(*map(bench.sequence, (37, 5, 70)))


@group.check()
def shared_cache(device: Device) -> None:
    """Only the first two layers may share a cache: the third has other values."""
    graphs, size = Graphs(), device.head_size()
    op = Attention(4, 2, size, size**-0.5)
    q, k, v, other = (graphs.input(heads * size) for heads in (4, 2, 2, 2))
    if "rope" in device.capabilities.ops:  # A kernel that fuses it must not rotate the keys twice.
        q, k = (f.rope(x, rotary(size, size // 2)) for x in (q, k))
    x = q
    for values in v, v, other:
        x = x + f.attention(x, k, values, op)
    about = "attention in layers that are given the same keys, and may share a cache,"
    with Bench(device, x, about, context=48, sequences=2, tokens=32) as bench:
        bench.finish(bench.sequence(37), bench.sequence(5), decoded=1)


@group.check_each(PAGED, dtype=DTYPES)
def newer_op(device: Device, name: str, dtype: DType) -> None:
    """Chunks, mixed batches and decoding, on shuffled blocks whose unwritten slots hold NaN."""
    about = f"{name}, on a cache whose unwritten slots hold NaN,"
    limits: dict[str, Any] = {"context": 80, "sequences": 4, "room": 3}
    with Bench(device, PAGED[name](device), about, dtype, **limits) as bench:
        sequences = [bench.sequence(length) for length in (80, 40, 3)]
        bench.fill([block for sequence in sequences for block in sequence.blocks])
        for counts in (45, 0, 1), (1, 37, 1), (31, 1, 0), (1, 1, 1), (1, 1, 0), (1, 0, 0):
            bench.advance(dict(zip(sequences, counts, strict=True)))
