"""However a quantised matrix is cut, its floats and its numbers are those of the whole."""

import numpy as np
import pytest
import torch

from core.testing.quantized import ENCODINGS, random_quantized
from core.weights.quant.rounded import rounded
from core.weights.quantized import E4M3, dequantize
from core.weights.weight import Weight, as_floats, cut

CUTS = [range(384), range(128, 256), range(64, 160), range(256, 512), range(384, 512)]


def padded(values, columns):
    return np.pad(values, ((0, 0), (0, 128)))[:, columns.start : columns.stop]


def test_e4m3_is_torchs():
    expected = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    np.testing.assert_array_equal(E4M3, expected.numpy())


@pytest.mark.parametrize("columns", CUTS, ids=str)
@pytest.mark.parametrize("name", [n for n, each in ENCODINGS.items() if "gguf" not in each.kind])
def test_a_cut_keeps_the_values_and_an_encoding(name, columns):
    weight = random_quantized("w", ENCODINGS[name], 10, 384, 0.02)
    part = cut(cut(weight.take([7, 1, 2, 9]), 0, range(1, 6)), 1, columns)
    expected = np.pad(padded(weight.read()[[1, 2, 9]], columns), ((0, 2), (0, 0)))
    np.testing.assert_array_equal(part.read(), expected)
    np.testing.assert_array_equal(dequantize(part.read_quantized(), part.encoding), expected)


def test_a_cut_through_small_groups_is_floats():
    weight = random_quantized("w", ENCODINGS["nvfp4"], 4, 64, 0.02)
    part = cut(weight, 1, range(3, 40))
    assert part.encoding is None and as_floats(weight).encoding is None
    np.testing.assert_array_equal(part.read(), weight.read()[:, 3:40])


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("size", [1e-30, 1, 1e30])
def test_rounding_is_off_by_half_a_step_at_most(bits, size):
    values = (np.random.default_rng(0).normal(0.5, 1, (6, 384)) * size).astype(np.float32)
    values[1], values[2] = 0, -np.abs(values[2])
    weight = rounded(Weight.from_array("w", values), bits)
    group = weight.encoding.group
    errors = np.abs(weight.read() - values).reshape(6, -1, group).max(-1)
    largest = np.abs(values).reshape(6, -1, group).max(-1)
    assert (errors <= 1.01 * largest / (2**bits - 2)).all()
    for columns in CUTS:
        np.testing.assert_array_equal(
            cut(weight, 1, columns).read(), padded(weight.read(), columns)
        )


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_rounding_does_not_hide_a_weight_that_is_not_finite(bits, bad):
    values = np.ones((2, 128), np.float32)
    values[0, 5] = bad
    result = rounded(Weight.from_array("w", values), bits).read()
    assert not np.isfinite(result[0, 5]) and np.isfinite(result[1]).all()
