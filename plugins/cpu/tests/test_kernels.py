"""Each instruction set against the reference ops, on shapes that fit no vector, tile or strip."""

import functools
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch

from core.plugin import (
    BIAS,
    Activation,
    Attention,
    Embed,
    Experts,
    LayerNorm,
    Linear,
    Node,
    PhiloxGenerator,
    RmsNorm,
    Rope,
    Scale,
    SoftCap,
    Weight,
)
from core.reference import sample
from core.testing import Chunk, Harness, table

pytestmark = pytest.mark.usefixtures("isa")

DTYPES = "float32", "bfloat16", "float16"
every_dtype = pytest.mark.parametrize("dtype", DTYPES)
TOKENS = 29
wide = functools.partial(pytest.param, marks=pytest.mark.wide)


def rounded(values, dtype):
    return torch.from_numpy(values).to(getattr(torch, dtype)).float().numpy()


def weight(rng, *shape, scale=1.0):
    return Weight.from_array("w", rng.normal(0, scale, shape))


def apply(op, *inputs, width=None):
    return Node(op, inputs, width or inputs[0].width, picked=False)


def linear(rng, x, outputs, bias=True):
    matrix = weight(rng, outputs, x.width, scale=x.width**-0.5)
    return apply(Linear(matrix, weight(rng, outputs) if bias else None), x, width=outputs)


def rope(x, size, pairs, scale=1.0):
    return apply(Rope(size, tuple(0.7 ** np.arange(pairs)), scale), x)


def head_norm(rng, x, size):
    return apply(RmsNorm(weight(rng, size, scale=0.2), 1e-3, offset=1.0, per_head=True), x)


def experts(rng, x, scores, inner, chosen, normalise=True, activation="silu"):
    gate, up, down = (
        tuple(weight(rng, *shape, scale=shape[1] ** -0.5) for _ in range(scores.width))
        for shape in [(inner, x.width), (inner, x.width), (x.width, inner)]
    )
    return apply(Experts(gate, up, down, chosen, normalise, activation), x, scores)


def attention(rng, heads, kv_heads, size, window=None, rotary_pairs=0, cap=None):
    q, k, v = (table(rng.normal(size=(TOKENS, n * size))) for n in (heads, kv_heads, kv_heads))
    if rotary_pairs:
        q, k = rope(q, size, rotary_pairs), rope(k, size, rotary_pairs)
    return apply(Attention(heads, kv_heads, size, 1.5 * size**-0.5, window, cap), q, k, v)


def block(rng, x, size, inner):
    """A transformer layer and a head: all that the plugin fuses."""
    h = apply(RmsNorm(weight(rng, x.width), 1e-5), x)
    q, k, v = linear(rng, h, 6 * size), linear(rng, h, 2 * size, False), linear(rng, h, 2 * size)
    h = apply(Attention(6, 2, size, 0.2), rope(q, size, 10), rope(k, size, 10), v)
    x = x + linear(rng, h, x.width)
    h = apply(LayerNorm(weight(rng, x.width), weight(rng, x.width), 1e-5), x)
    h = apply(Activation("silu"), linear(rng, h, inner)) * linear(rng, h, inner)
    return linear(rng, linear(rng, h, x.width, bias=False) + x, 35)


def sparse_block(rng, x, size, inner):
    """The other fusions: per-head norms, norms before residuals, experts, and soft caps."""
    q, k, v = (linear(rng, x, heads * size) for heads in (6, 2, 2))
    q, k = (rope(head_norm(rng, y, size), size, 8, scale=1.2) for y in (q, k))
    h = linear(rng, apply(Attention(6, 2, size, 0.2, window=41, soft_cap=3.0), q, k, v), x.width)
    x = x + apply(RmsNorm(weight(rng, x.width, scale=0.2), 1e-5, offset=1.0), h)
    h = apply(RmsNorm(weight(rng, x.width), 1e-5), x)
    # Scores that no rounding reorders.
    scores = table(rng.permuted(np.tile(np.arange(7) / 2, (TOKENS, 1)), axis=1))
    return apply(SoftCap(5.0), linear(rng, x + experts(rng, h, scores, inner, 3), 35))


