"""Weights that are quantised already, in each kind of encoding that the worker says it knows."""

from __future__ import annotations

import functools
import operator

import numpy as np

from core.graph import functions as f
from core.plugin import Encoding, Experts, Node
from core.testing.conformance.bench import Bench
from core.testing.conformance.check import CheckGroup, expect
from core.testing.conformance.device import Device, Skip
from core.testing.conformance.graphs import TOKENS, Graphs
from core.testing.harness import table
from core.testing.quantized import ENCODINGS, random_quantized
from core.weights.quantized import ENCODING_KINDS

group = CheckGroup("quantized")

WIDTH = 256
LARGE = {"inputs": (16, 29_696), "outputs": (4352, WIDTH)}
ERROR = 0.05
"""The relative error allowed where activations may be rounded to 8 bits."""


def _declared(device: Device, *kinds: str) -> list[Encoding]:
    known = device.capabilities.encodings.intersection(kinds)
    found = [each for each in ENCODINGS.values() if each.kind in known]
    if not found:
        raise Skip("encodings does not have it")
    return found


def _products(encodings: list[Encoding], rows: int, columns: int) -> Node:
    """Inputs of -1, 0 and 1 lose nothing if they are rounded, so the weights must be exact."""
    x = table(np.random.default_rng(0).integers(-1, 2, (TOKENS, columns), np.int8))
    weights = [random_quantized(e.name, e, rows, columns, columns**-0.5) for e in encodings]
    return functools.reduce(operator.add, (f.linear(x, each) for each in weights))


@group.check(kind=sorted(ENCODING_KINDS))
def matrices(device: Device, kind: str) -> None:
    encodings = _declared(device, kind)
    embedding = f.embed_tokens(random_quantized("embedding", encodings[0], TOKENS, 64, 1))
    about = f"the sum of matrices of {', '.join(each.name for each in encodings)}"
    with Bench(device, embedding + _products(encodings, 64, WIDTH), about) as bench:
        bench.finish(bench.sequence(20), decoded=1)


@group.check(kind=sorted(ENCODING_KINDS), axis=LARGE)
def large_matrices(device: Device, kind: str, axis: str) -> None:
    """The kind's first and last encodings."""
    first, *others = _declared(device, kind)
    encodings, (rows, columns) = [first, *others[-1:]], LARGE[axis]
    about = f"a matrix of {rows:,} by {columns:,} in {' and '.join(e.name for e in encodings)}"
    with Bench(device, _products(encodings, rows, columns), about, sequences=1, tokens=16) as bench:
        bench.suspect = "a sum, or the index of a row or a group, is held in too few bits"
        bench.finish(bench.sequence(6), decoded=1)


@group.check()
def experts(device: Device) -> None:
    encodings, graphs = _declared(device, *ENCODING_KINDS), Graphs()
    first = encodings[0]
    last = next((each for each in reversed(encodings) if not each.has_factors), encodings[-1])
    gate, up, down = (
        tuple(random_quantized(f"{name}{i}", encoding, *shape, shape[1] ** -0.5) for i in range(3))
        for name, encoding, shape in [
            ("gate", first, (64, WIDTH)),
            ("up", first, (64, WIDTH)),
            ("down", last, (WIDTH, 64)),
        ]
    )
    scores = table(graphs.values(TOKENS, 3))
    output = f.experts(graphs.input(WIDTH), scores, Experts(gate, up, down, 2, True, "silu"))
    invariant = bool(device.capabilities.batch_invariant)
    about = f"experts of {first.name} and {last.name}"
    with Bench(device, output, about, batch_invariant=invariant) as bench:
        count = min(8, bench.settings.max_num_batched_tokens, bench.settings.max_scored_rows)
        sequence = bench.sequence(count)
        whole, alone = (bench.values([sequence.chunk(n)]) for n in (count, 1))
    error = np.linalg.norm(whole - sequence.expected) / np.linalg.norm(sequence.expected)
    expect(error <= ERROR, f"{bench.about} are off by {error:.0%}, more than rounding explains")
    expect(
        not invariant or (alone == whole[:1]).all(),
        f"batch_invariant is declared, but the results of {bench.about} depend on the batch",
    )
