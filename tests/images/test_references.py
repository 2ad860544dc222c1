"""The references of the towers' ops, at sizes that the shrunk models do not reach."""

import numpy as np
import pytest
import torch

from core.plugin import Batch, EncoderAttention, RangeAttention
from core.reference import KERNELS, encoder
from core.reference.vision import by_series

ROWS = 50


def sequences(*lengths):
    starts, zeros = np.cumsum([0, *lengths], dtype=np.int32), np.zeros(len(lengths), np.int32)
    return Batch(np.zeros(starts[-1], np.int32), starts, zeros, zeros[:, None], 16)


def within(groups, q, k, v):
    """torch's own attention, with four heads of 6 on two KV heads, among the rows of a group."""
    q, k, v = (x.reshape(ROWS, -1, 6).transpose(0, 1) for x in (q, k, v))
    k, v = (x.repeat_interleave(2, 0) for x in (k, v))
    mask = torch.as_tensor(groups[:, None] == groups)
    found = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask)
    return found.transpose(0, 1).flatten(1)


@pytest.fixture(params=[1, 300, 1 << 22])
def qkv(request, monkeypatch):
    monkeypatch.setattr(encoder, "MAX_PAIRS", request.param)
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(ROWS, width, generator=generator) for width in (24, 12, 12)]


def test_whole_sequences_in_any_number_of_parts(qkv):
    op, lengths = EncoderAttention(4, 2, 6, 6**-0.5), (4, 42, 4)
    meta = tuple(map(torch.as_tensor, encoder.prepare_sequences(sequences(*lengths))))
    expected = within(np.repeat(range(3), lengths), *qkv)
    torch.testing.assert_close(KERNELS[op.name](op, *qkv, None, (), meta), expected)


def test_ranges_in_any_number_of_parts(qkv):
    op, groups = (
        RangeAttention(4, 2, 6, 6**-0.5, 7),
        np.repeat(range(9), [7, 1, 7, 5, 7, 7, 3, 7, 6]),
    )
    same, rows = groups[:, None] == groups, np.arange(ROWS)
    reach = np.stack(
        [(same & side(rows, rows[:, None])).sum(1) for side in (np.less, np.greater)], 1
    )
    found = KERNELS[op.name](op, *qkv, torch.as_tensor(reach).float(), (), ())
    torch.testing.assert_close(found, within(groups, *qkv))


def test_the_index_arrays_of_a_large_image_grow_with_its_patches():
    assert sum(array.size for array in encoder.prepare_sequences(sequences(65_536))) < 4 * 65_536


def test_the_series_gives_cosines_and_sines():
    angles = torch.cat([torch.linspace(-7, 7, 1001), torch.linspace(-1e5, 1e5, 1001)])
    exact = angles.double().cos(), angles.double().sin()
    for found, expected in zip(by_series(angles), exact, strict=True):
        torch.testing.assert_close(found.double(), expected, atol=1e-5, rtol=0)
    assert [each.item() for each in by_series(torch.zeros(1))] == [1, 0]
