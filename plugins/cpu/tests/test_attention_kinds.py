"""Sink, chunked and latent attention, window pools and shared caches, on each instruction set."""

import functools

import numpy as np
import pytest

import core.models as f
from core.plugin import (
    Attention,
    ChunkedAttention,
    LatentAttention,
    Rope,
    SinkAttention,
    Weight,
)
from core.testing import Chunk, Harness

pytestmark = pytest.mark.usefixtures("isa")

wide = functools.partial(pytest.param, marks=pytest.mark.wide)


@pytest.fixture
def layers(inputs, weight):
    """Makes a layer of each kind, with heads of `size`. AMX takes only multiples of 32."""

    def grouped(op, poisoned):
        widths = (n * op.head_size for n in (op.heads, op.kv_heads, op.kv_heads))
        return f.attention(*(inputs(width, poisoned) for width in widths), op)

    def sink(size, poisoned=False, window=19):
        return grouped(SinkAttention(6, 2, size, size**-0.5, weight(6), window), poisoned)

    def chunked(size, poisoned=False, window=19):
        return grouped(ChunkedAttention(3, 1, size, size**-0.5, window), poisoned)

    def latent(size, poisoned=False, window=None, heads=3, rope=None):
        rope = rope or (3 if size % 32 else 32)
        op = LatentAttention(heads, rope, 0.2, weight(heads * 7, size), weight(heads * 5, size))
        widths = heads * 7, heads * rope, size, rope
        return f.latent_attention(*(inputs(width, poisoned) for width in widths), op)

    return {"sink": sink, "chunked": chunked, "latent": latent}


every_kind = pytest.mark.parametrize("kind", ["sink", "chunked", "latent"])


@every_kind
@pytest.mark.parametrize(
    ("dtype", "size", "cache"),
    [
        ("float32", 21, "auto"),
        ("bfloat16", 18, "auto"),
        ("float16", 5, "auto"),
        ("float32", 35, "int8"),
        wide("float32", 21, "float16"),
        wide("bfloat16", 32, "float16"),
        wide("bfloat16", 32, "auto"),
    ],
)
def test_against_the_reference(matches_reference, mixed_steps, layers, kind, dtype, size, cache):
    matches_reference(layers[kind](size), dtype, mixed_steps, kv_cache_dtype=cache)


@pytest.mark.wide
@pytest.mark.parametrize(("kind", "window"), [("sink", None), ("chunked", 260), ("latent", None)])
def test_across_spans(matches_reference, layers, rng, kind, window):
    tokens, blocks = rng.integers(29, size=540), rng.permutation(34) + 1
    steps = [[Chunk(tokens[a:b], blocks, a)] for a, b in ((0, 515), (515, 516), (516, 540))]
    matches_reference(layers[kind](4, window=window), "float32", steps)


@pytest.mark.wide
@pytest.mark.parametrize("heads", [16, 128])
def test_latent_attention_at_deepseeks_sizes(matches_reference, layers, heads):
    steps = [[Chunk([1, 2, 3], [1])], [Chunk([4], [1], 3)]]
    output = layers["latent"](512, heads=heads, rope=64)
    matches_reference(output, "bfloat16", steps, context=16, blocks=2)


@pytest.mark.wide
@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_latent_attention_with_quantised_matrices(matches_reference, layers, quantization):
    matches_reference(layers["latent"](70), "float32", quantization=quantization)


def test_sinks_far_above_and_below_the_scores(matches_reference, inputs):
    op = SinkAttention(4, 1, 6, 0.4, Weight.from_array("w", np.array([-1e4, -3, 5, 1e4])))
    matches_reference(f.attention(inputs(24), inputs(6), inputs(6), op), "float32")


@every_kind
@pytest.mark.bitwise
@pytest.mark.parametrize(
    ("size", "length", "cache"), [(9, 90, "auto"), wide(9, 90, "int8"), wide(32, 530, "auto")]
)
def test_the_same_bits_with_freed_blocks(has_the_same_bits, layers, kind, size, length, cache):
    window = None if kind == "latent" else 19
    output = layers[kind](size, poisoned=True)
    has_the_same_bits(output, length, window, dtype="bfloat16", kv_cache_dtype=cache)


def test_groups_and_shared_caches(matches_reference, has_the_same_bits, new_worker, inputs):
    """Two layers share keys, one window has a pool and one has none, and one layer is full."""

    def model(poisoned):
        x, rope = inputs(16, poisoned), Rope(16, (1.0, 0.1))
        k, v = f.rope(x, rope), inputs(16, poisoned)
        for window in 20, None, 20, 7:
            x = x + f.attention(f.rope(x, rope), k, v, Attention(1, 1, 16, 0.1, window))
        return x

    matches_reference(model(False), "float32", windows={20: 9})
    has_the_same_bits(model(True), window=20, dtype="float32")
    footprint = Harness(new_worker(), model(False), dtype="float32", block_size=16).footprint
    assert (footprint.per_block, footprint.windows) == (3 * 2048, {20: 2048, 7: 2048})
