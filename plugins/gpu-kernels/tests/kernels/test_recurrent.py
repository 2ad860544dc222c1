"""The recurrent kernels against core's references."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from core.plugin import (
    SPARE_BLOCK,
    SPARE_SLOT,
    BackendError,
    Batch,
    CausalConv,
    GatedDelta,
    SsmScan,
    Weight,
)
from core.reference import KERNELS, reference_meta
from core_gpu_kernels.kernels import offered
from core_gpu_kernels.kernels.states import CHUNK, SHORT, prepare

pytestmark = pytest.mark.slow

ANY = Weight.zeros("any", (1,))
OPS = {
    "conv": CausalConv(Weight.zeros("taps", (150, 4)), ANY, silu=True),
    "short_conv": CausalConv(Weight.zeros("taps", (9, 2))),
    "long_conv": CausalConv(Weight.zeros("taps", (9, 7))),
    "delta": GatedDelta(4, 2, 12, 20, ANY, ANY),
    "ssm": SsmScan(4, 2, 12, 20, ANY, ANY, ANY, (0.05, 1.5)),
}
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def step(*sequences, empty=0, padding=0):
    """Each sequence is (tokens, cached, slot to read, slot to write)."""
    table = np.array([*sequences, *[(0, 0, SPARE_SLOT, SPARE_SLOT)] * empty], np.int32)
    starts = np.cumsum([0, *table[:, 0]], dtype=np.int32)
    tokens, blocks = np.zeros(starts[-1] + padding, np.int32), np.ones((len(sequences), 1))
    return Batch(tokens, starts, table[:, 1], blocks, 16, state_slots=table[:, 2:])


def arguments(op, tokens, random, dtype):
    """The op's inputs and its weights."""
    if isinstance(op, CausalConv):
        width = op.weight.shape[0]
        weights = random(*op.weight.shape, dtype=dtype, dense=True), op.bias and random(width)
        return [random(tokens, width, dtype=dtype)], weights
    heads, keys, values = op.cache.shapes[0]
    weights = torch.linspace(-6, 1, heads), random(heads)
    if isinstance(op, GatedDelta):
        widths = *[op.key_heads * keys] * 2, heads * values, heads, heads
    else:
        widths, weights = (
            (heads * values, heads, *[op.groups * keys] * 2),
            (*weights, random(heads)),
        )
    return [random(tokens, width, dtype=dtype) for width in widths], weights


def run(kernel, op, inputs, weights, store, batch):
    arrays = (
        kernel.preparer(op)(batch) if hasattr(kernel, "preparer") else reference_meta(op, batch)
    )
    meta = tuple(torch.from_numpy(np.array(array)) for array in arrays)
    return kernel(op, *inputs, *weights, (store,), meta)


def compare(tuning, op, inputs, weights, store, batch, close):
    """Checks each sequence on its own scale. The reference gets the step without its padding."""
    used, real = batch.starts[-1], len(batch.block_table)
    own = {name: getattr(batch, name)[:real] for name in ("cached", "state_slots")}
    bare = replace(batch, tokens=batch.tokens[:used], starts=batch.starts[: real + 1], **own)
    states = store.clone()
    expected = run(KERNELS[op.name], op, [x[:used] for x in inputs], weights, states, bare)
    actual = run(offered(tuning, False)[op.name], op, inputs, weights, store, batch)
    assert actual[used:].isfinite().all()
    for start, stop in zip(bare.starts, bare.starts[1:], strict=False):
        close(actual[start:stop], expected[start:stop])
    for slot, (found, wanted) in enumerate(zip(store, states, strict=True)):
        if slot in bare.state_slots[:, 1]:
            scale = wanted.abs().max()
            close((found / scale).to(actual.dtype), (wanted / scale).to(actual.dtype))
        else:
            torch.testing.assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)


@pytest.fixture(autouse=True)
def dirty_memory(monkeypatch):
    """Whatever a launcher allocates holds NaN."""
    monkeypatch.setattr(
        torch.Tensor, "new_empty", lambda x, shape, **options: x.new_full(shape, np.nan, **options)
    )


STEPS = {
    "decodes": step((1, 9, 1, 1), (1, 0, 7, 8), (1, 1, 2, 9), empty=2, padding=2),
    "mixed": step(
        *[(1, 9, 1, 1), (SHORT + 1, 0, 7, 7), (2, 5, 2, 8), (CHUNK + 7, 3, 3, 3)],
        *[(SHORT, 0, 11, 9), (CHUNK, 5, 2, 10)],
        empty=1,
        padding=17,
    ),
}


@pytest.mark.parametrize("kind", STEPS)
@pytest.mark.parametrize(
    ("name", "tuning", "dtype"),
    [
        *[(name, "interpreter", dtype) for name in ("conv", "delta", "ssm") for dtype in DTYPES],
        pytest.param("conv", "hopper", torch.bfloat16, marks=pytest.mark.compiled),
        ("short_conv", "xe", torch.float32),
        ("long_conv", "instinct", torch.float32),
        ("delta", "hopper", torch.float32),
        ("ssm", "instinct", torch.bfloat16),
    ],
    indirect=["tuning"],
)
def test_a_padded_step(name, tuning, dtype, kind, random, close):
    """Padding holds NaN, as do the slots from 7 on. Two sequences read slot 2."""
    op, batch = OPS[name], STEPS[kind]
    inputs, weights = arguments(op, len(batch.tokens), random, dtype)
    store = random(12, *op.cache.shapes[0])
    store[7:] = torch.nan
    for x in inputs:
        x[batch.starts[-1] :] = torch.nan
    compare(tuning, op, inputs, weights, store, batch, close)