every_block = pytest.mark.parametrize("layer", [block, sparse_block])
# A model's width, its heads' and its MLP's. AMX takes only bfloat16, in multiples of 32.
every_size = pytest.mark.parametrize(
    ("dtype", "sizes"),
    [*((dtype, (50, 20, 77)) for dtype in DTYPES), wide("bfloat16", (64, 32, 96))],
    ids=str,
)


@every_dtype
@pytest.mark.parametrize(
    ("inputs", "outputs"), [(1, 1), (17, 65), (129, 31), (132, 31), wide(160, 70), (835, 130)]
)
def test_linear_at_every_number_of_rows(matches_reference, rng, dtype, inputs, outputs):
    x = table(rng.normal(size=(TOKENS, inputs)))
    steps = [[Chunk(range(rows), [1, 2])] for rows in (1, 2, 3, 4, 5, 6, 7, 13, TOKENS)]
    steps.append([Chunk([*range(TOKENS)] * 2, [1, 2, 3, 4])])  # Enough to widen weights first.
    matches_reference(linear(rng, x, outputs), dtype, steps)


@pytest.mark.wide
@pytest.mark.bitwise
def test_a_deep_product_has_the_same_bits_in_bands_of_strips(matches_reference, new_worker, rng):
    """Inputs that outgrow the second-level cache are shared out in another way."""
    output = linear(rng, table(rng.normal(size=(TOKENS, 1696))), 330)
    tokens, blocks = rng.integers(TOKENS, size=230), range(1, 16)
    matches_reference(output, "bfloat16", [[Chunk(tokens[:70], blocks)]])
    harness = Harness(new_worker(threads=1), output, dtype="bfloat16", context=600, block_size=16)
    expected = harness.values([Chunk(tokens, blocks)])
    for rows in 1, 16, 17, 33:
        actual = harness.values([Chunk(tokens[-rows:], blocks)])
        np.testing.assert_array_equal(actual, expected[-rows:])


@every_dtype
@pytest.mark.parametrize("kind", ["silu", "gelu", "gelu_tanh", "relu"])
def test_activations_alone_fused_and_gated(matches_reference, rng, dtype, kind):
    x = table(rng.normal(0, 3, (TOKENS, 37)))
    matches_reference(apply(Activation(kind), x), dtype)
    matches_reference(apply(Activation(kind), linear(rng, x, 70)), dtype)
    matches_reference(linear(rng, x, 70) * apply(Activation(kind), linear(rng, x, 70)), dtype)


@pytest.mark.parametrize("kind", ["silu", "gelu", "gelu_tanh"])
def test_activations_saturate_without_nan(matches_reference, kind):
    values = np.outer(np.logspace(-3, 9, TOKENS), [-1, 1, 0])
    matches_reference(apply(Activation(kind), table(values)), "float32")


@pytest.mark.parametrize("op", [Scale(-2.5), SoftCap(1.5)], ids=str)
def test_scales_and_caps_alone_and_fused(matches_reference, rng, op):
    x = table(rng.normal(0, 3, (TOKENS, 37)))
    matches_reference(apply(op, x) + apply(op, linear(rng, x, 37)), "float32")


def test_a_soft_cap_is_accurate_at_every_magnitude(new_worker):
    values = np.outer(np.logspace(-20, 30, 100), np.linspace(-1, 1, 21)).astype(np.float32)
    values[0, :3] = np.nan, np.inf, -np.inf
    harness = Harness(new_worker(), apply(SoftCap(50.0), table(values)), dtype="float32")
    actual = harness.values([Chunk(range(100), range(1, 9))])
    np.testing.assert_allclose(actual, 50 * np.tanh(values.astype(np.float64) / 50), rtol=1e-6)


