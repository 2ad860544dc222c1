"""Every step that the scheduler can make fits a shape that was warmed up."""

import random

import numpy as np
import pytest

from core import LLM, SamplingParams
from core.executor.buckets import bounds, enumerate_shapes, pad, smallest_shape
from core.plugin import (
    NO_TOKEN,
    SPARE_BLOCK,
    Batch,
    Buckets,
    Capabilities,
    Footprint,
    Memory,
    Settings,
    Shape,
    StepResult,
)
from core.plugin.step import blank_scores, greedy_plan


class ShapeChecker:
    """A worker that computes nothing, and so can take many thousands of steps."""

    def __init__(self, capabilities):
        self.capabilities = lambda: capabilities
        self.seen = []

    def memory(self):
        return Memory(total=1 << 30, free=1 << 30)

    def load(self, graph, settings):
        return Footprint(fixed=0, per_block=1)

    def start(self, blocks):
        pass

    def step(self, plan):
        batch, shape = plan.batch, plan.batch.shape
        assert (len(batch.cached), len(batch.tokens)) == (shape.sequences, shape.tokens)
        assert len(plan.rows) == shape.rows
        assert batch.block_table.shape == (shape.sequences, shape.blocks)
        if shape.total_blocks:
            assert np.count_nonzero(batch.block_table != SPARE_BLOCK) <= shape.total_blocks
        assert shape.sequences == 1 or np.diff(batch.starts).max() == 1
        self.seen.append(shape)
        tokens = np.where(plan.draws["token"] == NO_TOKEN, 7, plan.draws["token"])
        return lambda: StepResult(tokens, blank_scores(plan.draws))

    def close(self):
        pass