@pytest.mark.parametrize("tuning", ["hopper"], indirect=True)
@pytest.mark.parametrize(
    "op",
    [
        pytest.param(GatedDelta(2, 1, 128, 128, ANY, ANY), marks=pytest.mark.compiled),
        SsmScan(4, 1, 128, 64, ANY, ANY, ANY),
    ],
)
def test_real_heads_in_aligned_rows(op, tuning, random, close):
    inputs, weights = arguments(op, CHUNK + 9, partial(random, dense=True), torch.bfloat16)
    store, batch = random(3, *op.cache.shapes[0]), step((1, 1, 1, 1), (CHUNK + 8, 1, 2, 2))
    compare(tuning, op, inputs, weights, store, batch, close)


@pytest.mark.parametrize("tuning", ["xe"], indirect=True)
@pytest.mark.parametrize(
    "op", [GatedDelta(1, 1, 256, 20, ANY, ANY), SsmScan(1, 1, 130, 20, ANY, ANY, ANY)]
)
def test_a_state_that_takes_several_programs(op, tuning, random, close):
    inputs, weights = arguments(op, 72, random, torch.bfloat16)
    store, batch = random(3, *op.cache.shapes[0]), step((2, 1, 1, 1), (70, 1, 2, 2))
    compare(tuning, op, inputs, weights, store, batch, close)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("case", ["one token", "one key", "strong decays", "large values"])
@pytest.mark.parametrize("name", ["delta", "ssm"])
def test_a_hard_prompt(name, case, dtype, tuning, random, close):
    op, tokens = OPS[name], 2 * CHUNK + 3
    op = replace(op, step_limit=(0, np.inf)) if name == "ssm" else op
    inputs, weights = arguments(op, tokens, random, dtype)
    q, k, v, dt = inputs[:4] if name == "delta" else (inputs[i] for i in (3, 2, 0, 1))
    store = random(2, *op.cache.shapes[0])
    if case == "strong decays":
        dt[5::23] = 3000
        v /= 100
    elif case == "large values":  # The state is beyond float16, and the output is not.
        store *= 1e5
        q *= 1e-3
        if name == "delta":
            q *= 1e-2
    else:
        weights[0].fill_(-12)
        k[:] = k[0].clone()
        if case == "one token":
            for x in inputs:
                x[:] = x[0].clone()
    compare(tuning, op, inputs, weights, store, step((tokens, 1, 1, 1)), close)


def test_small_steps_keep_their_precision(tuning, random, close):
    op = SsmScan(4, 2, 12, 20, ANY, ANY, ANY)
    inputs, (a_log, dt_bias, skip) = arguments(op, 21, random, torch.float32)
    store, batch = random(3, *op.cache.shapes[0]), step((1, 0, 1, 1), (20, 0, 2, 2))
    compare(tuning, op, inputs, (a_log, dt_bias - 12, skip * 0), store, batch, close)


@pytest.mark.filterwarnings("ignore:All-NaN")
@pytest.mark.parametrize("name", ["conv", "delta", "ssm"])
def test_nan_stays_in_its_sequence(name, tuning, random):
    op, batch = OPS[name], step((20, 1, 1, 1), (20, 1, 2, 2), (1, 1, 3, 3), (1, 1, 4, 4))
    inputs, weights = arguments(op, 42, random, torch.float16)
    for x in inputs:
        x[20:41] = torch.nan
    store = random(5, *op.cache.shapes[0])
    found = run(offered(tuning, False)[op.name], op, inputs, weights, store, batch)
    assert found.isnan().any(1).tolist() == [False] * 20 + [True] * 21 + [False]
    assert store.isnan().flatten(1).any(1).tolist() == [False, False, True, True, False]


@pytest.mark.parametrize("name", ["conv", "delta", "ssm"])
def test_the_same_bits_however_a_sequence_is_chunked(name, tuning, random):
    op, kernel = OPS[name], offered(tuning, batch_invariant=True)[OPS[name].name]
    inputs, weights = arguments(op, 45, random, torch.float32)
    store = random(4, *op.cache.shapes[0])
    together = run(kernel, op, inputs, weights, store, step((40, 0, 1, 1), (5, 2, 3, 3)))
    for start, stop in (0, 1), (1, 3), (3, 22), (22, 39), (39, 40):
        own, batch = [x[start:stop] for x in inputs], step((stop - start, start, 2, 2))
        assert torch.equal(run(kernel, op, own, weights, store, batch), together[start:stop])
    assert torch.equal(store[1], store[2])


def test_any_step_of_a_bucket_has_the_same_shapes_and_lists_each_long_row_once():
    rng, shapes = np.random.default_rng(0), set()
    cases = [[SHORT + 1] * 12, [CHUNK + 1] * 7 + [SHORT + 1] * 3, [512], [1] * 12]
    for counts in *cases, *(rng.integers(1, 512 // n, n) for n in rng.integers(1, 13, 50)):
        sequences = [(count, 0, 1, 1) for count in counts]
        batch = step(*sequences, empty=12 - len(counts), padding=512 - sum(counts))
        arrays = prepare(batch)
        shapes.add(tuple(array.shape for array in arrays))
        rows = [row for first, count in arrays.chunks for row in range(first, first + count)]
        assert rows == np.flatnonzero(np.repeat(counts, counts) > SHORT).tolist()
    assert len(shapes) == 1


def test_only_a_dummy_step_may_lack_slots():
    batch = replace(step((3, 1, 1, 1)), state_slots=None)
    with pytest.raises(BackendError, match="without state_slots"):
        prepare(batch)
    dummy = replace(batch, block_table=np.full((1, 1), SPARE_BLOCK))
    assert prepare(dummy).spans.tolist() == [[0, 3, SPARE_SLOT, SPARE_SLOT]]
