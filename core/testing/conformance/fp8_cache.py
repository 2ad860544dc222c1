"""What an FP8 KV cache promises. A backend may scale by token, by head or by part of a head."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from core.graph import functions as f
from core.plugin import Attention, Node
from core.testing.conformance import maths
from core.testing.conformance.bench import Bench
from core.testing.conformance.cases import PAGED
from core.testing.conformance.check import expect
from core.testing.conformance.device import Device
from core.testing.conformance.graphs import POISON, TOKENS, Graphs, rotary
from core.testing.conformance.maths import Array
from core.testing.harness import table
from core.weights.dtypes import itemsize

ERROR = 0.1
"""The relative error allowed in a layer's output: about twice that of round-to-nearest."""
SCALE_BYTES = 8
"""What a head may take beside one byte for each value."""


def check_size(device: Device) -> None:
    size = device.head_size(64)
    output, sizes = Graphs().attention(4, 2, size), {}
    for name in "auto", "fp8":
        with Bench(device, output, f"a cache of {name}", kv_cache_dtype=name) as bench:
            sizes[name] = bench.footprint.per_block
    each = sizes["fp8"] / sizes["auto"] * itemsize(device.dtype)
    expect(
        each <= 1 + SCALE_BYTES / size,
        f"fp8 is declared, but a block of heads of {size} takes {each:.2f} bytes for each value",
    )


def check_range(device: Device) -> None:
    """Numbers that E4M3 holds exactly, once scaled, lose nothing however large or small."""
    size = device.head_size()
    for about, magnitude in ("beyond 448", 2.0**11), ("below 0.002", 2.0**-11):
        rng = np.random.default_rng(0)
        q = table(Graphs().values(TOKENS + 1, 4 * size))
        k, v = (table(_exact(rng, 2, size) * magnitude) for _ in "kv")
        output = f.attention(q, k, v, Attention(4, 2, size, size**-0.5 / magnitude))
        about = f"an fp8 cache of keys and values {about}, which a scale makes exact,"
        with Bench(device, output, about, kv_cache_dtype="fp8") as bench:
            bench.fill(bench.free[:4])
            bench.finish(bench.sequence(21), bench.sequence(5))


def _exact(rng: np.random.Generator, heads: int, size: int) -> Array:
    """Four significant bits, 448 in every eighth column, and a power of two for each head."""
    shape = TOKENS + 1, heads, size
    values = rng.integers(8, 16, shape) * 2.0 ** rng.integers(1, 5, shape)
    values[..., ::8] = 448
    values *= rng.choice([-1, 1], shape) * 2.0 ** rng.integers(-9, -6, (*shape[:2], 1))
    values[POISON] = np.nan
    return values.reshape(TOKENS + 1, -1)


def check_rounding(device: Device) -> None:
    """Each kind of attention is near its exact result, and the same in one chunk as in several."""
    graphs, size = Graphs(), device.head_size()
    q, k, v = (graphs.input(heads * size) for heads in (4, 2, 2))
    if "rope" in device.capabilities.ops:
        q, k = (f.rope(x, rotary(size, size // 2)) for x in (q, k))
    outputs = {"attention": f.attention(q, k, v, Attention(4, 2, size, size**-0.5))}
    invariant = bool(device.capabilities.batch_invariant)
    for name, output in (outputs | {name: case(device) for name, case in PAGED.items()}).items():
        if device.runs(output):  # An op that runs by its reference promises no bits.
            _check_layer(device, output, name, invariant and name in device.capabilities.ops)


def _check_layer(device: Device, output: Node, name: str, invariant: bool) -> None:
    options: dict[str, Any] = {"kv_cache_dtype": "fp8", "batch_invariant": invariant}
    with Bench(device, output, f"{name} with an fp8 cache", **options) as bench:
        sequence, results = bench.sequence(8), []
        for counts in (8,), (6, 1, 1):
            starts = np.cumsum([0, *counts]).tolist()
            chunks = [
                replace(sequence, cached=start).chunk(count)
                for start, count in zip(starts, counts, strict=False)
            ]
            results.append(np.concatenate([bench.values([chunk]) for chunk in chunks]))
    whole, pieces = results
    error = np.linalg.norm(whole - sequence.expected) / np.linalg.norm(sequence.expected)
    expect(error <= ERROR, f"{bench.about} is off by {error:.0%}, more than rounding explains")
    expect(
        maths.errors(pieces, whole).max() <= (0 if invariant else maths.TOLERANCES[device.dtype]),
        f"{bench.about} depends on how a prompt is cut into chunks. A step must read its own keys "
        "and values as rounded, and a scale must depend on one token alone",
    )
