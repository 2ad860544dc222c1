"""Every op at the sizes that real models reach, one axis at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from core.graph import functions as f
from core.plugin import Attention, DType
from core.testing.conformance import maths, scenarios
from core.testing.conformance.bench import Bench
from core.testing.conformance.catalogue import (
    BY_HEAD,
    ELEMENTWISE,
    EMBEDDINGS,
    MIXTURES,
    NORMS,
    PAGED,
    PRODUCTS,
    RECURRENT,
    UNCACHED,
    Sizes,
)
from core.testing.conformance.check import CheckGroup, expect
from core.testing.conformance.device import DTYPES, Device, Skip
from core.testing.conformance.graphs import VOCABULARY, Graphs
from core.testing.conformance.sweep import Sweep, SweepBench, run_sweep
from core.testing.harness import Chunk, table

group = CheckGroup("scale")

POSITIONS = 2**18 + 256
CONTEXT = 2**17
WINDOW = 4096
SLOTS = 2**17 + 4096
BLOCKS = 2**16 + 64
STATE_SLOTS = 4100
CACHE_BYTES = 1 << 27
"""The most that the check of block ids may take."""
TOKENS = 8200
"""In one step."""
ATTENDED_TOKENS = 2300
"""In one chunk of an op with a cache, whose cost grows with the square."""
SEQUENCES = 1030
WIDTH = 29_571
"""Odd, and a little more than the widest MLP of 70 billion parameters."""
EXPERT_WIDTH = 14_339
LAYERS = 130
_TINY: dict[str, Any] = {"context": 16, "sequences": 1, "tokens": 16, "room": 1}

ROUNDED = {"float16": 0.02, "int8": 0.1, "fp8": 0.25, "int4": 0.35}
"""The error allowed where weights, or keys and values, are quantised."""

FAMILIES = {
    "embeddings": EMBEDDINGS,
    "elementwise": ELEMENTWISE,
    "norms": NORMS,
    "products": PRODUCTS,
    "mixtures": MIXTURES,
    "by_head": BY_HEAD,
    "paged": PAGED,
    "recurrent": RECURRENT,
    "uncached": UNCACHED,
    "long_sum": ("long_sum",),
    "logits": ("logits", "capped_logits"),
}


def _size(about: str, family: str, suspect: str, **sizes: Any) -> Sweep:
    """A few rows of large values. With so few token ids, their tables stay small."""
    large = replace(Sizes(vocabulary=5), **sizes)
    return Sweep(about, FAMILIES[family], large, scenarios.short, suspect, {"tokens": 32})


_LONG_LOOP = "a loop, a grid or a buffer has a fixed limit, or an index is held in too few bits"
_LONG_SUM = f"the running sum is kept in 16 bits, and not in float32; or else {_LONG_LOOP}"


@group.check(family=("embeddings", "by_head", "recurrent"), dtype=DTYPES)
def positions(device: Device, family: str, dtype: DType) -> None:
    suspect = "positions or angles are held in 16 bits, or a table ends before max_model_len"
    sizes = Sizes(context=POSITIONS, width=4 if family == "embeddings" else None)
    options = {"tokens": 16, "sequences": 1, "room": 1}
    about, steps = f"at positions up to {POSITIONS:,}", scenarios.far_positions
    if family == "recurrent":  # Each block would bring a slot of state.
        options["blocks"] = 1
    run_sweep(device, dtype, Sweep(about, FAMILIES[family], sizes, steps, suspect, options))


def _context(device: Device, names: Sequence[str]) -> Sweep:
    size = device.capabilities.default_block_size
    longest = device.context(CONTEXT)
    longest, window = (-(-count // size) * size for count in (longest, WINDOW))
    sizes = Sizes(context=longest, window=window, heads=1)
    suspect = (
        "only a part of a long context is read, the parts of a split softmax are joined wrongly, "
        "or positions are held in 16 bits"
    )
    options = {"tokens": 16 if device.pads_prefills else 256, "blocks": 64}
    about = f"over a context of up to {longest:,} tokens"
    return Sweep(about, names, sizes, scenarios.long_context, suspect, options)


@group.check(dtype=DTYPES)
def context(device: Device, dtype: DType) -> None:
    run_sweep(device, dtype, _context(device, PAGED))


@group.check()
def grouped_context(device: Device) -> None:
    """Only a long context is split, and its parts are kept for each head and each sequence."""
    sweep = _context(device, ["full_attention", "window_attention"])
    sizes = replace(sweep.sizes, heads=4, kv_heads=2, head_size=8, window=sweep.sizes.context // 2)
    about = f"with 4 heads on 2, in two sequences {sweep.about}"
    suspect = (
        "the parts of a split softmax are mixed up among heads or sequences, or a window is held "
        "in 16 bits"
    )
    steps = scenarios.two_long_contexts
    run_sweep(device, device.dtype, Sweep(about, sweep.names, sizes, steps, suspect, sweep.options))


@group.check(dtype=DTYPES)
def even_context(device: Device, dtype: DType) -> None:
    """Every key counts equally and has the same value, so the result is that value."""
    size, options = device.head_size(8), _context(device, ()).options
    longest = device.context(CONTEXT)
    zeros, values = np.zeros((2, size)), np.tile(np.resize([1.75, -0.625, 1.125], size), (2, 1))
    output = f.attention(table(zeros), table(zeros), table(values), Attention(1, 1, size, 1))
    about = "attention that is spread evenly over a long context"
    with Bench(device, output, about, dtype, context=longest, sequences=1, **options) as bench:
        count, settings = 1 << bench.settings.max_model_len.bit_length() - 1, bench.settings
        common, last = blocks = bench.allocate(2 * settings.block_size)
        bench.fill(blocks, token=0)
        chunk = Chunk([0], [common] * ((count - 1) // settings.block_size) + [last], count - 1)
        found = bench.values([chunk])
    expect(
        maths.errors(found, values[:1]).max() <= bench.tolerance,
        f"{bench.about} gives {found[0, :3]} instead of {values[0, :3]} at position {count - 1}. "
        "Likely cause: the softmax's sum or the sum of values is kept in 16 bits",
    )


def _cache(names: Sequence[str], blocks: int, block_size: int, **options: Any) -> Sweep:
    suspect = "block ids, slots or offsets are held in too few bits, so that two of them collide"
    sizes = Sizes(context=max(8 * block_size, 16), head_size=8, latent_size=8)
    options |= {"blocks": blocks, "block_size": block_size}
    about = f"in a cache of {blocks:,} blocks of {block_size}"
    return Sweep(about, names, sizes, scenarios.high_blocks, suspect, options)


def _slots(device: Device, names: Sequence[str]) -> Sweep:
    size = min(device.capabilities.block_sizes or [1])
    return _cache(names, -(-SLOTS // size), size)


@group.check(dtype=DTYPES)
def cache_slots(device: Device, dtype: DType) -> None:
    run_sweep(device, dtype, _slots(device, PAGED))


@group.check()
def block_ids(device: Device) -> None:
    size = device.capabilities.default_block_size
    blocks = min(BLOCKS, CACHE_BYTES // (size * 2 * device.head_size(8) * 4))
    run_sweep(device, device.dtype, _cache(["full_attention"], blocks, size))


@group.check()
def window_pools(device: Device) -> None:
    sweep = _slots(device, ["window_attention"])
    window, blocks = sweep.sizes.context - 1, sweep.options["blocks"]
    sizes, options = replace(sweep.sizes, window=window), {"windows": {window: blocks}}
    run_sweep(device, device.dtype, replace(sweep, sizes=sizes, options=sweep.options | options))


@group.check(dtype=DTYPES)
def state_slots(device: Device, dtype: DType) -> None:
    sweep = _cache(RECURRENT, STATE_SLOTS, device.capabilities.default_block_size)
    run_sweep(device, dtype, replace(sweep, about=f"among {STATE_SLOTS:,} slots of state"))


@group.check(axis=("context", "slots"), precision=("float16", "int8", "fp8"))
def quantized_cache(device: Device, axis: str, precision: str) -> None:
    if precision not in device.capabilities.kv_cache_dtypes:
        raise Skip("the quantization is not declared")
    sweep = (_context if axis == "context" else _slots)(device, ["full_attention"])
    options, about = sweep.options | {"kv_cache_dtype": precision}, f"{sweep.about} in {precision}"
    sweep = replace(sweep, about=about, options=options, tolerance=ROUNDED[precision])
    run_sweep(device, device.dtype, sweep)


@group.check(family=("uncached", "paged", "recurrent"), dtype=DTYPES)
def tokens(device: Device, family: str, dtype: DType) -> None:
    count = TOKENS if family == "uncached" else ATTENDED_TOKENS
    count = device.limits(count, count, count)["max_num_batched_tokens"]
    sizes = Sizes(context=count, window=count // 2, heads=1 if family == "paged" else 2)
    options = {"tokens": count, "sequences": 1}
    about, steps = f"in a step of up to {count:,} tokens", scenarios.chunks_of_any_size
    suspect = _LONG_LOOP if family == "uncached" else _LONG_SUM
    run_sweep(device, dtype, Sweep(about, FAMILIES[family], sizes, steps, suspect, options))


@group.check(family=("uncached", "paged", "recurrent"), dtype=DTYPES)
def sequences(device: Device, family: str, dtype: DType) -> None:
    options = {"tokens": TOKENS, "sequences": SEQUENCES, "room": SEQUENCES}
    about, steps = f"in a step of up to {SEQUENCES:,} sequences", scenarios.many_sequences
    sizes = Sizes(context=9, head_size=8, latent_size=8)
    run_sweep(device, dtype, Sweep(about, FAMILIES[family], sizes, steps, _LONG_LOOP, options))


@group.check(family=("embeddings", "logits"), dtype=DTYPES)
def vocabulary(device: Device, family: str, dtype: DType) -> None:
    about = f"with a vocabulary of {VOCABULARY:,}"
    if family == "logits":
        sweep = _size(about, family, _LONG_LOOP, width=VOCABULARY, inputs=8)
    else:
        sweep = _size(
            about, family, "token ids are held in 16 bits", vocabulary=VOCABULARY, width=4
        )
        sweep = replace(sweep, steps=scenarios.high_tokens)
    run_sweep(device, dtype, sweep)


@group.check(family=("embeddings", "elementwise", "norms", "products", "mixtures"), dtype=DTYPES)
def width(device: Device, family: str, dtype: DType) -> None:
    size = EXPERT_WIDTH if family == "mixtures" else WIDTH
    suspect = _LONG_SUM if family in ("norms", "mixtures") else _LONG_LOOP
    sweep = _size(f"at a width of {size:,}", family, suspect, width=size, inputs=8, inner=8)
    run_sweep(device, dtype, sweep)


def _inputs(family: str, count: int = WIDTH) -> Sweep:
    return _size(f"with {count:,} inputs", family, _LONG_SUM, inputs=count, width=19, inner=8)


@group.check(family=("products", "long_sum"), dtype=DTYPES)
def inputs(device: Device, family: str, dtype: DType) -> None:
    run_sweep(device, dtype, _inputs(family))


@group.check(precision=("int8", "int4"))
def quantized_inputs(device: Device, precision: str) -> None:
    if precision not in device.capabilities.quantizations:
        raise Skip("the quantization is not declared")
    sweep = _inputs("long_sum", -(-WIDTH // 256) * 256)
    options = sweep.options | {"quantization": precision}
    run_sweep(device, device.dtype, replace(sweep, options=options, tolerance=ROUNDED[precision]))


@group.check(family=("products", "mixtures"), dtype=DTYPES)
def inner(device: Device, family: str, dtype: DType) -> None:
    size = EXPERT_WIDTH if family == "mixtures" else WIDTH
    about = f"with an inner width of {size:,}"
    run_sweep(device, dtype, _size(about, family, _LONG_SUM, inner=size, width=8, inputs=8))


@group.check(dtype=DTYPES)
def aligned(device: Device, dtype: DType) -> None:
    """Real models' widths are multiples of 128, and kernels have paths for only such large ones."""
    sizes = Sizes(vocabulary=5, context=160, inputs=4096, inner=128, heads=8, head_size=128)
    about, steps = "with matrices of 1,024 by 4,096", scenarios.many_rows_and_few
    suspect = "the fault is in a path that only large and aligned shapes take"
    names = NORMS + PRODUCTS + ("top_experts", "routed_experts")
    run_sweep(device, dtype, Sweep(about, names, sizes, steps, suspect, {"tokens": 160}))