@pytest.mark.parametrize(("heads", "size"), [(1, 3), (3, 15), (8, 8), (2, 83)])
def test_norms_of_heads(matches_reference, rng, heads, size):
    x = table(rng.normal(1, 2, (TOKENS, heads * size)))
    normed = head_norm(rng, x, size)
    matches_reference(apply(LayerNorm(*[weight(rng, x.width)] * 2, 1e-2), normed) + x, "float32")
    q, k = head_norm(rng, x, size), head_norm(rng, x, size)
    matches_reference(apply(Attention(heads, heads, size, 0.3), q, k, x), "float32")


@every_dtype
@pytest.mark.parametrize(
    ("count", "shape"),
    [(1, (5, 1)), (4, (97, 4, False, "gelu_tanh")), (8, (33, 2)), (70, (6, 8, False))],
    ids=str,
)
def test_experts(matches_reference, rng, dtype, count, shape):
    scores = rng.normal(size=(TOKENS, count)).round(1)  # With ties.
    x, scores = table(rng.normal(size=(TOKENS, 67))), table(rounded(scores, "bfloat16"))
    steps = [[Chunk(range(rows), [1, 2])] for rows in (1, 2, TOKENS)]
    matches_reference(experts(rng, x, scores, *shape), dtype, steps)


def test_an_expert_with_more_rows_than_a_task_takes(matches_reference, rng):
    x, scores = (table(rng.normal(mean, 1, (TOKENS, 3))) for mean in (0, [1, 0, -1]))
    steps = [[Chunk(rng.integers(TOKENS, size=1000), range(1, 64))]]
    matches_reference(experts(rng, x, scores, 4, 2), "float32", steps)


@pytest.mark.parametrize("normalise", [False, True])
def test_a_non_finite_router_logit_spoils_only_its_row(new_worker, rng, normalise):
    scores = rng.normal(size=(TOKENS, 9))
    scores[0], scores[1], scores[2, 8], scores[3, 4] = np.nan, -np.inf, np.nan, np.inf
    scores[4, 1:] = -np.inf
    output = experts(rng, table(rng.normal(size=(TOKENS, 10))), table(scores), 5, 3, normalise)
    harness = Harness(new_worker(), output, dtype="float32")
    values = harness.values([Chunk(range(TOKENS), [1])])
    assert np.isnan(values[:4]).all()
    assert np.isfinite(values[4:]).all()
    np.testing.assert_array_equal(values[4:], harness.values([Chunk(range(4, TOKENS), [1])]))


@every_dtype
@pytest.mark.parametrize("width", [2, 23, 64, 203])
def test_row_wise_ops(matches_reference, rng, dtype, width):
    x, y = (table(rounded(rng.normal(1, 2, (TOKENS, width)), dtype)) for _ in "xy")
    positions = apply(Embed(weight(rng, TOKENS + 2, width), "position", 2), width=width)
    matches_reference(x * y + positions, dtype)
    matches_reference(apply(RmsNorm(weight(rng, width), 1e-2), x), dtype)
    matches_reference(apply(LayerNorm(weight(rng, width), weight(rng, width), 1e-2), x), dtype)


@pytest.mark.parametrize(("size", "pairs"), [(2, 1), (22, 11), (64, 32), (80, 19)])
def test_rope(matches_reference, rng, size, pairs):
    x = table(rng.normal(size=(TOKENS, 3 * size)))
    matches_reference(rope(x, size, pairs), "float32", [[Chunk(range(TOKENS), range(1, 70), 1000)]])


@every_dtype
@pytest.mark.parametrize(
    "shape",
    [
        (14, 2, 8),
        (3, 3, 5),
        (5, 1, 80, None, 12),
        (4, 2, 64, 19, 32),
        (8, 2, 112, 1),
        wide((7, 1, 128)),
        (2, 1, 9, None, 0, 2.0),
    ],
    ids=str,
)
def test_attention_with_prefill_and_decode_mixed(matches_reference, rng, dtype, shape):
    def chunk(count, blocks, cached=0):
        return Chunk(rng.integers(TOKENS, size=count), blocks, cached)

    a, b, c = [9, 2, 7, 4, 12], [3, 8, 1], [6, 5, 11]
    steps = [
        [chunk(47, a), chunk(1, b), chunk(16, c)],
        [chunk(1, c, 16), chunk(18, a, 47), chunk(2, b, 1)],
        [chunk(1, a, 65)],
    ]
    matches_reference(attention(rng, *shape), dtype, steps)


