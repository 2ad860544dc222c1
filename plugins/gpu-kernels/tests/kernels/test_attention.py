"""Paged attention, with rotary and the cache write, gives what the reference gives."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from attention_steps import attend_on_both, items, meta

from core.plugin import (
    SPARE_BLOCK,
    Attention,
    Batch,
    ChunkedAttention,
    EncoderAttention,
    Graph,
    LatentAttention,
    LookaheadAttention,
    Paged,
    RangeAttention,
    Rope,
    Settings,
    Shape,
    SinkAttention,
    Weight,
)
from core.reference import KERNELS, reference_meta
from core_gpu_kernels.attention import AttentionKernels, PagedAttention
from core_gpu_kernels.kernels.rope import rope
from core_gpu_kernels.tuning import intel

pytestmark = pytest.mark.slow

MIXED = [(37, 1, 70, 5), (1, 1, 30, 18), (1, 1, 1, 1)]
"""For each step, the tokens of each sequence."""


def batches(steps, block_size):
    width = -(-max(map(sum, zip(*steps, strict=True))) // block_size)
    blocks = np.random.default_rng(0).permutation(len(steps[0]) * width).astype(np.int32) + 1
    table, cached = blocks.reshape(-1, width), np.zeros(len(steps[0]), np.int32)
    for counts in np.array(steps, np.int32):
        some, starts = counts > 0, np.cumsum([0, *counts[counts > 0]], dtype=np.int32)
        yield Batch(np.zeros(starts[-1], np.int32), starts, cached[some], table[some], block_size)
        cached = cached + counts


def backend_for(tuning, dtype, **options):
    limits = dict.fromkeys(("max_model_len", "max_num_seqs", "max_num_batched_tokens"), 128)
    name, backend = str(dtype).removeprefix("torch."), PagedAttention(tuning)
    settings = Settings(dtype=name, block_size=16, max_scored_rows=1, **limits, **options)
    backend.select(Graph((), ()), settings, "cpu")
    return backend


def spoiled_cache(op, blocks, block_size, dtype=torch.float32):
    shape = (blocks, block_size, op.kv_heads, op.head_size)
    return tuple(torch.full(shape, torch.nan, dtype=dtype) for _ in "kv")


@pytest.fixture
def inputs(random):
    def inputs(op, tokens, dtype=torch.float32):
        heads = op.heads, op.kv_heads, op.kv_heads
        return [random(tokens, count * op.head_size, dtype=dtype) for count in heads]

    return inputs


@pytest.fixture
def compare(tuning, inputs, close):
    def compare(op, steps=MIXED, dtype=torch.float32, block_size=16, rope=None):
        ours = backend_for(tuning, dtype)
        every = list(batches(steps, block_size))
        blocks = 1 + max(batch.block_table.max() for batch in every)
        cache, expected_cache = (spoiled_cache(op, blocks, block_size, dtype) for _ in range(2))
        for batch in every:
            qkv = inputs(op, len(batch.tokens), dtype)
            close(*attend_on_both(ours, op, qkv, (cache, expected_cache), batch, rope))
        torch.testing.assert_close(cache, expected_cache, equal_nan=True)

    return compare


@pytest.mark.parametrize("heads", [(1, 1), (4, 4), (14, 2), (9, 3), (71, 1)], ids=str)
def test_any_ratio_of_heads(heads, compare):
    compare(Attention(*heads, 8, 0.3), [(11, 1, 20), (1, 5, 1), (1, 1, 1)])


@pytest.mark.parametrize("size", [1, 7, 24, 64, 80, 96, 128, 256, 512])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_head_sizes(size, dtype, compare):
    compare(Attention(2, 1, size, size**-0.5), [(37, 5), (1, 1)], dtype)


@pytest.mark.parametrize("window", [None, 9])
def test_tokens_that_see_later_ones(window, tuning, inputs, close):
    """Runs of 50 tokens see each other, so they span several tiles of rows and of keys."""
    op, ours = LookaheadAttention(4, 2, 8, 0.3, window), PagedAttention(tuning)
    cache, written = spoiled_cache(op, 29, 16), [[] for _ in MIXED[0]]
    for batch in batches(MIXED, 16):
        counts = np.diff(batch.starts).tolist()
        runs = [np.minimum(49 - np.arange(n) % 50, np.arange(n)[::-1]) for n in counts]
        given = *inputs(op, len(batch.tokens)), torch.tensor(np.concatenate(runs)[:, None]).float()
        expected = []
        for own, q, k, v, ahead in zip(written, *(x.split(counts) for x in given), strict=True):
            own.append((k, v))
            k, v = map(torch.cat, zip(*own, strict=True))
            distances = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
            visible = (distances <= ahead) & (distances > -(window or len(k)))
            heads = (x.unflatten(1, (-1, op.head_size)).transpose(0, 1) for x in (q, k, v))
            mixed = torch.nn.functional.scaled_dot_product_attention(
                *heads, visible, scale=op.scale, enable_gqa=True
            )
            expected.append(mixed.transpose(0, 1).flatten(1))
        close(ours.attend_ahead(op, *given, cache, meta(ours, op, batch)), torch.cat(expected))


@pytest.mark.parametrize("block_size", [1, 5, 256])
def test_block_sizes(block_size, compare):
    compare(Attention(2, 1, 8, 0.3), block_size=block_size)


@pytest.mark.parametrize("tuning", ["hopper", "instinct", "xe"], indirect=True)
def test_each_vendors_tiles(compare):
    rope = Rope(16, tuple(0.5**i for i in range(8)))
    compare(
        Attention(14, 2, 16, 0.25), [(21, 1, 3), (1, 4, 1), (1, 1, 1)], torch.float16, rope=rope
    )


@pytest.mark.parametrize("tuning", ["xe"], indirect=True)
@pytest.mark.parametrize("heads", [(9, 3), (14, 2)], ids=str)
def test_rotary_with_fewer_key_heads_than_query_heads(heads, compare):
    """On Intel's tiles these heads take several programs, of which the last has no key to turn."""
    rope = Rope(64, tuple(0.8**i for i in range(32)))
    compare(Attention(*heads, 64, 0.125), [(5, 2), (1, 1)], rope=rope)


