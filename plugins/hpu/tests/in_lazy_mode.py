"""What conformance does not ask. `test_on_the_standin.py` runs this, on the simulated device."""

import contextlib
import gc
import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from habana_frameworks.torch import card

from core import LLM, SamplingParams
from core.plugin import (
    NO_TOKEN,
    Attention,
    BackendError,
    Batch,
    Parts,
    PhiloxGenerator,
    Rank,
    Shape,
)
from core.reference import TorchAttention, sample
from core.testing import Chunk, Harness, table
from core_plugin_hpu import capabilities
from core_plugin_hpu.generator import HostNoise
from core_plugin_hpu.runtime import attention, bridge, worker
from tests.executor import every_op
from tests.executor.families import check_family, selected
from tests.pooling.cases import check_backend

SMALL = {"max_model_len": 64, "max_num_seqs": 4, "block_size": 8}


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    """So that tiny contexts reach several buckets, and go beyond the last."""
    sizes = {"prefill_tokens": (16,), "prefill_context": (64,), "decode_context": (24, 80)}
    monkeypatch.setattr(capabilities, "BUCKETS", replace(capabilities.BUCKETS, **sizes))


def started(folder, **options):
    options = SMALL | options
    return contextlib.closing(LLM(folder, device="hpu", skip_tokenizer_init=True, **options))


def new_worker(**rank):
    parts = {"attention": attention.HpuAttention(), "generator": HostNoise()}
    return worker.HpuWorker(Parts(rank=Rank(**rank), communicator=None, **parts))


def test_a_worker_takes_its_card_only_when_it_needs_it_and_explains_a_busy_one(monkeypatch):
    monkeypatch.setattr(card, "acquire", card.acquire.__wrapped__)
    monkeypatch.setattr(os, "environ", {"HABANA_VISIBLE_MODULES": "9"})  # No other will do.
    with contextlib.closing(new_worker()) as idle:
        assert idle.capabilities().description.startswith("Intel GAUDI2 in lazy mode")
        with pytest.raises(BackendError, match=r"acquire failed.*`hl-smi` shows which are busy"):
            idle.memory()


@pytest.mark.parametrize(
    "model", [("llama", {}), ("gemma2", {})], indirect=True, ids=lambda p: p[0]
)
def test_steps_beyond_the_largest_bucket_are_right_and_compile_nothing(
    check_greedy, tmp_path, monkeypatch, warnings
):
    monkeypatch.setattr(attention, "MAX_PAIRS", 5 * 64)  # A capped chunk goes in four slices.
    shared = list(range(3, 43))
    with started(tmp_path) as llm:
        compiled = card.device.compilations
        check_greedy(llm, [[7], shared])
        outputs = check_greedy(llm, [[*shared, 50 + i] for i in range(4)])  # 24 blocks of 10.
        assert [output.num_cached_tokens for output in outputs] == [40] * 4
        for params in {"top_p": 0.5}, {"prompt_logprobs": 1}, {"repetition_penalty": 2}:
            llm.generate([shared], SamplingParams(max_tokens=2, **params), use_tqdm=False)
        assert card.device.compilations == compiled
    assert not warnings()


def test_preempted_sequences_come_back_right_in_blocks_of_an_odd_size(check_greedy, tmp_path):
    with started(tmp_path, block_size=7, num_gpu_blocks_override=8) as llm:
        check_greedy(llm, [list(range(first, first + 13)) for first in (3, 20, 40)], count=16)


@pytest.mark.parametrize("eager", [False, True])
def test_a_step_waits_only_when_it_is_collected_and_reports_late_compilations(
    eager, model, tmp_path, monkeypatch
):
    step, waits, compilations = worker.HpuWorker.step, [], []

    def watched(self, plan):
        before = card.device.syncs
        collect = step(self, plan)
        begun = card.device.syncs
        result = collect()
        waits.append((begun - before, card.device.syncs - begun))
        compilations.append(result.compilations)
        return lambda: result

    with started(tmp_path, enforce_eager=eager) as llm:
        monkeypatch.setattr(worker.HpuWorker, "step", watched)
        params = SamplingParams(max_tokens=3, top_k=5, ignore_eos=True)
        llm.generate([list(range(3, 30)), [4, 5]], params, use_tqdm=False)
        assert set(waits) == {(0, 1)} and not any(compilations)
        llm._engine.runner.worker._captured.clear()
        card.device._machine.compiled.clear()
        llm.generate([[4, 5]], params, use_tqdm=False)
        assert any(compilations)


def test_the_cache_takes_the_memory_that_is_left_and_steps_keep_within_it(
    check_greedy, tmp_path, monkeypatch
):
    gc.collect()
    memory, room = card.device.memory, 4 << 20
    before = memory.peak = memory.used
    monkeypatch.setattr(card, "MEMORY", before + room)
    # Eager, since a simulated graph keeps its activations, and a real one does not.
    with started(tmp_path, gpu_memory_utilization=1.0, enforce_eager=True) as llm:
        check_greedy(llm, [list(range(3, 50))] * 4)
    assert 0.7 * room < memory.peak - before <= room