@every_dtype
@pytest.mark.parametrize(("size", "window"), [(6, None), (6, 300), wide(32, 600)])
def test_attention_across_spans(matches_reference, rng, dtype, size, window):
    tokens, blocks = rng.integers(TOKENS, size=1031), rng.permutation(np.arange(1, 23))
    cuts = [0, 500, 530, 1023, 1024, 1025, 1030, 1031]
    steps = [[Chunk(tokens[a:b], blocks, a)] for a, b in pairwise(cuts)]
    matches_reference(attention(rng, 2, 1, size, window), dtype, steps, block_size=48)


@every_dtype
@pytest.mark.parametrize(("size", "window"), [(8, 1), (8, 20), (8, 70), wide(32, 20)])
def test_blocks_before_the_window_are_not_read(new_worker, rng, dtype, size, window):
    values = rng.normal(size=(TOKENS, size))
    values[0] = np.nan
    x, tokens, blocks = table(values), rng.integers(1, TOKENS, size=600), np.arange(2, 40)
    output = apply(Attention(1, 1, size, 0.3, window), x, x, x)
    harness = Harness(new_worker(), output, dtype=dtype, context=600, block_size=16)
    harness.values([Chunk([0] * 16, [1])])
    expected = harness.values([Chunk(tokens, blocks)])
    for start, stop in (85, 86), (101, 170), (500, 560), (531, 532), (599, 600):
        kept = np.where(np.arange(len(blocks)) < (start - window + 1) // 16, 1, blocks)
        actual = harness.values([Chunk(tokens[start:stop], kept, start)])
        np.testing.assert_array_equal(actual, expected[start:stop])
    assert np.isfinite(expected).all()


@every_size
@every_block
def test_a_whole_layer(matches_reference, rng, dtype, sizes, layer):
    matches_reference(layer(rng, table(rng.normal(size=(TOKENS, sizes[0]))), *sizes[1:]), dtype)


@every_size
@every_block
@pytest.mark.bitwise
def test_the_same_bits_for_any_chunks_neighbours_threads_and_stale_cache(
    new_worker, rng, dtype, sizes, layer
):
    values = rng.normal(size=(TOKENS, sizes[0]))
    values[0] = np.nan
    output, tokens = layer(rng, table(values), *sizes[1:]), rng.integers(1, TOKENS, size=530)
    whole = Harness(new_worker(threads=1), output, dtype=dtype, context=600, block_size=64)
    expected = whole.values([Chunk(tokens, range(1, 10))])
    assert np.isfinite(expected).all()

    pieces = Harness(new_worker(threads=3), output, dtype=dtype, context=600, block_size=16)
    blocks = rng.permutation(np.arange(3, 40))
    pieces.values([Chunk([0] * 16 * len(blocks), blocks)], rows=[0])
    cuts = [0, 1, 2, 5, 9, 14, 33, 300, 511, 512, 513, 514, 529, 530]
    for index, (start, stop) in enumerate(pairwise(cuts)):
        neighbour = [Chunk([0] * (index % 3), [1])] if index % 3 else []
        actual = pieces.values([*neighbour, Chunk(tokens[start:stop], blocks, start)])
        np.testing.assert_array_equal(actual[index % 3 :], expected[start:stop])


@every_dtype
@pytest.mark.parametrize("shape", [(3, 3, 5), (4, 2, 64, 19, 32), (2, 1, 83)], ids=str)
@pytest.mark.bitwise
def test_an_int8_cache_is_close_and_has_the_same_bits_in_any_step(new_worker, rng, dtype, shape):
    heads, kv_heads, size, *rest = shape
    values = [rng.normal(size=(TOKENS, n * size)) for n in (heads, kv_heads, kv_heads)]
    values[2] *= np.logspace(-2, 2, TOKENS)[:, None]  # Each position has scales of its own.
    values[1][0] = values[2][0] = np.nan
    q, k, v = map(table, values)
    if rest:
        q, k = rope(q, size, rest[1]), rope(k, size, rest[1])
    output = apply(Attention(heads, kv_heads, size, size**-0.5, *rest[:1]), q, k, v)

    def load(threads, **options):
        return Harness(new_worker(threads), output, context=600, block_size=16, **options)

    tokens, blocks = rng.integers(1, TOKENS, size=530), rng.permutation(np.arange(1, 35))
    exact = load(1, dtype="float32").values([Chunk(tokens, blocks)])
    expected = load(1, dtype=dtype, kv_cache_dtype="int8").values([Chunk(tokens, blocks)])
    errors = np.linalg.norm(expected - exact, axis=1) / np.linalg.norm(exact, axis=1)
    assert 1e-3 < errors.mean() < 0.015 and errors.max() < 0.08

    pieces = load(3, dtype=dtype, kv_cache_dtype="int8")
    assert np.isnan(pieces.values([Chunk([0] * 530, blocks)], rows=[529])).all()
    for start, stop in pairwise([0, 1, 2, 5, 33, 511, 512, 513, 529, 530]):
        actual = pieces.values([Chunk(tokens[start:stop], blocks, start)])
        np.testing.assert_array_equal(actual, expected[start:stop])


@pytest.mark.parametrize("inputs", [150, wide(160)])
@pytest.mark.parametrize("outliers", [0, 0.01, 0.5])
def test_compressed_weights_keep_every_bit(new_worker, rng, inputs, outliers):
    matrix = rng.normal(0, 0.02, (70, inputs))
    odd = rng.random(matrix.shape) < outliers
    matrix[odd] *= rng.choice([0, 1e-30, 1e-6, -1e-5, 50], odd.sum())
    matrix = rounded(matrix, "bfloat16")

    as_table = Harness(new_worker(), table(matrix), dtype="bfloat16")
    np.testing.assert_array_equal(as_table.values([Chunk(range(70), range(1, 9))]), matrix)
    product = apply(Linear(Weight.from_array("w", matrix)), table(np.eye(inputs)), width=70)
    as_layer = Harness(new_worker(), product, dtype="bfloat16", context=inputs)
    np.testing.assert_array_equal(as_layer.values([Chunk(range(inputs), range(1, 9))]), matrix.T)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_weights_round_as_torch_rounds_them(request, new_worker, rng, dtype):
    values = (rng.normal(size=(TOKENS, 99)) * np.logspace(-9, 4, 99)).astype(np.float32)
    if "qemu-Haswell" in request.node.name:  # Unlike a processor, qemu flushes F16C's subnormals.
        values[np.abs(values) < np.finfo(np.float16).tiny] = 0
    harness = Harness(new_worker(), table(values), dtype=dtype)
    np.testing.assert_array_equal(
        harness.values([Chunk(range(TOKENS), [1])]), rounded(values, dtype)
    )


def test_huge_scores_give_no_nan(matches_reference, rng):
    q, k, v = (table(rng.normal(0, scale, (TOKENS, 8))) for scale in (1e7, 1e7, 1))
    matches_reference(apply(Attention(1, 1, 8, 0.3), q, k, v), "float32")


@pytest.mark.wide
def test_scores_far_from_zero_in_some_rows_and_spans(matches_reference, new_worker, rng):
    q, k, v = (rounded(rng.normal(size=(TOKENS, 32)), "bfloat16") for _ in "qkv")
    q[:, 0] = rng.permutation(np.resize([0, 36, -36, 44, -44, 48, -48, 100, -100, 1024], TOKENS))
    k[:20, 0], k[20:, 0] = 4, 3.5
    output = apply(Attention(1, 1, 32, 0.25), *map(table, (q, k, v)))
    tokens = np.r_[rng.integers(20, size=512), rng.integers(20, TOKENS, size=88)]
    blocks = range(1, 39)
    matches_reference(output, "bfloat16", [[Chunk(tokens, blocks)]])
    harness = Harness(new_worker(), output, dtype="bfloat16", context=600, block_size=16)
    expected = harness.values([Chunk(tokens, blocks)])
    for at in range(500, 540):
        actual = harness.values([Chunk(tokens[at : at + 1], blocks, at)])
        np.testing.assert_array_equal(actual[0], expected[at])


@every_dtype
@pytest.mark.parametrize("size", [16, wide(32)])
def test_a_position_can_be_written_again(matches_reference, rng, dtype, size):
    steps = [[Chunk([0, 1, 2], [1])], [Chunk([3], [1], 1)], [Chunk([4, 5], [1], 2)]]
    matches_reference(attention(rng, 2, 1, size), dtype, steps)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("large", ["keys", "values"])
def test_what_a_float16_cache_cannot_hold_gives_nan(new_worker, large, sign):
    x, factor = (table(np.array([[1.0] * 4, [last] * 4])) for last in (1000.0, sign * 1000.0))
    keys, values = (x * factor, x) if large == "keys" else (x, x * factor)
    harness = Harness(
        new_worker(), apply(Attention(1, 1, 4, 1.0), x, keys, values), dtype="float16"
    )
    assert np.isnan(harness.values([Chunk([0, 1], [1])])[1]).all()


@pytest.mark.parametrize("vocabulary", [3, 257, 1999])
def test_sampling(new_worker, rng, vocabulary):
    rows = 100
    logits = rng.normal(0, 2, (rows, vocabulary)).astype(np.float32)
    logits[::3] = logits[::3].round()  # Ties, and zeros.
    logits[1], logits[2, 1:] = np.nan, -np.inf
    harness = Harness(new_worker(), table(logits), dtype="float32")
    plan = harness.plan([Chunk(range(rows), range(1, 9))])
    choices = {
        "seed": rng.integers(2**63, size=rows),
        "position": range(5000),
        "logprobs": [-1, 0, 2, vocabulary],
        "temperature": [0, 0.01, 0.7, 2],
        "top_p": [1, 1, 1e-9, 0.53, 0.97],
        "min_p": [0, 0, 0.2, 1],
        "top_k": [0, 0, 1, 2, vocabulary // 2],
        "repetition_penalty": [1, 0.7, 1.4],
        "frequency_penalty": [0, -0.5, 1],
        "presence_penalty": [0, 0.3],
        "output_start": [0, 10],
        "history_stop": [10, 40],
        "bias_stop": [0, 2],
        "mask": [-1, -1, 0, 1],
    }
    for name, values in choices.items():
        plan.draws[name] = rng.choice(values, rows)
    plan.draws[::7]["token"], plan.draws[::7]["temperature"] = vocabulary - 1, 0
    plan = replace(
        plan,
        history=rng.integers(min(vocabulary, 30), size=40, dtype=np.int32),
        biases=np.array([(2, 3.5), (1, -np.inf)], BIAS),
        masks=rng.integers(2**32, size=(2, -(-vocabulary // 32)), dtype=np.uint32),
    )

    actual, expected = harness.run(plan), sample(logits, plan, PhiloxGenerator())
    np.testing.assert_array_equal(actual.tokens, expected.tokens)
    np.testing.assert_array_equal(actual.scores.ranks, expected.scores.ranks)
    np.testing.assert_array_equal(actual.scores.top_tokens, expected.scores.top_tokens)
    np.testing.assert_allclose(actual.scores.logprobs, expected.scores.logprobs, atol=1e-5)
    np.testing.assert_allclose(actual.scores.top_logprobs, expected.scores.top_logprobs, atol=1e-5)