@pytest.mark.parametrize("tuning", ["hopper"], indirect=True)
@pytest.mark.parametrize("window", [None, 1, 64, 65, 200])
def test_a_split_context(window, compare):
    op = Attention(1, 1, 8, 0.3, window, soft_cap=1.5 if window == 65 else None)
    compare(op, [(300, 2), (19, 0), (1, 1), (1, 0)], torch.float16)


@pytest.mark.parametrize(("window", "cap"), [(1, None), (5, 2.0), (37, None), (None, 0.5)])
def test_windows_and_soft_caps(window, cap, compare):
    compare(Attention(4, 2, 8, 1.0, window, cap))


@pytest.mark.parametrize("tuning", ["interpreter", "hopper"], indirect=True)
def test_blocks_behind_the_window_are_never_read(tuning, inputs, close):
    op, backend = Attention(2, 1, 8, 0.3, window=9), PagedAttention(tuning)
    prompts, step = batches([(23, 40), (3, 1)], 4)
    cache, qkv = spoiled_cache(op, 23, 4), inputs(op, 4)
    backend.attend(op, *inputs(op, 63), cache, meta(backend, op, prompts))
    expected = backend.attend(op, *qkv, cache, meta(backend, op, step))
    step.block_table[0, :3] = step.block_table[1, :8] = SPARE_BLOCK  # Which holds NaN.
    close(backend.attend(op, *qkv, cache, meta(backend, op, step)), expected)


