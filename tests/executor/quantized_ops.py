"""One small graph with quantised matrices in every kind of op, and a run of it beside floats."""

import itertools

import numpy as np

from core.graph import functions as f
from core.graph import ops
from core.reference import TorchWorker
from core.testing import ENCODINGS, Chunk, Harness, random_quantized
from tests.executor.every_op import LIMITS, weights
from tests.executor.parts import default_parts

WIDTH, EXPERTS = 256, 4
STEPS = [[Chunk(range(3, 22), [1, 2])], [Chunk([40], [1, 2], 19)]]


def matrices(*names):
    """A function that makes matrices of these encodings in turn."""
    turns = enumerate(itertools.cycle(names))

    def matrix(rows, columns=WIDTH):
        turn, name = next(turns)
        return random_quantized(f"w{turn}", ENCODINGS[name], rows, columns, columns**-0.5)

    return matrix


def experts_of(x, matrix, routed):
    w, inner = weights(), 32
    gate, up = (tuple(matrix(inner) for _ in range(EXPERTS)) for _ in "gu")
    down = tuple(matrix(WIDTH, inner) for _ in range(EXPERTS))
    scores = f.linear(x, w(EXPERTS, WIDTH))
    if not routed:
        return f.experts(x, scores, ops.Experts(gate, up, down, 2, True, "silu"))
    biases = [tuple(w(n) for _ in range(EXPERTS)) for n in (inner, inner, WIDTH)]
    op = ops.RoutedExperts(gate, up, down, 2, ops.ClampedSwiGlu(1.7, 2), *biases)
    return f.experts(x, f.route(scores, ops.Route("softmax", 2, True)), op)


def quantized_ops():
    """Has each way to unpack, a tied head, linears of which some merge, and a mixed stack."""
    w, embedding = weights(), matrices("Q6_K")(150)
    x = f.embed_tokens(embedding)
    some = matrices("Q5_K", "Q5_K", "fp8 by block")
    q, k, v = (f.linear(x, some(n), w(n)) for n in (96, 48, 48))
    mixed = f.attention(q, k, v, ops.Attention(4, 2, 24, 0.2))
    x = x + f.linear(mixed, matrices("IQ4_NL")(WIDTH, 96))
    x = x + experts_of(x, matrices("nvfp4"), routed=False)
    x = x + experts_of(x, matrices(*["int4 with zeros"] * 3, "int8 by row"), routed=True)
    latent = ops.LatentAttention(4, 2, 0.2, *(matrices("int4")(WIDTH, 32) for _ in "kv"))
    x = x + f.latent_attention(x, *(f.linear(x, w(n, WIDTH)) for n in (8, 32, 2)), latent)
    return f.linear(f.pick(x), embedding)


def check_against_floats(worker, output=None, **options):
    """Expects a prefill and a decode to give what the host does with the weights expanded."""
    output, options = quantized_ops() if output is None else output, LIMITS | options

    def run(harness):
        with harness:
            return [harness.values(chunks, [len(chunks[0].tokens) - 1]) for chunks in STEPS]

    expected = run(Harness(TorchWorker(default_parts()), output, dequantize=True, **LIMITS))
    found = run(harness := Harness(worker, output, **options))
    np.testing.assert_allclose(found, expected, atol=2e-5 * np.abs(expected).max(), equal_nan=False)
    return harness.footprint
