"""Matrices of the kinds "int", "fp8" and "fp4" on each instruction set, against numpy."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch

from core.plugin import Activation, Encoding, Experts, Node, Quantized, Weight
from core.testing import ENCODINGS, Harness, quantized_weight, random_quantized
from plugins.cpu.tests.products import error, given, linear, run, tokens

pytestmark = pytest.mark.usefixtures("integer_isa")

FLOATS = "floats"
ALL = {name: each for name, each in ENCODINGS.items() if "gguf" not in each.kind} | {
    "int4 in 16s": Encoding("", 4, 16, kind="int", has_zeros=True, scale_dtype="float32"),
    "int4 in 96s": Encoding("", 4, 96, kind="int"),
    "int4 in 256s": Encoding("", 4, 256, kind="int", has_zeros=True, scale_dtype="float32"),
    "int4 by row": Encoding("", 4, 0, kind="int", has_zeros=True),
    "fp8 in 32s": Encoding("", 8, 32, kind="fp8"),
}
# A whole row may have any width. The others' last slab is short, or they take several runs.
WIDTHS = {0: 339, 16: 304, 32: 288, 64: 320, 96: 288, 128: 384, 256: 1792}
ROWS = 23


@pytest.fixture
def load(new_worker):
    def load(output, dtype="bfloat16", threads=2, **options):
        return Harness(new_worker(threads), output, dtype=dtype, context=600, **options)

    return load


def matrix(kind, rows, columns=None, name="w"):
    if kind == FLOATS:  # Any dtype holds these exactly.
        values = np.random.default_rng(list(name.encode())).integers(-15, 16, (rows, columns))
        return Weight.from_array(name, values / 64)
    columns = columns or WIDTHS[ALL[kind].group]
    return random_quantized(name, ALL[kind], rows, columns, columns**-0.5)


def short_inputs(rng, width):
    """Normal inputs that are also bfloat16 numbers."""
    return (rng.normal(size=(ROWS, width)).astype("f4").view("u4") & 0xFFFF0000).view("f4")


def silu(x):
    return x / (1 + np.exp(-x))


@pytest.mark.parametrize("kind", ALL)
def test_values_are_kept_exactly(load, rng, kind):
    weight = matrix(kind, 70)
    values = weight.read()
    np.testing.assert_array_equal(run(load(tokens(weight)), 70), values)

    # Rounding these to 8 bits loses nothing, and two rows make the largest sums that there can be.
    x = rng.integers(-127, 128, (5, weight.shape[1]))
    x[:, ::16], x[1], x[2] = 127, 127, -127
    expected = x @ values.T.astype(float)
    for dtype in "bfloat16", "float32":
        actual = run(load(linear(given(x), weight), dtype), len(x))
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("kind", ["int4", "nvfp4", "int8 with zeros", "fp8 by block"])
def test_only_four_bits_round_their_inputs_to_a_byte_and_never_in_float32(load, rng, kind):
    weight = matrix(kind, 64)
    x = short_inputs(rng, weight.shape[1])
    x[:, 3] *= 16  # Trained models have such outliers.
    output, expected = linear(given(x), weight), x @ weight.read().T.astype(float)
    assert error(run(load(output), ROWS), expected) < (1e-4 if "8" in kind else 0.015)
    assert error(run(load(output, "float32"), ROWS), expected) < 5e-5


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_fp8_code(load, dtype):
    codes = np.zeros((256, 16), np.uint8)
    codes[range(256), np.arange(256) % 16] = range(256)
    numbers = Quantized(codes.view(np.int8), np.ones((256, 1), np.float32))
    weight = quantized_weight("w", Encoding("", 8, 16, kind="fp8"), numbers)
    harness = load(linear(given(np.ones((2, 16))), weight), dtype)
    expected = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().numpy()
    for rows in 1, 2:
        np.testing.assert_array_equal(run(harness, rows), [expected] * rows)


@pytest.mark.bitwise
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("kind", ["int4 in 256s", "nvfp4", "int8 by row", "fp8 by row"])
def test_the_same_bits_for_any_rows_and_threads(load, rng, kind, dtype):
    weight = matrix(kind, 65, 1792 if kind == "int8 by row" else None)
    x = rng.normal(size=(34, weight.shape[1]))
    x[2, 1], x[7, 2] = np.nan, np.inf
    output = linear(given(x), weight, Weight.from_array("b", rng.normal(size=65)))
    expected = run(load(output, dtype, threads=1), 34)
    assert np.flatnonzero(~np.isfinite(expected).all(1)).tolist() == [2, 7]
    pieces = load(output, dtype, threads=3)
    for start, stop in pairwise([0, 1, 2, 4, 7, 11, 16, 23]):
        np.testing.assert_array_equal(run(pieces, stop, start), expected[start:stop])


@pytest.mark.parametrize(
    "kinds", [["fp8 by row"] * 4, ["nvfp4"] * 4, ["int4", FLOATS, "fp8 by block", "int8 by row"]]
)
def test_fused_projections_keep_their_own_scales_and_formats(load, rng, kinds):
    x = short_inputs(rng, 128)
    weights = [matrix(kind, 40, 128, name) for kind, name in zip(kinds, "abcd", strict=True)]
    node = given(x)
    gate, up, k, v = (linear(node, weight) for weight in weights)
    output = Node(Activation("silu"), (gate,), 40, False) * up + k * v * k * v
    gate, up, k, v = (x @ weight.read().T for weight in weights)
    assert error(run(load(output, "float32"), ROWS), silu(gate) * up + (k * v) ** 2) < 2e-4


def mixture(rng, kinds):
    """The node, its expected values, and for each expert the kinds of its gate, up and down."""
    x, scores = short_inputs(rng, 64), short_inputs(rng, len(kinds))
    gate, up, down = (
        tuple(matrix(own[part], *shape, f"{part}{expert}") for expert, own in enumerate(kinds))
        for part, shape in enumerate([(48, 64), (48, 64), (64, 48)])
    )
    results = [
        (silu(x @ g.read().T) * (x @ u.read().T)) @ d.read().T
        for g, u, d in zip(gate, up, down, strict=True)
    ]
    shares = np.exp(scores) * (scores >= np.sort(scores)[:, -2:-1])
    expected = x + np.einsum("re,erw->rw", shares / shares.sum(1, keepdims=True), results)
    node = given(x)
    op = Experts(gate, up, down, 2, True, "silu")
    return node + Node(op, (node, given(scores)), 64, False), expected


@pytest.mark.parametrize(("dtype", "bound"), [("float32", 1e-4), ("bfloat16", 0.01)])
def test_experts_in_any_mix_of_formats(load, rng, caplog, dtype, bound):
    output, expected = mixture(
        rng,
        [
            ["mxfp4"] * 3,
            ["fp8 by row", "fp8 in 32s", "int4"],
            ["int4 with zeros", "nvfp4", "fp8 by row"],
            ["int4", "int8 by row", FLOATS],
            [FLOATS, FLOATS, "nvfp4"],
            ["mxfp4"] * 3,
        ],
    )
    harness = load(output, dtype)
    actual = run(harness, ROWS)
    assert error(actual, expected) < bound and not caplog.text
    np.testing.assert_array_equal(run(harness, 6, 5), actual[5:6])


def test_what_cannot_be_kept_is_logged(load, rng, caplog):
    output, expected = mixture(rng, [["int4"] * 3, [FLOATS, "int4", "int4"]])
    assert error(run(load(output, "float32"), ROWS), expected) < 1e-4
    assert "holds 1 quantised matrices, such as 11, in float32" in caplog.text

    odd = random_quantized("odd", Encoding("", 4, 24, kind="int"), 3, 48, 1)
    np.testing.assert_array_equal(run(load(tokens(odd), "float32"), 3), odd.read())
    assert "such as odd" in caplog.text


def test_an_integer_that_is_not_among_the_levels_is_refused(load):
    numbers = Quantized(np.full((3, 32), 5, np.int8), np.ones((3, 1), np.float32))
    with pytest.raises(ValueError, match="not one of its format's levels"):
        load(tokens(quantized_weight("w", ALL["mxfp4"], numbers)))


def test_weights_stay_small_in_memory(load):
    def bits(encoding, **options):
        weight = random_quantized("w", encoding, 128, 256, 1)
        whole, half = (load(tokens(w), **options) for w in (weight, weight.rows(0, 64)))
        return 8 * (whole.footprint.fixed - half.footprint.fixed) / (64 * 256)

    sizes = {"int4": 4.125, "int4 with zeros": 4.75, "int8 by row": 8.125, "fp8 by row": 8.125}
    sizes |= {"fp8 by block": 8.25, "mxfp4": 4.5, "nvfp4": 5.125}
    assert {kind: bits(ALL[kind]) for kind in sizes} == sizes
    assert bits(replace(ALL["int4"], has_zeros=True)) == 4.1875
    assert bits(ALL["int4"], quantization="int8") == 4.125
    assert bits(ALL["fp8 by row"], quantization="int4") == 6.0625
