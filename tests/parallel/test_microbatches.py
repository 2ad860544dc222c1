"""Micro-batches, and what ranks can do and hold together."""

from dataclasses import replace

import numpy as np
import pytest

from core import LLM, BackendError, SamplingParams
from core.config import EngineConfig
from core.executor import memory, microbatches
from core.executor.buckets import enumerate_shapes
from core.executor.cache_sizes import Cost, size_cache
from core.executor.distributed_worker import common_capabilities
from core.plugin import Batch, Buckets, Capabilities, Footprint, Memory, Settings
from core.plugin.step import greedy_plan

SETTINGS = Settings(
    dtype="float32",
    block_size=16,
    max_model_len=256,
    max_num_seqs=64,
    max_num_batched_tokens=256,
    max_scored_rows=256,
)


def test_a_step_in_parts_gives_the_bits_of_the_whole(tiny_folder, monkeypatch):
    rng, llm = np.random.default_rng(0), LLM(tiny_folder, device="cpu", max_num_batched_tokens=128)
    prompts = [rng.integers(3, 333, rng.integers(1, 70)).tolist() for _ in range(40)]
    prompts += [[*prompt, 4] for prompt in prompts[:10]]
    extras = [
        {"logprobs": 3},
        {"prompt_logprobs": 2},
        {"allowed_token_ids": [5, 6, 7]},
        {"allowed_token_ids": [8, 9], "logprobs": 0},
        {"logit_bias": {9: 4.0}, "n": 2},
        {"repetition_penalty": 1.5, "frequency_penalty": 0.5},
    ]
    params = [SamplingParams(seed=i, max_tokens=6, **extras[i % 6]) for i in range(len(prompts))]

    def run():
        llm.reset_prefix_cache()
        return [
            (r.outputs, r.prompt_logprobs) for r in llm.generate(prompts, params, use_tqdm=False)
        ]

    whole, runner, counts = run(), llm._engine.runner, []
    join = microbatches.join
    monkeypatch.setattr(microbatches, "join", lambda p, r: counts.append(len(r)) or join(p, r))
    monkeypatch.setattr(runner, "_stages", 3)
    assert run() == whole
    assert max(counts) == 8


@pytest.mark.parametrize("budget", [256, 8192])
def test_decoding_is_cut_from_32_sequences_whatever_the_budget(tiny_folder, monkeypatch, budget):
    llm = LLM(tiny_folder, device="cpu", max_num_batched_tokens=budget)
    runner, sizes = llm._engine.runner, []
    step = runner.worker.step
    monkeypatch.setattr(runner.worker, "step", lambda p: sizes.append(len(p.rows)) or step(p))
    monkeypatch.setattr(runner, "_stages", 2)
    params = SamplingParams(max_tokens=2, ignore_eos=True)
    for sequences in 31, 32:
        llm.generate([[3 + i] for i in range(sequences)], params, use_tqdm=False)
    assert sizes == [31, 31, 16, 16, 16, 16]


@pytest.mark.parametrize(
    ("tokens", "buckets", "sizes"),
    [(15, None, [15]), (17, None, [8, 9]), (128, (128,), [128]), (128, (32, 128), [32] * 4)],
)
def test_a_step_is_cut_only_where_that_pays(tokens, buckets, sizes):
    ints = np.arange(tokens, dtype=np.int32)
    batch = Batch(ints, np.array([0, tokens], np.int32), ints[:1], ints[None, :8], 16)
    shapes = enumerate_shapes(Buckets(prefill_tokens=buckets), SETTINGS) if buckets else ()
    parts = microbatches.cut(greedy_plan(batch, ints[-1:]), 2, 8, shapes)
    assert [len(part.batch.tokens) for part in parts] == sizes


def test_ranks_can_do_what_each_of_them_can():
    new = Capabilities(description="new", dtypes=("bfloat16", "float32"), batch_invariant=True)
    old = Capabilities(
        description="old", dtypes=("float32",), ops=frozenset({"add"}), head_sizes=(64,)
    )
    capabilities = common_capabilities([new, old, new])
    assert capabilities == replace(old, description="3 ranks of new and old")
    with pytest.raises(BackendError, match="same buckets"):
        common_capabilities([new, replace(new, buckets=Buckets())])


def blocks(*pools, fixed=100):
    costs = [Cost(Footprint(fixed=fixed, per_block=1))] * len(pools)
    return size_cache(EngineConfig(model="any"), SETTINGS, pools, costs).full.size


def test_the_cache_fits_the_tightest_device():
    roomy, tight = (memory.Pool(Memory(total=size, free=size)) for size in (2000, 1000))
    assert blocks(roomy, tight) == 900 - 100 - 1


def test_replicas_fit_when_they_start_together_and_when_one_restarts():
    def replica(free):
        return memory.Pool(Memory(total=10_000, free=free, shared=True), replicas=4)

    used = 1000 + blocks(replica(6000), fixed=1000)
    assert 5000 < 4 * used < 6000
    assert blocks(replica(6000 - 3 * used), fixed=1000) == 256 // 16
