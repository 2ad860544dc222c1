"""What conformance does not ask. `test_on_the_standin.py` runs this, on the simulated device."""

import contextlib
import gc
import os
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from habana_frameworks.torch import card

from core import LLM, SamplingParams
from core.models import attention as attention_node
from core.models import linear, rope
from core.plugin import (
    Attention,
    BackendError,
    Batch,
    Graph,
    Parts,
    Rank,
    Rope,
    Shape,
    Weight,
)
from core.reference import TorchAttention
from core.testing import table
from core_plugin_hpu import capabilities
from core_plugin_hpu.generator import HostNoise
from core_plugin_hpu.runtime import attention, bridge, worker
from tests.executor import drawing, every_op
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
    memory, room = card.device.memory, 13 << 20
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


def attend(backend, op, qkv, batch, cache):
    device = cache[0].device
    q, k, v = (x.to(device) for x in qkv)
    meta = tuple(torch.from_numpy(x.copy()).to(device) for x in backend.prepare(batch))
    return backend.attend(op, q, k, v, cache, meta).cpu().float().numpy()


def padded_batch(counts, cached, table, shape):
    arrays = [0] * shape.tokens, np.cumsum([0, *counts]), cached, table
    return Batch(*(np.array(x, np.int32) for x in arrays), 4, shape)


def new_cache(backend, op, device, dtype="float32"):
    layout = backend.cache(op, 8, SimpleNamespace(block_size=4, dtype=dtype, kv_cache_dtype="auto"))
    return tuple(
        torch.zeros(shape, dtype=getattr(torch, dtype), device=device) for shape, _ in layout
    )


def random_inputs(tokens, dtype=torch.float32):
    generator = torch.Generator().manual_seed(tokens)
    return [torch.randn(tokens, n, generator=generator).to(dtype) for n in (32, 16, 16)]


OP = Attention(4, 2, 8, 0.3)
TABLES, CACHED = [[1, 2, 3], [4, 5, 0], [6, 0, 0], [0, 0, 0]], [9, 5, 2, 0]
DECODES = padded_batch([1, 1, 1, 0], CACHED, TABLES, Shape(4, 4, 3, 4, total_blocks=9))


@pytest.mark.parametrize("value", [np.nan, np.inf, 3e38])
@pytest.mark.parametrize("where", range(3), ids=["query", "key", "value"])
@pytest.mark.parametrize("victim", [0, 1])
def test_an_overflow_spoils_the_tokens_that_see_it_and_no_other(value, where, victim):
    def run(backend, device, spoiled):
        cache, results = new_cache(backend, OP, device), []
        for sequence, (blocks, count) in enumerate(zip(TABLES[:3], CACHED, strict=False)):
            qkv = random_inputs(12)
            if spoiled:  # What an earlier request left in these blocks, and in the spare one.
                stale = padded_batch([12], [0], [blocks], Shape(1, 12, 3, 1))
                attend(backend, OP, [x * value for x in qkv], stale, cache)
                qkv[where][1, 3] = value if sequence == victim else qkv[where][1, 3]
            prompt = padded_batch([count], [0], [blocks], Shape(1, 12, 3, 1))
            results.append(attend(backend, OP, qkv, prompt, cache)[:count])
        return np.concatenate([*results, attend(backend, OP, random_inputs(4), DECODES, cache)[:3]])

    expected, first = run(TorchAttention(), "cpu", spoiled=False), 9 * victim + 1
    expected[first] = np.nan
    if where:
        expected[first : first + CACHED[victim] - 1] = expected[16 + victim] = np.nan
    with bridge.scope():
        np.testing.assert_allclose(run(attention.HpuAttention(), "hpu", True), expected, atol=1e-5)


@pytest.mark.parametrize("biased", [False, True])
def test_decoding_only_gathers_and_multiplies_the_cache_unless_keys_have_a_bias(biased):
    x, backend, made = table(np.zeros((1, 8))), attention.HpuAttention(), []
    q, k, v = (
        linear(x, Weight.zeros(name, (n, 8)), Weight.zeros("bias", (n,)) if bias else None)
        for name, n, bias in [("q", 32, True), ("k", 16, biased), ("v", 16, True)]
    )
    backend.select(Graph.ending_at(attention_node(q, rope(k, Rope(8, (1.0,) * 4)), v, OP)))

    class Noting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if torch.is_tensor(result) and result.shape[:1] == (9,) and result.numel() == 9 * 64:
                made.append(function.__name__)
            return result

    cache = new_cache(backend, OP, "cpu", "bfloat16")
    with Noting():
        attend(backend, OP, random_inputs(4, torch.bfloat16), DECODES, cache)
    passes = [name for name in made if name != "transpose"]
    assert passes == ["index_select"] * 2 + ["float"] * biased


@pytest.mark.parametrize(
    ("cached", "tokens", "causal"), [(0, 12, True), (5, 8, True), (7, 4, False)]
)
def test_a_chunk_among_few_keys_takes_the_causal_kernel(cached, tokens, causal, monkeypatch):
    def run(backend, device):
        cache, count = new_cache(backend, OP, device), min(tokens, 12 - cached) - 1
        before = padded_batch([cached], [0], TABLES[:1], Shape(1, 12, 3, 1))
        attend(backend, OP, random_inputs(12), before, cache)
        chunk = padded_batch([count], [cached], TABLES[:1], Shape(1, tokens, 3, 1))
        return attend(backend, OP, random_inputs(tokens), chunk, cache)[:count]

    apply, calls = attention.FusedSDPA.apply, []
    monkeypatch.setattr(attention.FusedSDPA, "apply", lambda *a: calls.append(a) or apply(*a))
    with bridge.scope():
        found = run(attention.HpuAttention(), "hpu")
    np.testing.assert_allclose(found, run(TorchAttention(), "cpu"), atol=1e-5)
    assert (calls[-1][3] is None, calls[-1][5]) == (causal, causal)


def test_the_card_draws_the_tokens_of_the_reference(monkeypatch):
    monkeypatch.setattr(capabilities, "BUCKETS", replace(capabilities.BUCKETS, decode_context=()))
    drawing.check_draws(new_worker(), device="hpu", block_size=8)


def test_pooling_models_match_transformers(tmp_path, monkeypatch):
    monkeypatch.setattr(
        capabilities, "BUCKETS", replace(capabilities.BUCKETS, prefill_tokens=(64,))
    )
    check_backend(tmp_path, "hpu")
