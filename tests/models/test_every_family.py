"""Each family's logits against transformers, however its steps are cut and wherever they run."""

import functools

import numpy as np
import pytest
import torch

from core import LLM, models
from core.config import EngineConfig
from core.executor.discovery import find_plugin
from core.loader.model_info import load_model_info
from core.models.multimodal import WRAPPERS
from core.plugin import Buckets, Capabilities
from core.reference import TorchWorker
from core.testing import Chunk, Harness, tiny_model
from core.testing.simulated import SimulatedDevice, static_worker
from core_plugin_cpu import native
from tests.executor.parts import default_parts
from tests.graph.ranks import logits_of
from tests.models.oracle import assert_agrees
from tests.models.recent_configs import RECENT
from tests.models.variants import FAMILIES, RECENT_FAMILIES, is_known

TOKENS = np.random.default_rng(0).integers(3, 333, 43).tolist()
CHUNKS = (16, 3, 13, 7, 1, 1, 1, 1)
LIMITS = {"max_num_seqs": 4, "max_num_batched_tokens": 64, "block_size": 16}
CONTEXT = 48
BUCKETS = Buckets(
    prefill_tokens=(16,),
    prefill_context=(CONTEXT,),
    decode_sequences=(2,),
    decode_context=(CONTEXT,),
)

every_family = pytest.mark.parametrize("family", FAMILIES)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """`saved(family)` is a folder, its model, its graph and transformers' logits for TOKENS."""

    @functools.cache
    def save(family):
        folder = tmp_path_factory.mktemp(family)
        if not is_known(family, folder):
            return None
        model = tiny_model(family, folder, **FAMILIES.get(family, {}))
        config = EngineConfig(model=folder, skip_tokenizer_init=True, max_model_len=CONTEXT)
        with torch.no_grad():
            logits = model(torch.tensor([TOKENS]), use_cache=False).logits[0].numpy()
        return folder, model, load_model_info(config).graph, logits

    return save


def on_the_cpu(graph):
    plugin = find_plugin("cpu")
    return Harness(plugin.start(plugin.load()), graph.output, context=CONTEXT, **LIMITS)


def in_chunks(harness, counts, others=lambda step: []):
    """The logits of TOKENS. Each step has the chunks that `others` gives before its own."""
    found, start = [], 0
    for step, count in enumerate(counts):
        chunk = Chunk(TOKENS[start : start + count], [3, 1, 2], start)
        found.append(harness.values([*others(step), chunk])[-count:])
        start += count
    return np.concatenate(found)


def test_no_family_is_left_out():
    assert {*FAMILIES, *RECENT_FAMILIES, *WRAPPERS} == set(models.FAMILIES)
    assert {*models.TOWERS, *(config["model_type"] for config in RECENT.values())} >= WRAPPERS


@pytest.mark.parametrize("family", [*FAMILIES, *RECENT_FAMILIES])
def test_on_the_cpu_a_step_is_one_native_call_with_the_same_bits_in_any_batch(
    family, saved, monkeypatch
):
    if not (case := saved(family)):
        return
    _, _, graph, expected = case

    def neighbours(step):
        return [Chunk(TOKENS[step : 4 * step + 1][::-1], [4, 5]), Chunk([9], [6])]

    with on_the_cpu(graph) as harness:
        calls, call = [], native.Engine.call
        monkeypatch.setattr(native.Engine, "call", lambda *a: calls.append(a[1]) or call(*a))
        found = in_chunks(harness, CHUNKS)
        assert calls == ["cpu_step"] * len(CHUNKS)
        np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)
        for cut in ([43],), ([1] * 43,), (CHUNKS[::-1], neighbours):
            np.testing.assert_array_equal(in_chunks(harness, *cut), found)


@every_family
@pytest.mark.slow
@pytest.mark.simulated
def test_with_static_shapes(family, saved):
    if not (case := saved(family)):
        return
    _, _, graph, expected = case
    device = SimulatedDevice(banned_ops=["gather", "sort", "topk"], banned_dtypes=[torch.float64])
    worker = static_worker(default_parts(), device, BUCKETS)
    with Harness(worker, graph.output, context=CONTEXT, block_size=16) as harness:
        compilations, syncs = device.compilations, device.syncs
        np.testing.assert_allclose(in_chunks(harness, CHUNKS), expected, atol=1e-4, rtol=0)
        assert (device.compilations, device.syncs) == (compilations, syncs + len(CHUNKS))


@every_family
def test_sharded_over_two_ranks_in_two_stages(family, saved):
    if not (case := saved(family)):
        return
    _, _, graph, expected = case
    found = logits_of(graph, 2, 2, TOKENS)
    np.testing.assert_allclose(found, expected[2:], atol=1e-4, rtol=0)


@every_family
@pytest.mark.slow
def test_tensor_parallel_on_the_cpu(family, saved):
    if not (case := saved(family)):
        return
    folder, model, _, _ = case
    llm = LLM(
        folder,
        device="cpu",
        tensor_parallel_size=2,
        max_model_len=CONTEXT,
        **LIMITS | {"max_num_batched_tokens": 13},
    )
    try:
        prompts = [{"prompt_token_ids": TOKENS[:length]} for length in (35, 26)]
        together = assert_agrees(llm, model, prompts, new_tokens=6, tolerance=1e-4)
        (alone,) = assert_agrees(llm, model, prompts[1:], new_tokens=6, tolerance=1e-4)
    finally:
        llm.close()
    assert alone.outputs[0].logprobs == together[1].outputs[0].logprobs


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma2", "phi3", "qwen3_moe", "mixtral"])
def test_a_step_compiles_whole(family, saved):
    """These have every op between them. Decode gathers its experts, and prefill runs all."""
    if not (case := saved(family)):
        return
    _, _, graph, expected = case
    torch._dynamo.reset()

    def capture(forward, inputs):
        return torch.compile(forward, backend="eager", fullgraph=True, dynamic=False)

    capabilities = Capabilities(buckets=BUCKETS, max_scored_rows=16)
    worker = TorchWorker(default_parts(), capabilities, capture=capture)
    with Harness(worker, graph.output, context=CONTEXT, block_size=16) as harness:
        np.testing.assert_allclose(in_chunks(harness, CHUNKS), expected, atol=1e-4, rtol=0)
