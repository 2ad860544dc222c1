"""Values as large as trained models have, which random weights never reach."""

from __future__ import annotations

import numpy as np

from core.graph import functions as f
from core.plugin import Attention, DType, GatedDelta, SsmScan, Weight
from core.testing.conformance.bench import Bench
from core.testing.conformance.catalogue import PAGED, RECURRENT, Sizes
from core.testing.conformance.check import CheckGroup
from core.testing.conformance.device import DTYPES, Device
from core.testing.conformance.graphs import TOKENS, Graphs
from core.testing.conformance.scenarios import short
from core.testing.conformance.sweep import Sweep, run_sweep
from core.testing.harness import table

group = CheckGroup("magnitudes")


@group.check(dtype=DTYPES)
def attention_scores(device: Device, dtype: DType) -> None:
    suspect = (
        "the softmax does not subtract its largest score, the mask is not low enough, or a soft "
        "cap's tanh overflows"
    )
    about, sizes = "with scores of either sign in the ten thousands", Sizes(loud_scores=True)
    run_sweep(device, dtype, Sweep(about, PAGED, sizes, short, suspect))


@group.check(dtype=("float32", "bfloat16"))
def beyond_float16(device: Device, dtype: DType) -> None:
    graphs, size = Graphs(), device.head_size()
    x = table(graphs.values(TOKENS, 2 * size, spread=2**20))
    q, k = graphs.input(2 * size), graphs.input(2 * size)
    output = x + graphs.linear(f.attention(q, k, x, Attention(2, 2, size, size**-0.5)), x.width)
    with Bench(device, output, "a layer on values in the millions", dtype, sequences=2) as bench:
        bench.suspect = "a value or the KV cache passes through float16"
        bench.finish(bench.sequence(5), decoded=1)


@group.check(name=("gated_delta", "ssm_scan"), dtype=("bfloat16", "float16"))
def state(device: Device, name: str, dtype: DType) -> None:
    """Token 0 stores a large value under one key. The rest use another, at right angles to it."""
    graphs, size = Graphs(), 16
    keys = np.tile([1.0, -1.0], (TOKENS, 4))
    reads, values = table(keys), graphs.values(TOKENS, size)
    keys[0], values[0] = 1, 8192
    zero, never = (Weight.from_array("weight", np.array([each])) for each in (0.0, -32.0))
    writes, x, gate = table(keys), table(values), table(np.zeros((TOKENS, 1)))
    if name == "ssm_scan":
        output = f.ssm_scan(x, gate, writes, reads, SsmScan(1, 1, 8, size, never, zero, zero))
    else:
        output = f.gated_delta(reads, writes, x, gate, gate, GatedDelta(1, 1, 8, size, never, zero))
    with Bench(device, output, f"{name} on a large state", dtype, sequences=1, tokens=16) as bench:
        bench.suspect = "the state is kept in the model's dtype, and not in float32"
        sequence = bench.sequence(4, prefix=range(4))
        bench.step({sequence: 1}, rows=[])
        bench.finish(sequence, decoded=3)


@group.check(name=RECURRENT)
def gates(device: Device, name: str) -> None:
    """Trained heads forget at rates of 16 and more, whose running sum is too large for exp."""
    graphs, size = Graphs(), 16
    gate = table(np.resize([1.0, 96, 4, -96, 2], (TOKENS, 1)))
    rate, zero = (Weight.from_array("weight", np.array([each])) for each in (2.75, 0.0))
    x, keys = graphs.input(size), table(np.ones((TOKENS, 8)))
    if name == "ssm_scan":
        output = f.ssm_scan(x, gate, keys, keys, SsmScan(1, 1, 8, size, rate, zero, zero))
    elif name == "gated_delta":
        output = f.gated_delta(keys, keys, x, gate, gate, GatedDelta(1, 1, 8, size, rate, zero))
    else:
        output = f.causal_conv(graphs.extremes(size), graphs.weight(size, 3), None, silu=True)
    with Bench(device, output, f"{name} on large gates", sequences=1) as bench:
        bench.suspect = "exp overflows in a softplus, a sigmoid or the inverse of a chunk's decay"
        bench.tolerance = max(bench.tolerance, 4e-3)  # A difference of running sums is coarse.
        bench.finish(bench.sequence(40), decoded=5)