@group.check()
def layers(device: Device) -> None:
    """They are summed in pairs, so that rounding stays small."""
    graphs, size = Graphs(), device.head_size(8)
    q, k, op = graphs.input(size), graphs.input(size), Attention(1, 1, size, size**-0.5)
    sums = [f.attention(q, k, graphs.input(size), op) for _ in range(LAYERS)]
    while len(sums) > 1:
        sums = [*sums[2:], sums[0] + sums[1]]
    with Bench(device, sums[0], f"attention in {LAYERS} layers", **_TINY) as bench:
        bench.suspect = "a table of layers or of nodes has a fixed limit, so that two share a cache"
        bench.finish(bench.sequence(3), decoded=1)


@group.check()
def steps(device: Device) -> None:
    about = f"embed, in one of {SEQUENCES:,} steps in a row,"
    with Bench(device, Graphs().input(8), about, **_TINY) as bench:
        bench.suspect = "a counter of steps or a ring of buffers wraps around"
        sequence = bench.sequence(13)
        for step in range(SEQUENCES):
            bench.step({replace(sequence, cached=step % sequence.left): 1})


HEADS = {
    "128/8": {"heads": 128, "kv_heads": 8, "head_size": 128},
    "71/1": {"heads": 71, "kv_heads": 1, "head_size": 8},
    "72/72": {"heads": 72, "kv_heads": 72, "head_size": 8},
}