@pytest.mark.parametrize("seed", range(4))
def test_every_step_fits_a_warm_shape_under_odd_ladders_and_limits(seed, tiny_llama, monkeypatch):
    rng = random.Random(seed)

    def ladder(low, high):
        return tuple(rng.randint(low, high) for _ in range(rng.randrange(4)))

    for _ in range(30):
        buckets = Buckets(
            prefill_tokens=ladder(1, 70),
            prefill_context=ladder(2, 300),
            decode_sequences=ladder(1, 12),
            decode_context=ladder(2, 300),
            summed_context=rng.random() < 0.5,
        )
        capabilities = Capabilities(buckets=buckets, max_scored_rows=rng.choice([1, 2, 5, 17, 256]))
        worker = ShapeChecker(capabilities)
        monkeypatch.setattr(
            "core.engine.launch.open_worker", lambda *_, worker=worker: ("static", worker)
        )
        block_size = rng.choice([1, 3, 16, 50, 512])
        llm = LLM(
            tiny_llama,
            skip_tokenizer_init=True,
            block_size=block_size,
            max_num_seqs=rng.choice([None, 1, 3, 10]),
            max_num_batched_tokens=rng.choice([None, 1, 2, 17, 33, 100]),
            num_gpu_blocks_override=rng.choice([None, 256 // block_size + 1]),
        )
        warm, context = list(worker.seen), llm.llm_engine.model_config.max_model_len
        assert len(warm) == len(set(warm))

        lengths = [1, context - 1, *(rng.randrange(1, context) for _ in range(6))]
        params = [
            SamplingParams(
                max_tokens=rng.randint(1, 20),
                n=rng.choice([1, 1, 4]),
                prompt_logprobs=rng.choice([None, None, 0]),
            )
            for _ in lengths
        ]
        lengths.append(context)  # A prompt may fill the context if it wants just one token.
        params.append(SamplingParams(max_tokens=1, prompt_logprobs=rng.choice([None, 0])))
        prompts = [[rng.randint(3, 5)] * length for length in lengths]
        llm.generate(prompts, params, use_tqdm=False)
        assert set(worker.seen) == set(warm), (buckets, worker.seen[-1])


def shapes_of(buckets, **limits):
    defaults = {"max_model_len": 300, "max_num_seqs": 5, "max_num_batched_tokens": 40}
    settings = Settings(dtype="float32", block_size=10, max_scored_rows=20, **defaults | limits)
    return enumerate_shapes(buckets, settings)


def plan_of(counts, blocks, rows):
    starts = np.cumsum([0, *counts], dtype=np.int32)
    table = np.arange(1, len(counts) * blocks + 1, dtype=np.int32).reshape(-1, blocks)
    cached = np.full(len(counts), 2, np.int32)
    batch = Batch(np.arange(1, starts[-1] + 1, dtype=np.int32), starts, cached, table, 10)
    return greedy_plan(batch, np.arange(rows, dtype=np.int32))


def test_the_default_ladders_double_up_to_the_limits():
    shapes = shapes_of(Buckets())
    assert {s.sequences for s in shapes if s.tokens == s.sequences} == {1, 2, 4, 5}
    assert {s.tokens for s in shapes if s.tokens > s.sequences} == {16, 32, 40}
    assert {s.blocks for s in shapes} == {13, 26, 30}


def test_no_bucket_beyond_the_first_that_reaches_a_limit_is_compiled():
    shapes = shapes_of(Buckets(prefill_tokens=(512, 8, 64), decode_sequences=(4, 8, 16)))
    assert {s.tokens for s in shapes if s.tokens > s.sequences} == {8, 64}
    assert {s.sequences for s in shapes if s.tokens == s.sequences} == {4, 8}


@pytest.mark.parametrize(
    ("counts", "blocks", "rows", "expected"),
    [
        ([1], 1, 1, Shape(1, 1, 13, 1)),
        ([1], 1, 0, Shape(1, 1, 13, 1)),
        ([1, 1, 1], 14, 3, Shape(4, 4, 26, 4)),
        ([2], 13, 1, Shape(1, 16, 13, 1)),
        ([16], 2, 2, Shape(1, 16, 13, 16)),
        ([17], 27, 17, Shape(1, 32, 30, 20)),
    ],
)
def test_a_step_takes_the_smallest_shape_that_holds_it(counts, blocks, rows, expected):
    assert smallest_shape(plan_of(counts, blocks, rows), shapes_of(Buckets())) == expected


def test_padding_writes_only_to_the_spare_block_and_adds_no_draw():
    plan = plan_of([1, 1], blocks=1, rows=2)
    padded = pad(plan, Shape(4, 4, 3, 4))
    assert padded.batch.tokens[:2].tolist() == plan.batch.tokens.tolist()
    assert padded.batch.slots()[:2].tolist() == plan.batch.slots().tolist()
    assert (padded.batch.slots()[2:] // 10 == SPARE_BLOCK).all()
    assert (padded.batch.block_table[:, 1:] == SPARE_BLOCK).all()
    assert np.diff(padded.batch.starts).tolist() == [1, 1, 0, 0]
    assert len(padded.draws) == 2


SUMMED = Buckets(decode_sequences=(2, 5), decode_context=(20, 100, 400), summed_context=True)


def decoding(*cached):
    """Every sequence has the same blocks, as after a shared prefix."""
    plan = plan_of([1] * len(cached), max(cached) // 10 + 1, len(cached))
    plan.batch.cached[:], plan.batch.block_table[:] = cached, plan.batch.block_table[0]
    return plan


@pytest.mark.parametrize(
    ("cached", "expected"),
    [
        ([9, 9], Shape(2, 2, 2, 2, total_blocks=2)),
        ([9, 10], Shape(2, 2, 10, 2, total_blocks=10)),
        ([79, 0, 0], Shape(5, 5, 10, 5, total_blocks=10)),
        ([39, 39, 39], Shape(5, 5, 30, 5, total_blocks=40)),
        ([299, 299], None),
    ],
)
def test_a_summed_context_counts_each_sequences_whole_blocks(cached, expected):
    assert smallest_shape(decoding(*cached), shapes_of(SUMMED)) == expected


def test_only_a_step_beyond_the_largest_sum_is_cut():
    shapes = shapes_of(SUMMED)
    assert bounds(decoding(299, 99).batch, shapes) == [0, 2]
    assert bounds(decoding(299, 100, 279, 0, 0).batch, shapes) == [0, 1, 4, 5]
    assert bounds(plan_of([16], 30, 1).batch, shapes) == [0, 16]


def test_no_sum_is_compiled_that_its_sequences_cannot_have():
    shapes = shapes_of(SUMMED, max_model_len=30)
    sums = {(shape.sequences, shape.total_blocks) for shape in shapes if shape.total_blocks}
    assert sums == {(2, 2), (2, 6), (5, 10), (5, 15)}
