"""The ops of vision towers and of decoders that take images, on each instruction set."""

from dataclasses import replace

import numpy as np
import pytest

import core.models as f
from core.plugin import (
    Attention,
    AxialRope,
    Concat,
    EncoderAttention,
    LookaheadAttention,
    Node,
    Parts,
    PhiloxGenerator,
    PickGroups,
    RangeAttention,
    Rank,
    ReplaceRows,
    Rope,
)
from core.reference import TorchAttention, TorchWorker
from core.testing import Chunk, Harness

pytestmark = pytest.mark.usefixtures("isa")

LIMITS = {"block_size": 16, "context": 600, "blocks": 99, "max_num_batched_tokens": 600}


def values(harness, chunks, rows=None, **inputs):
    inputs = {label: np.asarray(given, np.float32) for label, given in inputs.items()}
    plan = replace(harness.plan(chunks, rows), inputs=inputs, return_logits=True)
    return harness.run(plan).logits


@pytest.fixture
def checked(new_worker):
    """Runs steps beside the reference, and gives the harness and the last step's values."""

    def checked(output, steps, dtype="float32", rows=None, **options):
        parts = Parts(
            rank=Rank(), attention=TorchAttention(), generator=PhiloxGenerator(), communicator=None
        )
        ours = Harness(new_worker(), output, dtype=dtype, **LIMITS, **options)
        reference = Harness(TorchWorker(parts), output, dtype="float32", **LIMITS)
        for chunks, inputs in steps:
            actual, expected = (values(each, chunks, rows, **inputs) for each in (ours, reference))
            bound = (2e-5 if dtype == "float32" else 3e-2) * np.abs(expected).max()
            np.testing.assert_allclose(actual, expected, rtol=0, atol=bound)
        return ours, actual

    return checked


def test_rows_are_replaced_and_grouped(checked, inputs, rng):
    x = f.apply(ReplaceRows(), inputs(7), f.named_input("new", 7), f.named_input("flag", 1))
    x = f.attention(x, x, x, EncoderAttention(1, 1, 7, 0.4))
    joined, mean = Node(PickGroups(3), (x,), 21, True), Node(PickGroups(3, True), (x,), 7, True)
    output = f.apply(Concat(), joined, mean, width=28)
    given = {"new": rng.normal(size=(9, 7)), "flag": rng.integers(2, size=(9, 1))}
    checked(output, [([Chunk(range(9), [1])], each) for each in (given, {})], rows=[0, 3, 6])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_towers_rows_see_their_own_ranges(dtype, checked, inputs, weight, rng):
    rope, coordinates = AxialRope(12, 2, weight(10)), f.named_input("at", 2, exact=True)
    q, k = (f.apply(rope, inputs(24), coordinates) for _ in range(2))
    op = RangeAttention(2, 2, 12, 0.3, 150)
    output = f.apply(op, q, k, inputs(24), f.named_input("reach", 2, exact=True))
    ranges = [(i, size - 1 - i) for size in (5, 64, 1, 70) for i in range(size)]
    ranges[20], ranges[130] = (0, 115), (130, 0)
    given = {"at": rng.integers(9, size=(145, 2)), "reach": np.array(ranges[:5] + ranges)}
    texts = [Chunk(rng.integers(29, size=length), [0] * 9) for length in (5, 140)]
    ours, together = checked(output, [(texts, given)], dtype)
    alone = values(ours, texts[1:], **{label: rows[5:] for label, rows in given.items()})
    np.testing.assert_array_equal(alone, together[5:])


@pytest.mark.parametrize("pairs", [4, 3], ids=["fused", "apart"])
def test_offsets_add_to_positions_and_leave_text_alone(
    pairs, checked, new_worker, inputs, weight, rng
):
    q, k, v = (inputs(16) for _ in range(3))
    axial, offsets = AxialRope(8, 3, weight(3 * pairs)), f.named_input("offsets", 3, exact=True)

    def attend(*turned):
        q, k = (f.rope(x, Rope(8, (1.0, 0.3, 0.1, 0.02), 1.1)) for x in turned)
        return f.attention(q, k, v, Attention(2, 2, 8, 0.3))

    text, given = [Chunk(range(9), [1])], {"offsets": rng.integers(-5, 5, (9, 3))}
    output = attend(*(f.apply(axial, x, offsets) for x in (q, k)))
    _, actual = checked(output, [(text, given), (text, {})])
    plain = Harness(new_worker(), attend(q, k), dtype="float32")
    np.testing.assert_array_equal(actual, plain.values(text))


@pytest.mark.parametrize(
    ("dtype", "size", "window", "cached", "cache"),
    [
        ("float32", 10, None, 3, "auto"),
        ("bfloat16", 32, 9, 21, "auto"),
        pytest.param("bfloat16", 32, None, 490, "auto", marks=pytest.mark.wide),
        pytest.param("bfloat16", 8, 40, 490, "int8", marks=pytest.mark.wide),
    ],
)
def test_an_images_tokens_see_each_other(
    dtype, size, window, cached, cache, checked, new_worker, inputs, rng
):
    q, k, v = (inputs(heads * size) for heads in (2, 1, 1))
    op = LookaheadAttention(2, 1, size, 0.2, window)
    output = f.apply(op, q, k, v, f.named_input("ahead", 1, exact=True))
    tokens, blocks = rng.integers(29, size=cached + 50), range(1, 40)
    text, rest = [Chunk(tokens[:cached], blocks)], Chunk(tokens[cached:], blocks, cached)
    ahead = np.array([0, *range(39, -1, -1), 0, 1, 3, 0, 0, 0, 2, 1, 0])[:, None]
    steps = [(text, {}), ([rest], {"ahead": ahead})]
    ours, actual = checked(output, steps, dtype, kv_cache_dtype=cache)

    whole = [Chunk([4], [41]), Chunk(tokens, range(42, 90))]
    all_ahead = np.pad(ahead, ((1 + cached, 0), (0, 0)))
    together = values(ours, whole, ahead=all_ahead)
    np.testing.assert_array_equal(together[1 + cached :], actual)
    causal = f.attention(q, k, v, Attention(2, 1, size, 0.2, window))
    plain = Harness(new_worker(), causal, dtype=dtype, kv_cache_dtype=cache, **LIMITS)
    np.testing.assert_array_equal(together[1 : 1 + cached], plain.values(text))