@group.check(family=("by_head", "paged", "recurrent"), ratio=HEADS)
def heads(device: Device, family: str, ratio: str) -> None:
    about = "with {heads} heads on {kv_heads} shared ones".format_map(HEADS[ratio])
    run_sweep(device, device.dtype, _size(about, family, _LONG_LOOP, **HEADS[ratio]))


@group.check(family=("by_head", "paged", "recurrent"), dtype=DTYPES)
def head_size(device: Device, family: str, dtype: DType) -> None:
    size = 256 if family == "recurrent" else 512
    sizes = {"head_size": size, "state_size": 256, "latent_size": 512, "rope_size": 64}
    about = f"with heads of up to {size}, states of 256 and latents of 512"
    run_sweep(device, dtype, _size(about, family, _LONG_SUM, **sizes))


@group.check(dtype=DTYPES)
def experts(device: Device, dtype: DType) -> None:
    suspect = f"an expert's id is held in 8 bits or in bfloat16; or else {_LONG_LOOP}"
    sizes = {"experts": 512, "chosen": 22, "groups": 8, "width": 8, "inner": 8, "vocabulary": 97}
    run_sweep(device, dtype, _size("with 22 of 512 experts", "mixtures", suspect, **sizes))


@group.check(axis=("rank", "adapters"), dtype=DTYPES)
def lora(device: Device, axis: str, dtype: DType) -> None:
    size = {"rank": 512, "adapters": 300}[axis]
    sweep = _size(f"with {axis}={size}", "products", _LONG_LOOP, vocabulary=97, **{axis: size})
    run_sweep(device, dtype, replace(sweep, names=["lora"]))


