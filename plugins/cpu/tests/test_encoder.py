"""Attention that looks both ways, and the layers around it, on each instruction set."""

import functools

import numpy as np
import pytest

import core.models as f
from core.plugin import EncoderAttention, Rope, Weight
from core.testing import Chunk, Harness, table
from core_plugin_cpu import native

pytestmark = pytest.mark.usefixtures("isa")

wide = functools.partial(pytest.param, marks=pytest.mark.wide)
LIMITS = {"context": 1200, "max_num_batched_tokens": 1200}


def text(tokens):
    return Chunk(tokens, [0] * 99)


@pytest.fixture
def texts(rng):
    """Makes texts of these lengths, without token 0."""
    return lambda *lengths: [text(rng.integers(1, 29, size=length)) for length in lengths]


@pytest.fixture
def layer(inputs, weight, rng):
    def layer(size, radius=None, reach=None, heads=4, kv_heads=2, rotates=False, poisoned=False):
        q, k, v = (inputs(n * size, poisoned) for n in (heads, kv_heads, kv_heads))
        if rotates:
            rope = Rope(size, (1.0, 0.1))
            q, k = (f.rope(f.rms_norm(x, weight(size), 1e-6, per_head=True), rope) for x in (q, k))
        bias = None
        if reach is not None:
            bias = Weight.from_array("bias", rng.normal(size=(heads, 2 * reach + 1)))
        op = EncoderAttention(heads, kv_heads, size, size**-0.5, radius, bias)
        return f.attention(q, k, v, op)

    return layer


@pytest.mark.parametrize(
    ("dtype", "size", "options"),
    [
        ("float32", 21, {"rotates": True}),
        ("float32", 32, {"radius": 7, "reach": 3}),
        ("bfloat16", 19, {"reach": 20}),
        wide("bfloat16", 72, {"heads": 2}),
        ("float16", 1, {"radius": 0}),
        wide("bfloat16", 64, {"radius": 33, "rotates": True}),
        wide("float32", 80, {"reach": 0, "radius": 2**31 - 1, "kv_heads": 4}),
    ],
)
def test_against_the_reference(matches_reference, layer, texts, dtype, size, options):
    matches_reference(layer(size, **options), dtype, [texts(67, 1, 16, 33), texts(2)])


@pytest.mark.wide
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_largest_head(matches_reference, layer, texts, dtype):
    matches_reference(layer(1024, heads=1, kv_heads=1), dtype, [texts(19)])


@pytest.mark.wide
@pytest.mark.parametrize(("radius", "reach"), [(None, 40), (9, None), (515, None)])
def test_across_spans(matches_reference, layer, texts, radius, reach):
    output = layer(4, radius, reach, heads=2)
    matches_reference(output, "float32", [texts(3, 1030)], **LIMITS)


@pytest.mark.parametrize("quantization", ["int8", wide("int4")])
def test_between_quantised_layers(matches_reference, inputs, weight, texts, quantization):
    x = inputs(128)
    q, k, v = (f.linear(x, weight(128, 128), weight(128)) for _ in range(3))
    mixed = f.attention(q, k, v, EncoderAttention(4, 4, 32, 0.1))
    output = f.linear(mixed, weight(70, 128))
    matches_reference(output, "float32", [texts(20, 3)], quantization)


