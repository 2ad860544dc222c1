"""Values as large as trained models have, which random weights never reach."""

from __future__ import annotations

import numpy as np

from core.graph import functions as f
from core.plugin import Attention, DType, GatedDelta, SsmScan, Weight
from core.testing.conformance.bench import Bench
from core.testing.conformance.catalogue import PAGED, Sizes
from core.testing.conformance.check import CheckGroup
from core.testing.conformance.device import DTYPES, Device
from core.testing.conformance.graphs import TOKENS, Graphs
from core.testing.conformance.scenarios import short
from core.testing.conformance.sweep import Sweep, run_sweep
from core.testing.harness import table

group = CheckGroup("magnitudes")


@group.check(dtype=DTYPES)
def attention_scores(device: Device, dtype: DType) -> None:
    names = [name for name in PAGED if name != "capped_attention"]
    suspect = "the softmax does not subtract its largest score, or the mask is not low enough"
    about, sizes = "with scores of either sign in the ten thousands", Sizes(loud_scores=True)
    run_sweep(device, dtype, Sweep(about, names, sizes, short, suspect))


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