def _same_bits(bench: SweepBench, together: Any, alone: Any, way: str) -> None:
    expect(
        np.array_equal(together, alone),
        f"batch_invariant is declared, but {bench.about} gives other bits {way}. Likely cause: "
        "the batch decides how a long sum is split",
    )


def _rows_alone(bench: SweepBench) -> None:
    sequence = bench.sequence(bench.settings.max_model_len)
    together = bench.advance({sequence: sequence.left})[sequence]
    sequence.cached = 0
    alone = [bench.advance({sequence: count})[sequence] for count in (1, 5)]
    _same_bits(bench, together[:6], np.concatenate(alone), "for few rows than for many")


def _last_tokens_alone(bench: SweepBench) -> None:
    sequence, other = scenarios.haystack(bench), bench.sequence(3)
    first, count = sequence.cached, sequence.left
    together = bench.advance({other: 3, sequence: count})[sequence]
    sequence.cached = first
    alone = [bench.step({sequence: 1})[sequence] for _ in range(count)]
    _same_bits(bench, together, np.concatenate(alone), "when decoded alone than in a chunk")


INVARIANT: dict[str, Callable[[Device], Sweep]] = {
    "inputs": lambda device: replace(_inputs("products", 8200), steps=_rows_alone),
    "norms": lambda device: replace(
        _size("wide", "norms", _LONG_SUM, width=8200), steps=_rows_alone
    ),
    "context": lambda device: replace(_context(device, PAGED), steps=_last_tokens_alone),
}


@group.check(axis=INVARIANT)
def batch_invariant(device: Device, axis: str) -> None:
    """Kernels split a sum only if it is long, and the batch is small."""
    if not device.capabilities.batch_invariant:
        raise Skip("batch_invariant is not declared")
    sweep = INVARIANT[axis](device)
    options = sweep.options | {"batch_invariant": True}
    run_sweep(device, device.dtype, replace(sweep, options=options))
