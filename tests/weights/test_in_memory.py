"""Weights that lie in no file."""

import pickle

import numpy as np
import pytest

from core.weights.dtypes import STORAGE
from core.weights.flatten import flattened
from core.weights.origins import files_of, trimmed
from core.weights.quant.rounded import rounded
from core.weights.stored import Stored
from core.weights.weight import Weight, cut, squeeze, unstack


def sent(weight):
    return pickle.loads(pickle.dumps(weight))


@pytest.mark.parametrize("dtype", STORAGE)
def test_any_chain_of_views_reads_as_numpy_does_wherever_it_is_sent(dtype):
    rng = np.random.default_rng(0)
    for _ in range(100):
        stack = rng.integers(1, 999, (3, *rng.integers(1, 9, 2))).astype(STORAGE[dtype])
        index = rng.integers(3)
        here = there = unstack(Weight.holding("w", stack, dtype))[index]
        expected = stack[index]
        for _ in range(4):
            there, axis = sent(there), rng.integers(3)
            if axis == 2:
                here, there, expected = here.transposed(), there.transposed(), expected.T
                continue
            start = int(rng.integers(expected.shape[axis]))
            part = range(start, int(rng.integers(start, expected.shape[axis] + 2)) + 1)
            here, there = cut(here, axis, part), cut(there, axis, part)
            expected = np.pad(expected, ((0, 3), (0, 3)))[
                tuple(slice(part.start, part.stop) if a == axis else slice(-3) for a in (0, 1))
            ]
        assert here == there and hash(here) == hash(there)
        np.testing.assert_array_equal(here.read(), expected)
        np.testing.assert_array_equal(there.read(), expected)
        np.testing.assert_array_equal(there.view(), expected)
        assert there.view().flags.c_contiguous


def test_vectors_taps_and_reordered_rows():
    values = np.arange(24, dtype="f4")
    assert sent(Weight.holding("w", values).rows(5, 8)).read().tolist() == [5, 6, 7]
    taps = squeeze(Weight.holding("w", values.reshape(6, 1, 4)))
    np.testing.assert_array_equal(sent(taps.take([4, 2])).read(), values.reshape(6, 4)[[4, 2]])


def test_a_flattened_kernel_and_its_shards():
    values = np.arange(120, dtype="f4").reshape(5, 2, 3, 4)
    matrix = flattened(Weight.holding("w", values))
    for part in range(24), range(5, 7), range(3, 14):
        shard = sent(cut(sent(matrix.rows(1, 4)), 1, part))
        np.testing.assert_array_equal(shard.read(), values.reshape(5, 24)[1:4, part])


@pytest.mark.parametrize("axis", [0, 1])
def test_a_shard_is_sent_without_the_rest(axis):
    values = np.ones((256, 256), "f4")
    shard = cut(Weight.holding("w", values), axis, range(64, 128))
    assert len(pickle.dumps(shard)) < values.nbytes / 4 + 1000


def test_what_is_read_is_a_copy_and_has_no_key_for_the_disk_cache():
    weight = Weight.holding("w", np.ones((2, 2), "f4"))
    weight.read()[:] = 7
    assert weight.read().sum() == 4 and weight.fingerprint is None and weight.encoding is None
    assert np.shares_memory(weight.view(), weight.rows(1, 2).view())
    assert weight != Weight.holding("w", np.zeros((2, 2), "f4"))
    with pytest.raises(TypeError, match="bfloat16 is held as uint16"):
        Weight.holding("w", np.ones(2, "f4"), "bfloat16")


def test_zeros_take_no_memory_and_differ_by_name_and_by_shard():
    zeros = Weight.zeros("a", (1 << 20, 1 << 20), "bfloat16")
    assert len(pickle.dumps(zeros)) < 1000 and sent(zeros) == zeros and zeros.fingerprint is None
    assert zeros != Weight.zeros("b", zeros.shape, "bfloat16")
    assert zeros.rows(0, 2) != zeros.rows(2, 4)
    assert cut(zeros.rows(2, 4), 1, range(3)).read_float32().tolist() == [[0] * 3] * 2


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_shard_of_a_rounded_matrix_is_sent_without_the_rest(axis, is_transposed):
    values = np.random.default_rng(0).normal(size=(256, 256)).astype("f4")
    floats = Weight.holding("w", values)
    shard = cut(rounded(floats.transposed() if is_transposed else floats, 4), axis, range(80, 128))
    assert len(pickle.dumps(trimmed(shard))) < values.nbytes / 4 + 2000
    assert sent(trimmed(shard)) == shard
    np.testing.assert_array_equal(sent(trimmed(shard)).read(), shard.read())


def test_the_files_of_a_weight_are_found_through_rounding(tmp_path):
    weight = Weight("w", "float32", Stored(tmp_path, 0, "float32", (32, 32), (32, 1)))
    assert files_of(weight) == files_of(rounded(weight, 8)) == {tmp_path}
    assert not files_of(rounded(Weight.holding("w", np.ones((32, 32), "f4")), 8))