@pytest.mark.bitwise
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("length", "radius"), [(45, None), wide(45, 4), wide(530, 20)])
def test_the_same_bits_anywhere(new_worker, layer, texts, dtype, length, radius):
    """Among texts of NaN, on other threads, and with only some rows picked."""
    output, (own,) = layer(9, radius, 5, poisoned=True), texts(length)
    expected = Harness(new_worker(threads=1), output, dtype=dtype, **LIMITS).values([own])
    assert np.isfinite(expected).all()
    harness = Harness(new_worker(threads=3), output, dtype=dtype, **LIMITS)
    chunks = [text([0] * 49), own, text([0] * 3)]
    np.testing.assert_array_equal(harness.values(chunks)[49:-3], expected)
    for rows in [0], [length - 1], [length // 2, length - 19, 7]:
        np.testing.assert_array_equal(harness.values(chunks, np.add(rows, 49)), expected[rows])


@pytest.mark.wide
def test_a_text_in_pieces_is_refused(new_worker, layer):
    with pytest.raises(ValueError, match="must come whole in one step"):
        Harness(new_worker(), layer(4), dtype="float32").values([Chunk([1, 2], [1], cached=3)])


@pytest.mark.wide
def test_a_bias_must_match_the_heads(new_worker, inputs, weight):
    x = inputs(8)
    for bias in weight(3, 5), weight(2, 4):
        output = f.attention(x, x, x, EncoderAttention(2, 2, 4, 1.0, bias=bias))
        with pytest.raises(ValueError, match="wrong length"):
            Harness(new_worker(), output, dtype="float32")


def in_an_encoder(x):
    """`x` itself, by way of an attention in which a token sees only itself."""
    zeros = table(np.zeros((29, x.width)))
    return f.attention(zeros, zeros, x, EncoderAttention(x.width, x.width, 1, 1.0, radius=0))


@pytest.fixture
def pairs(isa, monkeypatch):
    """Pairs the matrices on any processor that can. Returns whether this one can."""
    can, call = isa.startswith(("avx512", "amx")), native.Engine.call

    def answer(engine, name, *arguments):
        return can if name == "cpu_prefers_pairs" else call(engine, name, *arguments)

    monkeypatch.setattr(native.Engine, "call", answer)
    return can


@pytest.mark.parametrize("width", [97, wide(96), wide(200), wide(240)])
def test_paired_layers(pairs, matches_reference, inputs, weight, texts, width):
    x = in_an_encoder(inputs(width))
    gate, up = (f.linear(x, weight(110, width), weight(110)) for _ in range(2))
    output = x + f.linear(f.activate(gate, "gelu") * up, weight(width, 110))
    matches_reference(output, "float32", [texts(22, 1), texts(1), texts(2), texts(3, 4)])


@pytest.mark.wide
def test_paired_products_err_like_float32(pairs, new_worker, rng):
    """Rows and outputs of any size, with outliers or of one sign, alone and among others."""
    x, w = rng.normal(size=(29, 384)), rng.normal(size=(70, 384))
    x[:9, 6:8], x[9:15], x[15], w[3] = 1000, np.abs(x[9:15]), 0, 0
    x, w = (np.float32(each * 10 ** rng.uniform(-6, 6, (len(each), 1))) for each in (x, w))
    output = f.linear(in_an_encoder(table(x)), Weight.from_array("w", w))
    found = Harness(new_worker(threads=1), output, dtype="float32").values([text(range(29))])
    x, w = np.float64(x), np.float64(w)
    norms = np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(w, axis=1))
    assert (np.abs(found - x @ w.T) <= 2e-6 * norms).all()

    harness = Harness(new_worker(threads=3), output, dtype="float32")
    for tokens in [7], [28, 2], list(range(3, 16)):
        np.testing.assert_array_equal(harness.values([text(tokens)]), found[tokens])


@pytest.mark.wide
def test_a_row_too_large_to_balance_is_not_finite(pairs, new_worker, weight):
    x = np.ones((29, 96))
    x[1] = 1e25
    output = f.linear(in_an_encoder(table(x)), weight(5, 96))
    found = Harness(new_worker(), output, dtype="float32").values([text([0, 1])])
    assert np.isfinite(found).tolist() == [[True] * 5, [not pairs] * 5]


@pytest.mark.parametrize("width", [384, wide(448), wide(100)])
def test_smoothing_lessens_the_error_and_keeps_the_bits(new_worker, inputs, rng, width):
    """A few inputs are large, and their columns small. Few rows are rounded in another way."""
    gains, w = np.ones(width), rng.normal(size=(64, width))
    gains[::50], w[:, ::50] = 16, w[:, ::50] / 16
    gain, bias = Weight.from_array("gain", gains), Weight.from_array("bias", np.zeros(width))
    normal = f.layer_norm(in_an_encoder(inputs(width)), gain, bias, 1e-5)

    def run(output, tokens=range(19), **options):
        return Harness(new_worker(), output, dtype="float32", **options).values([text(tokens)])

    exact, ones = run(normal) @ w.T, Weight.from_array("ones", np.ones(width))
    smoothed, plain = (
        f.linear(x, Weight.from_array("w", w)) for x in (normal, f.scale_columns(normal, ones))
    )
    found = run(smoothed, quantization="int8")
    assert np.std(found - exact) < 0.6 * np.std(run(plain, quantization="int8") - exact)
    np.testing.assert_array_equal(run(smoothed, [17], quantization="int8"), found[[17]])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_late_key_may_outweigh_all_before_it(matches_reference, new_worker, inputs, rng, dtype):
    """Every fourth token's query gives token 0 a score too high for the first span's offsets."""
    q, k = rng.normal(size=(2, 29, 6)).round()
    q[:, 0], k[:, 0] = np.arange(29) % 4 == 1, 256 * (np.arange(29) == 0)
    output = f.attention(table(q), table(k), inputs(6), EncoderAttention(1, 1, 6, 0.5))
    own = text([*rng.integers(1, 29, size=150), 0, 2, 1, 2])
    matches_reference(output, dtype, [[own]], **LIMITS)
    harness = Harness(new_worker(), output, dtype=dtype, **LIMITS)
    np.testing.assert_array_equal(harness.values([own], [153]), harness.values([own])[153:])
