"""Quantised weights, against the gguf library's own decoding."""

from dataclasses import replace

import gguf
import numpy as np
import pytest

from core.weights.gguf import read_contents
from core.weights.gguf_blocks import Shuffle
from core.weights.gguf_formats import ENCODINGS
from core.weights.weight import Weight, cut, quantized_bytes, unstack
from tests.weights.gguf_files import random_blocks, write

SHAPE = 2, 12, 768


def stack(tmp_path, kind, blocks=None, **shuffles):
    blocks = random_blocks(kind, SHAPE) if blocks is None else blocks
    path = write(tmp_path / "m.gguf", "llama", {}, {"w": (blocks, kind)})
    stored = read_contents([path]).tensors["w"]
    weight = Weight("w", "float32", replace(stored, source=replace(stored.source, **shuffles)))
    return unstack(weight)[1], gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind])[1]


def multiplied_out(weight):
    numbers, encoding = weight.read_quantized(), weight.encoding
    assert (numbers.integers.dtype, numbers.scales.dtype) == (np.int8, np.float16)
    assert all(field.flags.c_contiguous for field in numbers if field is not None)
    assert encoding.has_minimums == (numbers.minimums is not None)
    assert encoding.has_factors == (numbers.factors is not None)
    assert encoding.has_row_scales == (numbers.row_scales is not None)
    integers, lowest = numbers.integers, 0 if encoding.has_minimums else -(1 << encoding.bits - 1)
    assert lowest <= integers.min() <= integers.max() < lowest + (1 << encoding.bits)
    assert not encoding.levels or np.isin(integers, [0, *encoding.levels]).all()  # 0 is padding.
    scales, minimums, factors, minimum_factors = (
        absent if field is None else field.astype(np.float32).repeat(encoding.group, 1)
        for field, absent in zip(numbers[1:5], (None, 0, 1, 1), strict=True)
    )
    row_scales = numbers.row_scales if encoding.has_row_scales else 1
    return scales * factors * row_scales * integers + minimums * minimum_factors


@pytest.mark.parametrize("kind", ENCODINGS)
def test_every_cut_reads_as_the_library_decodes_it(tmp_path, kind):
    weight, values = stack(tmp_path, kind)
    padded = np.pad(values, ((0, 8), (0, 256)))
    for rows in range(12), range(3, 10), range(9, 14), range(14, 16):
        for columns in range(768), range(96, 544), range(704, 800), range(800, 864):
            part = cut(cut(weight, 0, rows), 1, columns)
            expected = padded[np.ix_(rows, columns)]
            assert np.array_equal(part.read(), expected)
            assert np.array_equal(multiplied_out(part), expected)
    assert quantized_bytes(weight) == random_blocks(kind, SHAPE)[1].nbytes


@pytest.mark.parametrize("kind", ["Q8_0", "Q6_K"])
def test_a_cut_across_groups_reads_only_as_floats(tmp_path, kind):
    weight, values = stack(tmp_path, kind)
    for part, expected in [
        (cut(weight, 1, range(250, 314)), values[:, 250:314]),
        (cut(weight, 1, range(40)), values[:, :40]),
        (weight.transposed().rows(32, 64), values.T[32:64]),
    ]:
        assert part.encoding is None
        assert np.array_equal(part.read_float32(), expected)
        with pytest.raises(ValueError, match="no encoding"):
            part.read_quantized()


@pytest.mark.parametrize("kind", [name for name, each in ENCODINGS.items() if each.has_row_scales])
def test_the_smallest_scales_lose_no_bits(tmp_path, kind):
    weight, values = stack(tmp_path, kind, random_blocks(kind, SHAPE, scale=1e-6))
    assert np.array_equal(multiplied_out(weight), values)
    assert set(weight.read_quantized().integers.flat) == set(weight.encoding.levels)


def test_other_formats_read_as_floats(tmp_path):
    weight, values = stack(tmp_path, "TQ2_0")
    assert weight.encoding is None
    assert np.array_equal(cut(weight, 1, range(100, 300)).read(), values[:, 100:300])


@pytest.mark.parametrize(
    ("kind", "run", "regrouped"),
    [
        ("Q8_0", 128, False),
        ("Q4_K", 128, True),
        ("Q6_K", 16, True),
        ("IQ2_XS", 16, True),
        ("Q4_K", 16, None),
    ],
)
def test_shuffled_rows_and_columns_stay_quantised(tmp_path, kind, run, regrouped):
    shuffles = {"row_shuffle": Shuffle(2, 3), "column_shuffle": Shuffle(3, 2, run)}
    weight, values = stack(tmp_path, kind, **shuffles)
    values = values.reshape(2, 3, 2, -1, 2, 3, run).transpose(0, 2, 1, 3, 5, 4, 6).reshape(12, 768)
    assert (weight.encoding and weight.encoding.regrouped) is regrouped
    for rows, columns in (range(12), range(768)), (range(4, 9), range(288, 640)):
        part, expected = cut(cut(weight, 0, rows), 1, columns), values[np.ix_(rows, columns)]
        assert np.array_equal(part.read(), expected)
        assert regrouped is None or np.array_equal(multiplied_out(part), expected)


def test_mxfp4_scales_at_and_beyond_the_range_of_float16(tmp_path, caplog):
    blocks = random_blocks("MXFP4", SHAPE)
    first = blocks[1, :4, :17]
    first[:, 0], first[2:, 1:] = [128 - 24, 128 + 15, 0, 254], 0x80  # The last two are all zeros.
    weight, values = stack(tmp_path, "MXFP4", blocks)
    assert np.array_equal(multiplied_out(weight), values)
    assert not caplog.text

    first[0, 0], values[0, :32] = 128 - 25, 0
    assert np.array_equal(multiplied_out(stack(tmp_path, "MXFP4", blocks)[0]), values)
    assert "too small for float16" in caplog.text
    first[1, 0] = 128 + 16
    with pytest.raises(ValueError, match="MXFP4 weights has a scale above"):
        stack(tmp_path, "MXFP4", blocks)[0].read_quantized()
