"""With an FP8 cache, the kernels write torch's codes and read them as the reference does."""

import numpy as np
import pytest
import torch
from attention_steps import attend_on_both, meta

from core.plugin import Attention, Batch, Rope, Settings
from core.reference import TorchAttention
from core_gpu_kernels.attention import PagedAttention

pytestmark = pytest.mark.slow

LIMITS = ("max_model_len", "max_num_seqs", "max_num_batched_tokens", "max_scored_rows")
SETTINGS = Settings(
    dtype="float32", block_size=5, kv_cache_dtype="fp8", **dict.fromkeys(LIMITS, 128)
)
TABLE = np.random.default_rng(0).permutation(32).astype(np.int32).reshape(2, 16) + 1


def spoiled_cache(backend, op):
    return tuple(
        torch.full(shape, 255 if name == "uint8" else torch.nan, dtype=getattr(torch, name))
        for shape, name in backend.cache(op, 33, SETTINGS)
    )


def batch_of(counts, cached):
    starts = np.cumsum([0, *counts], dtype=np.int32)
    tokens, cached = np.zeros(starts[-1], np.int32), np.array(cached, np.int32)
    return Batch(tokens, starts, cached, TABLE[: len(counts)], 5)


def test_codes_are_torchs_at_and_beside_every_value_and_tie(tuning):
    grid = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    points = torch.cat([grid, (grid[1:] + grid[:-1]) / 2])[1:]
    rows = torch.stack([points, *(points.nextafter(torch.tensor(end)) for end in (0.0, 448.0))])
    rows = torch.nn.functional.pad(torch.cat([rows, -rows]), (0, 1), value=448)
    op, backend = Attention(1, 1, rows.shape[1], 1.0, window=1), PagedAttention(tuning)
    cache, batch = spoiled_cache(backend, op), batch_of([6], [0])
    found = backend.attend(op, 0 * rows, rows, rows, cache, meta(backend, op, batch))
    expected = rows.to(torch.float8_e4m3fn)
    for codes in cache[:2]:
        assert torch.equal(codes.flatten(0, 1)[batch.slots(), 0], expected.view(torch.uint8))
    assert torch.equal(found, expected.float())  # Each token sees only its own value.


@pytest.mark.parametrize("value", [0, torch.nan, torch.inf])
def test_zeros_stay_zeros_and_an_overflow_is_not_hidden(value, tuning):
    op, backend, x = Attention(1, 1, 4, 1.0), PagedAttention(tuning), torch.zeros(1, 4)
    cache, v = spoiled_cache(backend, op), torch.tensor([[0, value, 0, 0.0]])
    with np.errstate(all="ignore"):
        found = backend.attend(op, x, x, v, cache, meta(backend, op, batch_of([1], [0])))
    assert not found.any() if value == 0 else not found[0, 1].isfinite()


@pytest.mark.parametrize(
    ("tuning", "dtype", "op", "pairs"),
    [
        ("interpreter", torch.float32, Attention(6, 3, 7, 1e-3), 3),
        ("interpreter", torch.bfloat16, Attention(4, 2, 80, 3e-4, 9, 2.0), 40),
        ("hopper", torch.float16, Attention(2, 1, 16, 1e-3), 0),
        ("xe", torch.bfloat16, Attention(9, 3, 64, 3e-4), 16),
    ],
    indirect=["tuning"],
    ids=str,
)
def test_large_keys_and_small_values(tuning, dtype, op, pairs, random, close):
    ours, reference = PagedAttention(tuning), TorchAttention()
    cache, expected_cache = spoiled_cache(ours, op), spoiled_cache(reference, op)
    rope = Rope(op.head_size, tuple(0.8**i for i in range(pairs))) if pairs else None
    length = 6 if pairs == 16 else 70  # Intel's tiles make many programs.
    for batch in batch_of([length, 2], [0, 0]), batch_of([1, 3], [length, 2]):
        sizes = (op.heads, 1), (op.kv_heads, 700), (op.kv_heads, 1e-3)
        qkv = [random(len(batch.tokens), n * op.head_size, dtype=dtype) * s for n, s in sizes]
        close(*attend_on_both(ours, op, qkv, (cache, expected_cache), batch, rope))
    torch.testing.assert_close(cache, expected_cache, rtol=0, atol=0, equal_nan=True)