@pytest.mark.parametrize("family", selected("nemotron_h"))
def test_a_family_matches_transformers(family, tmp_path, monkeypatch):
    sizes = {"decode_sequences": (2,), "decode_context": (128,)}
    monkeypatch.setattr(capabilities, "BUCKETS", replace(capabilities.BUCKETS, **sizes))
    check_family(family, tmp_path, "hpu")


def test_every_reference_runs_in_the_steps_graph_and_named_outputs_come_back(monkeypatch):
    """The card samples here, so the step is the plugin's own."""
    sizes = {"prefill_tokens": (32,), "decode_sequences": (2,), "decode_context": (128,)}
    monkeypatch.setattr(capabilities, "BUCKETS", replace(capabilities.BUCKETS, **sizes))
    graphs, capture = [], card.device.capture
    monkeypatch.setattr(card.device, "capture", lambda *given: graphs.append(1) or capture(*given))
    assert every_op.WINDOW in every_op.check_every_op(new_worker(), device="hpu").windows
    assert len(graphs) == 3  # Decoding, a chunk and a scored chunk.
    every_op.check_after_an_overflow(new_worker(), device="hpu")


@pytest.mark.parametrize("stages", [1, 2])
def test_only_a_pipeline_keeps_the_tensor_cache(stages, monkeypatch):
    asked = {}
    monkeypatch.setattr(torch.hpu, "wrap_in_hpu_graph", lambda _, **given: asked.update(given))
    with contextlib.closing(new_worker(size=stages, stages=stages)) as stage:
        stage._capture(lambda: (), ())
    assert asked == {"disable_tensor_cache": stages == 1}


def decode(backend, op, arrays, batch, device):
    q, k, v, *cache = (torch.from_numpy(x.copy()).to(device) for x in arrays)
    if device == "hpu":
        cache = [x.flatten(0, 1) for x in cache]
    meta = tuple(torch.from_numpy(x.copy()).to(device) for x in backend.prepare(batch))
    return backend.attend(op, q, k, v, tuple(cache), meta).cpu().numpy()


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("where", ["query", "keys", "values"])
@pytest.mark.parametrize("victim", [0, 1])
def test_an_overflow_in_one_sequence_spoils_that_one_and_no_other(value, where, victim):
    rng, op = np.random.default_rng(0), Attention(4, 2, 8, 0.3)
    sizes = [(4, 32), (4, 16), (4, 16), (8, 4, 2, 8), (8, 4, 2, 8)]
    q, _, _, keys, values = arrays = [rng.normal(size=size).astype(np.float32) for size in sizes]
    columns = [0] * 4, [0, 1, 2, 3, 3], [9, 5, 2, 0], [[1, 2, 3], [4, 5, 0], [6, 0, 0], [0, 0, 0]]
    batch = Batch(*(np.array(x, np.int32) for x in columns), 4, Shape(4, 4, 3, 4, total_blocks=9))
    expected = decode(TorchAttention(), op, arrays, batch, "cpu")[:3]

    block = batch.block_table[victim, 0]
    {"query": q[victim], "keys": keys[block], "values": values[block]}[where].fill(value)
    keys[0] = values[0] = np.nan
    with bridge.scope():
        actual = decode(attention.HpuAttention(), op, arrays, batch, "hpu")
    others = np.arange(3) != victim
    np.testing.assert_allclose(actual[:3][others], expected[others], atol=1e-5)
    assert np.isnan(actual[victim]).all() and np.isfinite(actual[3]).all()


@pytest.mark.parametrize("width", [5, 256, 1000])
def test_the_card_draws_the_tokens_of_the_reference(width):
    rng = np.random.default_rng(width)
    logits = rng.normal(0, 3, (16, width)).astype(np.float32)
    logits[:4] = logits[:4].round()  # Ties, at the top and at every threshold.
    logits[4:8, ::2] = [[np.nan], [-np.inf], [-1e30], [np.inf]]
    logits[8], logits[9] = np.nan, -np.inf
    with Harness(new_worker(), table(logits), device="hpu", context=16, block_size=8) as harness:
        for _ in range(10):
            plan = harness.plan([Chunk(range(16), [1, 2])])
            draws = plan.draws
            draws["seed"] = rng.integers(2**64, size=16, dtype=np.uint64)
            draws["position"] = rng.integers(1, 10**5, 16)
            draws["temperature"] = rng.choice([0, 1e-5, 0.6, 1, 50], 16)
            draws["min_p"] = rng.choice([0, 0, 0.1, 1], 16)
            draws["top_k"] = rng.choice([0, 0, 1, 3, width - 1], 16)
            draws["top_p"] = rng.choice([1, 1, 1e-9, 0.43, 0.93], 16)
            tokens = harness.run(plan).tokens
            assert tokens.tolist() == sample(logits, plan, PhiloxGenerator()).tokens.tolist()
            assert (tokens[7:10] == NO_TOKEN).all()


def test_pooling_models_match_transformers(tmp_path, monkeypatch):
    monkeypatch.setattr(
        capabilities, "BUCKETS", replace(capabilities.BUCKETS, prefill_tokens=(64,))
    )
    check_backend(tmp_path, "hpu")
