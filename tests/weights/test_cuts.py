"""Parts of a weight, against numpy's slices."""

import os

import numpy as np
import psutil
import pytest

from core.weights.gguf_blocks import Blocks
from core.weights.stored import Stored
from core.weights.weight import Weight, cut, fingerprints


@pytest.mark.parametrize("strides", [(11, 1), (1, 7), (30, 2), (1, 1), (0, 1)], ids=str)
@pytest.mark.parametrize("in_file", [True, False])
def test_any_chain_of_cuts_gives_those_values_and_zeros_beyond_them(strides, in_file, tmp_path):
    flat, rng = np.arange(1, 300, dtype="<f2"), np.random.default_rng(0)
    flat.tofile(tmp_path / "weights")
    source = tmp_path / "weights" if in_file else flat.tobytes()
    for _ in range(50):
        weight = Weight("w", "float16", Stored(source, 6, "float16", (7, 11), strides))
        expected = np.lib.stride_tricks.as_strided(flat[3:], (7, 11), 2 * np.array(strides))
        for axis, start, count, turn in rng.integers([0, 0, 1, 0], [2, 6, 12, 2], (3, 4)).tolist():
            weight = cut(weight, axis, range(start, start + count))
            padding = [(0, 20 * (axis == each)) for each in (0, 1)]
            expected = np.pad(expected, padding).take(range(start, start + count), axis)
            if turn:
                weight, expected = weight.transposed(), expected.T
            values = weight.read()
            np.testing.assert_array_equal(values, expected)
            assert weight.shape == expected.shape
            assert values.flags.c_contiguous and values.flags.writeable


@pytest.mark.parametrize("rows", [range(1300), range(1, 1300, 2), range(1299, 100, -1)], ids=str)
def test_strips_of_a_transposed_matrix_take_few_reads(rows, tmp_path, monkeypatch):
    """Experts are stacked so in Llama 4 and gpt-oss, where a read for each strip took minutes."""
    monkeypatch.setattr("core.weights.weight.STRIP_ELEMENTS", 1)
    values, path = np.arange(300 * 1300, dtype="<f4").reshape(300, 1300), tmp_path / "weights"
    values.tofile(path)
    weight = Weight("w", "float32", Stored(path, 0, "float32", values.shape, (1300, 1)))
    weight = cut(weight.transposed().take(rows), 0, range(len(rows) + 200))
    before = psutil.Process().io_counters().read_count
    starts, strips = zip(*((start, strip.read()) for start, strip in weight.strips()), strict=True)
    assert psutil.Process().io_counters().read_count - before < 3 * 300
    assert starts == tuple(range(0, len(rows) + 200, 64))
    expected = np.pad(values.T[rows], [(0, 200), (0, 0)])
    np.testing.assert_array_equal(np.concatenate(strips), expected)


def test_some_columns_of_a_gguf_matrix_that_is_read_in_pieces(tmp_path):
    values, path = np.arange(300 * 1300, dtype="<f4").reshape(300, 1300), tmp_path / "weights"
    values.tofile(path)
    blocks = Blocks(path, 0, "F32", 1, 4, 1300)
    np.testing.assert_array_equal(blocks.values(range(7, 298), range(5, 9)), values[7:298, 5:9])
    with pytest.raises(ValueError, match="ends inside a tensor"):
        blocks.values(range(7, 301), range(5, 9))


def test_a_file_that_ends_inside_some_columns_is_named(tmp_path):
    (tmp_path / "weights").write_bytes(bytes(4 * 14))
    weight = Weight("w", "float32", Stored(tmp_path / "weights", 0, "float32", (4, 4), (4, 1)))
    with pytest.raises(ValueError, match="ends inside w; download it again"):
        cut(weight, 1, range(1, 3)).read()


def test_column_slices_are_hashed_once_and_a_change_in_one_is_noticed(tmp_path):
    path = tmp_path / "table"
    np.arange(512 * 64, dtype=np.float32).tofile(path)
    table = Weight("table", "float32", Stored(path, 0, "float32", (512, 64), (64, 1)))
    slices = [cut(table, 1, range(start, start + 8)) for start in range(0, 64, 8)]
    fingerprints(slices)  # Imports what it needs.
    before = psutil.Process().io_counters().read_chars
    keys = fingerprints(slices)
    assert psutil.Process().io_counters().read_chars - before < 1.5 * path.stat().st_size
    assert len(set(keys.values())) == 8
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(status.st_size - 1)
        file.write(b"\1")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert fingerprints(slices)[slices[-1]] != keys[slices[-1]]


def test_a_link_to_a_file_has_its_fingerprints_and_a_copy_does_not(tmp_path):
    for name in "table", "copy":
        np.arange(16, dtype=np.float32).tofile(tmp_path / name)
    (tmp_path / "link").symlink_to(tmp_path / "table")
    table, link, copy = (
        Weight("w", "float32", Stored(tmp_path / name, 0, "float32", (4, 4), (4, 1))).fingerprint
        for name in ("table", "link", "copy")
    )
    assert table == link != copy
