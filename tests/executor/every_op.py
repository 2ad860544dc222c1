"""One small graph with every op that a torch worker runs by its reference, and a run of it."""

import numpy as np

from core.graph import functions, ops
from core.plugin import SPARE_BLOCK, Weight
from core.reference import TorchWorker
from core.testing import Chunk, Harness, table
from tests.executor.parts import default_parts

WINDOW, BLOCK, WIDTH, TOKENS = 9, 16, 12, 50
LIMITS = {"dtype": "float32", "context": 64, "max_num_seqs": 2, "max_num_batched_tokens": 32}
SEQUENCE = np.random.default_rng(1).integers(1, TOKENS - 1, 45).tolist()
OTHER = [7, 8, 9, 10]
EXTRA = np.random.default_rng(2).normal(size=(TOKENS, WIDTH)).astype(np.float32)
"""The named input, by token."""


def weights(seed=0):
    rng = np.random.default_rng(seed)
    return lambda *shape: Weight.from_array("w", rng.normal(0, shape[-1] ** -0.5, shape))


def attention_layers(x, w):
    """Two windowed layers that share a cache, and then a full one."""
    k, v = (functions.linear(x, w(6, WIDTH)) for _ in "kv")
    for window in WINDOW, WINDOW, None:
        x = x + functions.attention(x, k, v, ops.Attention(4, 2, 3, 0.5, window))
    return x


def every_op():
    f, w = functions, weights()

    def projected(*widths):
        return [f.linear(x, w(width, WIDTH)) for width in widths]

    x = table(w(TOKENS, WIDTH).read()) + f.named_input("extra", WIDTH)
    x = x + f.causal_conv(x, w(WIDTH, 4), w(WIDTH), silu=True)
    x = f.named_output(attention_layers(x, w), "attended")
    x = x + f.gated_delta(*projected(10, 10, WIDTH, 4, 4), ops.GatedDelta(4, 2, 5, 3, w(4), w(4)))
    x = f.rms_norm(x, w(WIDTH), 1e-6, offset=1.0)
    x = x + f.ssm_scan(x, *projected(4, 10, 10), ops.SsmScan(4, 2, 5, 3, w(4), w(4), w(4)))
    x = x + f.attention(x, *projected(6, 6), ops.SinkAttention(4, 2, 3, 0.3, w(4), WINDOW))
    x = x + f.attention(x, *projected(6, 6), ops.ChunkedAttention(4, 2, 3, 0.3, WINDOW))
    latent = ops.LatentAttention(4, 2, 0.2, w(WIDTH, 5), w(WIDTH, 5))
    x = x + f.latent_attention(x, *projected(8, 5, 2), latent)
    x = f.scale_by_position(f.scale_columns(f.sigmoid(x), w(WIDTH)), 7, 0.1, 1)

    def stack(*shape):
        return tuple(w(*shape) for _ in range(8))

    routing = f.route(*projected(8), ops.Route("sigmoid", 2, True, 2.0, w(8), 4, 2, 2))
    matrices = stack(6, WIDTH), stack(6, WIDTH), stack(WIDTH, 6)
    biases = stack(6), stack(6), stack(WIDTH)
    experts = ops.RoutedExperts(*matrices, 2, ops.ClampedSwiGlu(1.7, 2), *biases)
    return f.named_output(f.pick(x + f.experts(x, routing, experts)), "last")


def chunk(start, stop):
    """Part of SEQUENCE, with the blocks behind the window freed, and states in alternate slots."""
    freed = max(start - WINDOW + 1, 0) // BLOCK
    windowed = [SPARE_BLOCK] * freed + [3, 1, 2][freed:]
    slots = 1 + start % 2, 1 + stop % 2
    return Chunk(SEQUENCE[start:stop], [1, 2, 3], start, slots, {WINDOW: windowed})


STEPS = [
    [chunk(0, 27)],
    [Chunk(OTHER[:3], [4])],
    [chunk(27, 28), Chunk(OTHER[3:], [4], 3)],
    [chunk(28, 43)],
    [chunk(43, 44)],
]


def loaded(worker, output, **options):
    return Harness(worker, output, blocks=5, windows={WINDOW: 4}, block_size=BLOCK, **options)


def planned(harness, chunks):
    plan = harness.plan(chunks, np.cumsum([len(each.tokens) for each in chunks]) - 1)
    plan.inputs, plan.return_logits = {"extra": EXTRA[plan.batch.tokens]}, True
    return plan


def check_every_op(worker, output=None, steps=STEPS, overlap=False, **options):
    """Expects `worker` to give, step by step, what the host gives for each sequence in one step.

    Conformance holds the host's references to their equations. With `overlap`, all steps begin
    before the first is collected.
    """
    output = every_op() if output is None else output
    with Harness(TorchWorker(default_parts()), output, dtype="float32") as host:
        plan = host.plan([Chunk(SEQUENCE, [1, 2, 3]), Chunk(OTHER, [4])])
        plan.inputs, plan.return_logits = {"extra": EXTRA[plan.batch.tokens]}, True
        whole = host.run(plan)

    def check(chunks, result):
        firsts = [each.cached + len(SEQUENCE) * (each.blocks == [4]) for each in chunks]
        rows = [first + np.arange(len(c.tokens)) for first, c in zip(firsts, chunks, strict=True)]
        last = [each[-1] for each in rows]
        np.testing.assert_allclose(result.logits, whole.logits[last], atol=1e-4, equal_nan=False)
        assert (result.outputs or {}).keys() == (whole.outputs or {}).keys()
        for label, values in (whole.outputs or {}).items():
            wanted = values[last if label == "last" else np.concatenate(rows)]
            np.testing.assert_allclose(result.outputs[label], wanted, atol=1e-4, equal_nan=False)

    with loaded(worker, output, **LIMITS | options) as harness:
        begun = ((chunks, harness.begin(planned(harness, chunks))) for chunks in steps)
        for chunks, collect in list(begun) if overlap else begun:
            check(chunks, collect())
        return harness.footprint


def check_after_an_overflow(worker, op=None, **options):
    """Expects no harm from NaN in the spare block, at which the entries of freed blocks point.

    Padding attends to its step's sequence, and so carries that one's overflow there.
    """
    op, values = op or ops.Attention(4, 4, 3, 0.5, WINDOW), weights()(TOKENS, WIDTH).read().copy()
    values[-1] = np.nan
    x = table(values)
    output = functions.attention(x, x, x, op)
    with Harness(TorchWorker(default_parts()), output, dtype="float32") as host:
        expected = host.values([Chunk(SEQUENCE, [1, 2, 3])])
    with loaded(worker, output, **LIMITS | options) as harness:
        assert WINDOW in harness.footprint.windows
        for start, stop in (0, 27), (27, 28), (28, 44):
            harness.run(planned(harness, [Chunk([TOKENS - 1] * BLOCK, [SPARE_BLOCK])]))
            found = harness.run(planned(harness, [chunk(start, stop)])).logits
            np.testing.assert_allclose(found[0], expected[stop - 1], atol=1e-4, equal_nan=False)
