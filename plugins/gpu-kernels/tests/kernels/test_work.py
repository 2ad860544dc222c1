"""Attention's lists of work cover every key once, and share the keys evenly among programs."""

import numpy as np
import pytest
from attention_steps import items

from core.plugin import Attention, Batch, LatentAttention, Settings, Weight
from core_gpu_kernels.attention import AttentionKernels
from core_gpu_kernels.profiling import dummy_step
from core_gpu_kernels.shapes import ladder, padded, smallest
from core_gpu_kernels.tuning import amd, nvidia

TUNINGS = {"H100": nvidia((9, 0), 132), "A100": nvidia((8, 0), 108), "MI300": amd("gfx942", 304)}
SETTINGS = Settings(
    dtype="bfloat16",
    block_size=16,
    max_model_len=1 << 17,
    max_num_seqs=256,
    max_num_batched_tokens=8192,
    max_scored_rows=256,
)
LLAMA = Attention(32, 8, 128, 0.1)
SIZES = (32, 32, 96), (28, 4, 128), (14, 2, 64), (8, 1, 256)
HEADS = [LLAMA, *(Attention(*sizes, 0.1) for sizes in SIZES)]
HEADS += [LatentAttention(n, 64, 0.1, *[Weight.zeros("up", (n * 128, 512))] * 2) for n in (16, 128)]


def prepared(planner, tuning, counts, cached):
    """The shape that the worker would pad this step to, and its `meta`."""
    plan = dummy_step(SETTINGS, np.cumsum([0, *counts]), len(counts))
    table = np.zeros((len(counts), max(np.add(counts, cached)) // 16 + 1), np.int32)
    plan.batch = Batch(plan.batch.tokens, plan.batch.starts, np.array(cached, np.int32), table, 16)
    shape = smallest(plan, ladder(tuning, SETTINGS, decodes=True, mixed=True))
    return shape, planner((padded(plan, shape, tables=False) if shape else plan).batch)


def keys_read(planner, schedule, work, counts, cached):
    """For each item: its program, its tile of rows, and the keys that the kernel goes through."""
    programs, each = items(schedule, work)
    count, before = np.array(counts)[each.sequence], np.array(cached)[each.sequence]
    last = np.minimum((each.row + schedule.tile.rows - 1) // planner.group, count - 1)
    low = np.maximum(before + each.row // planner.group - planner.sight.before, each.low)
    return programs, each, low, np.maximum(np.minimum(before + last + 1, each.high), low)


def loads(planner, schedule, work, counts, cached):
    programs, _, low, high = keys_read(planner, schedule, work, counts, cached)
    return np.bincount(programs, high - low, schedule.programs)


@pytest.mark.parametrize("op", HEADS, ids=lambda op: f"{op.name} {op.heads}")
@pytest.mark.parametrize("tuning", TUNINGS)
def test_one_long_context_among_short_ones_is_shared_by_all_programs(tuning, op):
    planner = AttentionKernels(TUNINGS[tuning], "bfloat16").planner(op)
    for short, place in (0, 31), (20, 0), (100, 7), (1000, 31):
        cached = [short] * 31
        cached.insert(place, 31_999)
        _, (*_, first, second) = prepared(planner, TUNINGS[tuning], [1] * 32, cached)
        assert not (len(first) and len(second)), "Decodes take one launch"
        schedule, work = (planner.short, first) if len(first) else (planner.long, second)
        keys = loads(planner, schedule, work, [1] * 32, cached)
        assert schedule.programs * planner.kv_heads >= 0.85 * TUNINGS[tuning].processors
        assert keys.max() <= 2 * keys.mean()


def test_the_same_holds_for_batch_invariant_results():
    planner = AttentionKernels(TUNINGS["H100"], "bfloat16", batch_invariant=True).planner(LLAMA)
    for short in 20, 100, 1000:
        step = [1] * 32, [short] * 31 + [31_999]
        keys = loads(planner, planner.short, prepared(planner, TUNINGS["H100"], *step)[1][4], *step)
        assert keys.max() <= 2 * keys.mean()


def test_a_prompt_takes_the_long_tile_whatever_decodes_beside_it():
    planner = AttentionKernels(TUNINGS["H100"], "bfloat16").planner(LLAMA)
    step = [1] * 159 + [1121], [700] * 159 + [16_000]
    _, (*_, short, long) = prepared(planner, TUNINGS["H100"], *step)
    assert set(items(planner.long, long)[1].sequence) == {159}
    assert set(items(planner.short, short)[1].sequence) == set(range(159))
    for schedule, work in (planner.short, short), (planner.long, long):
        keys = loads(planner, schedule, work, *step)
        assert keys.max() <= 1.1 * keys.mean()


@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize("seed", range(20))
def test_any_step_is_covered_once_in_arrays_whose_sizes_its_shape_fixes(seed, invariant):
    rng, tuning = np.random.default_rng(seed), [*TUNINGS.values()][seed % 3]
    kv_heads, group = int(rng.choice([1, 2, 8, 40])), int(rng.choice([1, 4, 7, 48]))
    op = Attention(kv_heads * group, kv_heads, 128, 0.1, [None, 1, 1000][rng.integers(3)])
    planner = AttentionKernels(tuning, "bfloat16", batch_invariant=invariant).planner(op)
    sequences = int(2 ** rng.uniform(0, 8))
    counts = np.where(rng.random(sequences) < seed % 4 / 8, rng.integers(2, 90, sequences), 1)
    cached = (2 ** rng.uniform(0, 16.9, sequences)).astype(int) - 1
    shape, meta = prepared(planner, tuning, counts, cached)
    if shape:
        dummy = planner(padded(dummy_step(SETTINGS, np.arange(2), 1), shape, tables=False).batch)
        assert [*map(room, meta)] == [*map(room, dummy)] and len(meta[2]) <= meta[2].capacity

    rows = np.zeros(sequences, int)
    for schedule, work in zip((planner.short, planner.long), meta[4:], strict=True):
        if not len(work):
            continue
        _, each, low, high = keys_read(planner, schedule, work, counts, cached)
        order = np.lexsort((each.part, each.row, each.sequence))
        each, low, high = type(each)(*(x[order] for x in each)), low[order], high[order]
        begins, ends = each.part == 0, each.part == each.parts - 1
        assert (begins[1:] == ends[:-1]).all() and not each.low[begins].any()
        assert (each.high[:-1] == each.low[1:])[~begins[1:]].all()
        assert (each.high[ends] > SETTINGS.max_model_len).all()
        slots = (each.slot + each.part)[each.parts > 1]
        assert len(set(slots)) == len(slots) and (slots < schedule.slots).all()
        if invariant:  # Only a first part may fold several segments.
            assert not (each.low % 512).any() and (high - low <= 512)[~begins].all()
        tile = np.minimum(counts[each.sequence] * group - each.row, schedule.tile.rows)
        np.add.at(rows, each.sequence[begins], tile[begins])
    assert (rows == counts * group).all()


def room(array):
    return getattr(array, "capacity", array.shape)