@pytest.mark.parametrize(("size", "pairs"), [(2, 1), (7, 3), (80, 40), (96, 12)])
def test_rotary_of_all_or_part_of_a_head(size, pairs, compare):
    rope = Rope(size, tuple(0.8**i for i in range(pairs)), scale=1.2)
    compare(Attention(6, 2, size, size**-0.5), [(20, 3), (1, 9)], rope=rope)


@pytest.mark.parametrize("tuning", ["interpreter", "hopper"], indirect=True)
def test_padding_writes_nothing_and_gives_zeros(tuning, inputs, close):
    op, backend = Attention(4, 2, 8, 0.3), PagedAttention(tuning)
    prompt, step = batches([(40, 3), (1, 1)], 16)
    cache = spoiled_cache(op, 7, 16)
    backend.attend(op, *inputs(op, 43), cache, meta(backend, op, prompt))
    qkv = inputs(op, 4)
    expected = backend.attend(op, *(x[:2] for x in qkv), cache, meta(backend, op, step))

    table = np.pad(step.block_table, ((0, 2), (0, 20)), constant_values=SPARE_BLOCK)
    starts, cached = np.array([0, 1, 2, 2, 2], np.int32), np.pad(step.cached, (0, 2))
    padded = Batch(np.zeros(4, np.int32), starts, cached, table, 16, Shape(4, 4, 23, 4))
    before = tuple(x.clone() for x in cache)
    actual = backend.attend(op, *qkv, cache, meta(backend, op, padded))
    close(actual[:2], expected)
    assert not actual[2:].any()
    torch.testing.assert_close(cache, before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("tuning", ["hopper"], indirect=True)
def test_a_cache_beyond_32_bits(tuning, inputs, close):
    op, backend, blocks = Attention(1, 1, 16, 0.25), PagedAttention(tuning), 2**23 + 9
    store = torch.empty((blocks + 9, 16, 1, 16), dtype=torch.float16)  # Untouched, it is free.
    cache = store[:blocks], store[9:]
    [near] = batches([(20,)], 16)
    far = replace(near, block_table=blocks - near.block_table)
    qkv = inputs(op, 20, torch.float16)
    expected = backend.attend(
        op, *qkv, spoiled_cache(op, 3, 16, torch.float16), meta(backend, op, near)
    )
    close(backend.attend(op, *qkv, cache, meta(backend, op, far)), expected)
    assert torch.equal(cache[0][far.block_table[0, 0], :, 0], qkv[1][:16])


@pytest.mark.parametrize("window", [None, pytest.param(40, marks=pytest.mark.compiled)])
def test_the_same_bits_however_a_sequence_is_chunked_and_its_keys_are_divided(window, inputs):
    op = Attention(1, 1, 8, 0.3, window)
    qkv, most_parts = inputs(op, 101), []

    def run(steps, processors):
        tuning = replace(intel(processors), segment=32)
        backend = backend_for(tuning, torch.float32, batch_invariant=True)
        cache, results = spoiled_cache(op, 15, 16), []
        for batch in batches(steps, 16):
            given, work = [x[batch.positions()] for x in qkv], meta(backend, op, batch)
            results.append(backend.attend(op, *given, cache, work))
            most_parts.append(items(backend.preparer(op).short, work[4])[1].parts.max())
        return torch.cat([x[-step[-1] :] for x, step in zip(results, steps, strict=True)])

    whole = run([(101,)], processors=0)
    assert torch.equal(whole, run([(3, 45), (1, 1), (9, 54), (0, 1)], processors=4))
    assert most_parts[0] == 1 < most_parts[-1]


OTHERS = {
    "sinks": lambda w: SinkAttention(6, 2, 8, 0.4, w(6)),
    "sinks in a window": lambda w: SinkAttention(2, 1, 24, 0.4, w(2), 20),
    "chunks": lambda w: ChunkedAttention(4, 2, 8, 0.4, 24),
    "latents": lambda w: LatentAttention(3, 6, 0.02, w(3 * 10, 40), w(3 * 12, 40)),
    "latents of many heads": lambda w: LatentAttention(40, 8, 0.02, w(320, 16), w(160, 16)),
    "an encoder": lambda w: EncoderAttention(2, 2, 8, 0.4),
    "an encoder with a bias": lambda w: EncoderAttention(4, 2, 12, 0.4, 70, w(4, 19)),
    "ranges": lambda w: RangeAttention(2, 2, 8, 0.4, 50),
}
COMPILED = ("sinks", "latents", "an encoder with a bias")


@pytest.mark.parametrize("tuning", ["hopper"], indirect=True)
@pytest.mark.parametrize(
    ("case", "fp8"),
    [
        *(pytest.param(x, False, marks=[pytest.mark.compiled] * (x in COMPILED)) for x in OTHERS),
        ("sinks", True),
        ("latents", True),
    ],
)
def test_the_other_ops_of_attention(case, fp8, tuning, random, close):
    op = OTHERS[case](lambda *shape: Weight.holding(str(shape), random(*shape, dense=True).numpy()))
    kernel = AttentionKernels(tuning, "float16", fp8).offered()[op.name]
    fields = [w for name, w in vars(op).items() if isinstance(w, Weight) or name == "bias"]
    weights = [w and torch.tensor(w.read_float32()) for w in fields]
    weights = [w.half() if w is not None and w.dim() == 2 else w for w in weights]
    if isinstance(op, LatentAttention):
        widths = [op.heads * op.key_size, op.heads * op.rope_size, op.latent_size, op.rope_size]
    else:
        widths = [heads * op.head_size for heads in (op.heads, op.kv_heads, op.kv_heads)]
    paged = isinstance(op.cache, Paged)
    shapes = [(41, 16, width) for width in op.cache.widths] if paged else []
    plain = [torch.full(shape, 127 if fp8 else torch.nan) for shape in shapes]
    scales = [torch.full((41, 16, getattr(op, "kv_heads", 1)), torch.nan) for _ in shapes * fp8]
    cache = *(x.to(torch.uint8 if fp8 else torch.half) for x in plain), *scales
    expected_cache = tuple(x.clone() for x in cache)

    for batch in batches([(140, 2), (3, 1), (1, 1)] if paged else [(140, 2, 1)], 16):
        given = [random(len(batch.tokens), n, dtype=torch.half) for n in widths]
        if isinstance(op, RangeAttention):
            own = [np.arange(n) for n in np.diff(batch.starts)]
            runs = [np.stack([x % 50, np.minimum(49 - x % 50, x[::-1])], 1) for x in own]
            given.append(torch.tensor(np.concatenate(runs)).float())
        ours = tuple(map(torch.tensor, kernel.preparer(op)(batch)))
        theirs = tuple(map(torch.tensor, reference_meta(op, batch)))
        expected = KERNELS[op.name](op, *given, *weights, expected_cache, theirs)
        close(kernel(op, *given, *weights, cache, ours), expected)
        assert not ours[3].any(), "The next layer needs the counters as they were"
    torch.testing.assert_close(cache, expected_cache, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("tuning", ["hopper"], indirect=True)
@pytest.mark.parametrize(
    ("size", "pairs"), [(7, 3), pytest.param(64, 32, marks=pytest.mark.compiled), (96, 12)]
)
def test_rotary_alone(size, pairs, tuning, random, close):
    op, x = Rope(size, tuple(0.8**i for i in range(pairs))), random(5, 19 * size)
    angles = [torch.from_numpy(each[3:8]) for each in op.table(8)]
    close(rope(tuning, op, x, *angles), KERNELS["rope"](op, x, *angles))


@pytest.mark.compiled
@pytest.mark.parametrize("tuning", ["hopper"], indirect=True)
def test_a_llamas_heads_on_both_tiles_with_both_cut(compare):
    rope = Rope(128, tuple(0.9**i for i in range(64)))
    compare(Attention(4, 1, 128, 0.09), [(200, 1), (20, 1), (1, 1)], torch.bfloat16, rope=rope)
