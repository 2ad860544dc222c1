"""The claims in `Capabilities` that the op and attention checks do not already cover."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from core.errors import suggestion
from core.graph import functions as f
from core.graph import ops
from core.graph.ops import ActivationKind
from core.plugin import OPS, DType, Node, Shape
from core.testing.conformance.bench import Bench
from core.testing.conformance.cases import PAGED, RECURRENT, UNCACHED
from core.testing.conformance.check import CheckGroup, expect
from core.testing.conformance.device import DTYPES, Device, Skip
from core.testing.conformance.fp8_cache import check_range, check_rounding, check_size
from core.testing.conformance.graphs import Graphs, rotary
from core.testing.conformance.maths import Array

group = CheckGroup("capabilities")

ESSENTIAL_OPS = frozenset({"embed", "linear", "attention", "add", "pick"})
LIMITS = (
    "default_block_size",
    "default_max_num_seqs",
    "default_max_num_batched_tokens",
    "max_scored_rows",
    "min_microbatch_tokens",
)
QUANTIZATION_ERRORS = {"int8": 0.05, "int4": 0.35}
"""The relative error allowed after a few layers: about twice that of round-to-nearest."""
FLOAT16_CACHE_ERROR = 0.02


@group.check()
def declaration(device: Device) -> None:
    """Also keeps a backend from passing by declaring so little that everything is skipped."""
    capabilities = device.capabilities
    expect(
        capabilities.dtypes and set(capabilities.dtypes) <= set(DTYPES),
        f"dtypes is {capabilities.dtypes}; it must be one or more of {DTYPES}",
    )
    for name in sorted((capabilities.ops | capabilities.declined_ops) - ops.OPS):
        # An unknown name may be a model plugin's op, but a near miss is a typing mistake.
        expect(
            not (hint := suggestion(name, ops.OPS, cutoff=0.85)), f"There is no op {name!r}{hint}"
        )
    expect(
        not (first := sorted(capabilities.declined_ops & OPS)),
        f"declined_ops has {first}, which never run by a reference; leave them out of ops instead",
    )
    expect(
        capabilities.ops >= ESSENTIAL_OPS,
        f"ops lacks {sorted(ESSENTIAL_OPS - capabilities.ops)}, without which no model runs",
    )
    for name in LIMITS:
        limit = getattr(capabilities, name)
        expect(limit >= 1, f"{name} is {limit}; it must be at least 1")
    for name in "head_sizes", "block_sizes":
        sizes = getattr(capabilities, name)
        expect(
            sizes is None or min(sizes, default=0) >= 1,
            f"{name} is {sizes}; it must be positive sizes, or None for any",
        )
    expect(
        capabilities.block_sizes is None
        or capabilities.default_block_size in capabilities.block_sizes,
        f"default_block_size is {capabilities.default_block_size}, which is not among block_sizes",
    )


@group.check()
def default_limits(device: Device) -> None:
    capabilities = device.capabilities
    sequences = capabilities.default_max_num_seqs
    tokens = capabilities.default_max_num_batched_tokens
    output = Graphs().attention(2, 1, device.head_size())
    about = "a step as large as the declared defaults"
    length = -(-tokens // sequences) + 1
    limits: dict[str, Any] = {"context": length, "sequences": sequences, "tokens": tokens}
    with Bench(device, output, about, None, room=sequences, all_shapes=True, **limits) as bench:
        running = [bench.sequence(length) for _ in range(bench.settings.max_num_seqs)]
        if device.mixes_batches:  # Only last rows get logits, to stay within max_scored_rows.
            shares = np.array_split(np.arange(bench.settings.max_num_batched_tokens), len(running))
            counts = dict(zip(running, map(len, shares), strict=True))
            bench.step(counts, rows=[share[-1] for share in shares])
        bench.finish(*running, decoded=1)


def _model(device: Device) -> Node:
    """A model with each kind of op whose rounding could depend on the batch, if declared."""
    graphs, size, ops = Graphs(), device.head_size(), device.capabilities.ops
    x = graphs.input(136)
    layers: dict[str, ActivationKind] = {"rms_norm": "silu", "layer_norm": "gelu_tanh"}
    for norm, kind in layers.items():
        normal = getattr(graphs, norm)(x) if norm in ops else x
        rope = rotary(size, size // 2) if "rope" in ops else None
        x = x + graphs.self_attention(normal, size, rope)
        hidden = graphs.linear(x, 300)
        if kind in ops:
            hidden = f.activate(hidden, kind)
        x = x + graphs.linear(hidden, x.width)
    return graphs.linear(f.pick(x), 77)


@group.check(dtype=DTYPES)
def batch_invariant(device: Device, dtype: DType) -> None:
    if not device.capabilities.batch_invariant:
        raise Skip("batch_invariant is not declared")
    _check_invariance(device, _model(device), "a model", dtype, context=600)


@group.check(dtype=DTYPES)
def batch_invariant_kernels(device: Device, dtype: DType) -> None:
    """The newer ops that the worker names. One that runs by its reference promises nothing."""
    if not device.capabilities.batch_invariant:
        raise Skip("batch_invariant is not declared")
    cases = UNCACHED | PAGED | RECURRENT
    if not (names := [name for name in cases if name in device.capabilities.ops]):
        raise Skip("the declared ops are all of the first release")
    for name in names:
        _check_invariance(device, cases[name](device), name, dtype, 600 if name in PAGED else 150)


def _check_invariance(device: Device, output: Node, about: str, dtype: DType, context: int) -> None:
    options: dict[str, Any] = {"context": context, "tokens": 256, "batch_invariant": True}
    with Bench(device, output, about, dtype, all_shapes=True, **options) as bench:
        first = bench.sequence(context)
        whole = bench.advance({first: first.left})[first]
        ways = {
            "in chunks of 17": ([17] * -(-context // 17), 0),
            "decoded rather than prefilled": ([*[1] * 20, first.cached - 30, *[1] * 10], 0),
            "batched with other sequences": ([5, 1, 1, 90, 1, first.cached - 100, 1, 1], 3),
        }
        for way, (counts, others) in ways.items():
            again = replace(first, blocks=first.blocks[::-1], cached=0)
            neighbours = [bench.sequence(40 * n + 9) for n in range(others)]
            parts: list[Array] = []
            for count in counts:
                work = {**dict.fromkeys(neighbours, min(count, 11)), again: max(count, 0)}
                parts.extend(bench.advance(work).get(again, ()))
            differing = np.flatnonzero((np.array(parts) != whole[: len(parts)]).any(1))
            expect(
                not len(differing),
                f"batch_invariant is declared, but the logits of {bench.about} at positions "
                f"{differing[:5].tolist()} are not bitwise identical when {way}",
            )
            bench.release(*neighbours)


@group.check(name=QUANTIZATION_ERRORS)
def quantization(device: Device, name: str) -> None:
    if name not in device.capabilities.quantizations:
        raise Skip("the quantization is not declared")
    _check_quantization(device, "quantization", name, "weights")


@group.check()
def int8_cache(device: Device) -> None:
    if "int8" not in device.capabilities.kv_cache_dtypes:
        raise Skip("the quantization is not declared")
    _check_quantization(device, "kv_cache_dtype", "int8", "keys and values")


@group.check()
def float16_cache(device: Device) -> None:
    if "float16" not in device.capabilities.kv_cache_dtypes:
        raise Skip("the quantization is not declared")
    if device.dtype == "float16":
        raise Skip("the cache is in float16 anyway")
    _check_quantization(device, "kv_cache_dtype", "float16", "keys and values")


@group.check()
def fp8_cache(device: Device) -> None:
    if "fp8" not in device.capabilities.kv_cache_dtypes:
        raise Skip("the quantization is not declared")
    check_size(device)
    check_range(device)
    check_rounding(device)


def _check_quantization(device: Device, option: str, name: str, what: str) -> None:
    model, invariant = _model(device), bool(device.capabilities.batch_invariant)
    with Bench(device, model, "a model", batch_invariant=invariant) as bench:
        sequence = bench.sequence(16)
        plain = bench.values([sequence.chunk(16)])
    options: dict[str, Any] = {option: name, "batch_invariant": invariant}
    with Bench(device, model, f"{name} {what}", **options) as bench:
        rounded, alone = (bench.values([sequence.chunk(count)]) for count in (16, 1))
    expect((rounded != plain).any(), f"{name} is declared, but Settings.{option} is ignored")
    error = np.linalg.norm(rounded - sequence.expected) / np.linalg.norm(sequence.expected)
    expect(
        error <= QUANTIZATION_ERRORS.get(name, FLOAT16_CACHE_ERROR),
        f"With {name} {what} a model is off by {error:.0%}, more than quantisation explains",
    )
    expect(
        not invariant or (alone == rounded[:1]).all(),
        f"batch_invariant is declared, but with {name} {what} logits depend on the batch",
    )


def _fill(bench: Bench, shape: Shape, slack: int) -> None:
    """Run a step that falls `slack` short of `shape`, and so is padded to it."""
    settings = bench.settings
    length = max(min(shape.blocks * settings.block_size, settings.max_model_len) - slack, 1)
    if shape.tokens == shape.sequences:
        others = min(shape.sequences, settings.max_num_seqs) - 1 - slack
        counts = {bench.sequence(n): 1 for n in [length, *range(1, others + 1)]}
        rows = range(len(counts))
    else:
        count = max(min(shape.tokens - slack, settings.max_num_batched_tokens, length), 1)
        counts, rows = {bench.sequence(length): count}, range(max(count - shape.rows, 0), count)
    bench.advance({sequence: sequence.left - count for sequence, count in counts.items()})
    bench.step(counts, rows)
    bench.release(*counts)


@group.check(mode=("captured", "eager"))
def buckets(device: Device, mode: str) -> None:
    if device.capabilities.buckets is None:
        raise Skip("buckets are not declared")
    output = Graphs().layers(device.head_size())
    eager = mode == "eager"
    with Bench(device, output, "", context=256, all_shapes=True, enforce_eager=eager) as bench:
        for shape in bench.settings.shapes:
            bench.about = f"a model, {mode} and padded to {shape},"
            for slack in 0, 1:
                _fill(bench, shape, slack)
                expect(
                    not bench.compilations,
                    f"{bench.about} is compiled after warm-up. Likely cause: a shape or a constant "
                    "depends on the step's contents, and not on batch.shape alone",
                )
