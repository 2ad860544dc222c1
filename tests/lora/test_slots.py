"""Many adapters in one engine, against transformers on weights that the test merges."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from core import SamplingParams
from core.config import EngineConfig
from core.graph import ops
from core.graph.lora import with_adapter_slots
from core.graph.rewrites import with_weights
from core.graph.sharding import shard
from core.loader.adapters import AdapterLoader
from core.loader.model_info import load_model_info
from core.reference import KERNELS
from core.testing import tiny_model
from tests.engine import overlapping
from tests.graph.ranks import logits_of
from tests.lora.adapters import (
    PROMPTS,
    SCORED,
    TENSORS,
    assert_matches,
    bits,
    change_tensors,
    engine,
    request,
    scored,
    write_adapter,
)
from tests.models.oracle import logprobs_of
from tests.quantized.checkpoints import quantized
from tests.quantized.formats import FORMATS
from tests.weights.gguf_conversion import convert
from tests.weights.test_hub import COMMITS, go_offline

UNSCORED = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=3)


def test_more_adapters_than_slots_share_a_batch_with_the_base_model(llama, slotted):
    together = scored(slotted, llama.requests)
    assert_matches(together, llama.models)
    alone = [scored(slotted, a, [p])[0] for a, p in zip(llama.requests, PROMPTS, strict=True)]
    assert bits(alone) == bits(together)
    assert bits(scored(slotted)) == bits(scored(engine(llama.folder)))


def test_the_frozen_plugin_runs_them(llama, frozen):
    llm = engine(llama.folder, "frozen", enable_lora=True, max_loras=2)
    assert_matches(scored(llm, llama.requests), llama.models)


def test_a_swap_waits_for_a_step_that_overlaps(llama, slotted, monkeypatch):
    class Updating(overlapping.Overlapping):
        def update_weights(self, changes):
            assert self.events.count("begin") == self.events.count("collect")
            self.inner.update_weights(changes)

    monkeypatch.setattr(overlapping, "Overlapping", Updating)
    overlapping.install(monkeypatch)
    llm = engine(llama.folder, enable_lora=True, max_loras=1)
    params = [SamplingParams(temperature=0, max_tokens=n, logprobs=1) for n in (2, 5, 3, 20)]
    expected = scored(slotted, llama.requests, params=params)
    assert bits(scored(llm, llama.requests, params=params)) == bits(expected)
    assert llm._engine.runner.overlaps


def test_the_prefix_cache_is_shared_only_within_an_adapter(llama, slotted):
    prompt = [{"prompt_token_ids": list(range(3, 53))}]
    for adapter, model in zip(llama.requests, llama.models, strict=True):
        first, again = (scored(slotted, adapter, prompt, UNSCORED)[0] for _ in range(2))
        assert first.num_cached_tokens == 0 < again.num_cached_tokens
        assert_matches([first, again], [model] * 2)


def test_overwritten_files_are_a_new_adapter_under_the_same_name_and_id(llama, slotted, tmp_path):
    for seed, settings in (10, {}), (11, {}), (11, {"lora_alpha": 3}), (12, {"only": "q_proj"}):
        model = write_adapter(llama.model, tmp_path, seed, **settings)
        assert_matches(scored(slotted, request(tmp_path), params=UNSCORED), [model] * 4)


def test_two_adapters_with_one_name_and_id_stay_apart(llama, slotted):
    twins = [replace(each, lora_name="same") for each in llama.requests[:2]]
    assert_matches(scored(slotted, twins, PROMPTS[:2]), llama.models[:2])


def test_files_that_change_after_admission_never_fill_a_slot(llama, tmp_path):
    write_adapter(llama.model, tmp_path)
    model = load_model_info(config := EngineConfig(model=llama.folder))
    adapter = AdapterLoader(model, config).get(request(tmp_path))
    _, slots = with_adapter_slots(model.graph, 1, 4)
    write_adapter(llama.model, tmp_path, seed=1)
    with pytest.raises(ValueError, match="changed while the request waited"):
        slots.changes(adapter, 1)
    (tmp_path / TENSORS).unlink()
    with pytest.raises(ValueError, match=f"{TENSORS} was removed while the request waited"):
        slots.changes(adapter, 1)


def test_slots_outlast_sleep_and_new_base_weights(llama):
    llm = engine(llama.folder, enable_lora=True)
    scored(llm, llama.requests)
    llm.sleep()
    llm.wake_up()
    llm.update_weights(llama.model.named_parameters())
    assert_matches(scored(llm, llama.requests), llama.models)


def test_the_next_call_after_an_interrupted_swap_works(llama, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    llm = engine(llama.folder, enable_lora=True)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("core.executor.model_runner.update_weights", interrupt)
        scored(llm, llama.requests)
    assert_matches(scored(llm, llama.requests), llama.models)


def test_the_head_that_peft_copied_from_a_bfloat16_base_in_float16(tmp_path):
    model = tiny_model("llama", tmp_path / "base")
    model.lm_head.weight.data[0, 0] = 1e-6  # float16 has fewer bits for it than bfloat16 has.
    model.bfloat16().save_pretrained(tmp_path / "base")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "base").float()
    merged = write_adapter(model, tmp_path, only="lm_head")
    head = {"base_model.model.lm_head.base_layer.weight": model.lm_head.weight.data.half()}
    change_tensors(tmp_path, lambda tensors: tensors.update(head))
    llm = engine(tmp_path / "base", enable_lora=True)
    assert_matches(scored(llm, request(tmp_path)), [merged] * 4)


def test_an_adapter_may_be_a_torch_file(llama, slotted, tmp_path):
    shutil.copytree(llama.requests[0].path, tmp_path, dirs_exist_ok=True)
    torch.save(load_file(tmp_path / TENSORS), tmp_path / "adapter_model.bin")
    (tmp_path / TENSORS).unlink()
    assert_matches(scored(slotted, request(tmp_path)), llama.models[:1] * 4)


def test_preemption_and_speculation_change_no_bit(llama, slotted):
    prompts = [{"prompt_token_ids": [7, 8, 9 + i] * 7} for i in range(4)]
    params = SamplingParams(temperature=0, max_tokens=30, ignore_eos=True, logprobs=1)
    expected = bits(scored(slotted, llama.requests, prompts, params))
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    small = {"block_size": 16, "num_gpu_blocks_override": 6, "max_num_batched_tokens": 16}
    llm = engine(llama.folder, enable_lora=True, speculative_config=drafts, **small)
    assert bits(scored(llm, llama.requests, prompts, params)) == expected
    counts = {each.name: getattr(each, "value", 0) for each in llm.get_metrics()}
    assert counts["vllm:num_preemptions"] and counts["vllm:spec_decode_num_draft_tokens"]


@pytest.mark.parametrize("family", ["gpt2", "phi3", "opt"])
def test_fused_and_transposed_layers(family, tmp_path):
    model = tiny_model(family, tmp_path / "base")
    merged = write_adapter(model, tmp_path / "adapter")
    llm = engine(tmp_path / "base", enable_lora=True, max_loras=1)
    assert_matches(scored(llm, [request(tmp_path / "adapter"), None] * 2), [merged, model] * 2)


def test_a_quantised_gguf_base_whose_heads_are_permuted(tmp_path):
    model = tiny_model("llama", tmp_path, intermediate_size=128)
    path = convert(model, tmp_path / "m.gguf", "llama", {}, ["Q8_0", "Q4_0"])
    merged = write_adapter(model, tmp_path / "adapter", base=path)
    llm = engine(path, enable_lora=True, dequantize=True)
    assert_matches(scored(llm, request(tmp_path / "adapter")), [merged] * 4)
    assert_matches(scored(engine(tmp_path / "adapter", dequantize=True)), [merged] * 4)


def test_a_gptq_base(tmp_path):
    tiny_model("llama", tmp_path / "base", intermediate_size=128)
    packed, floats = quantized(tmp_path / "base", tmp_path, FORMATS["gptq"])
    model = AutoModelForCausalLM.from_pretrained(floats)
    merged = write_adapter(model, tmp_path / "adapter", base=packed)
    llm = engine(packed, enable_lora=True)
    assert_matches(scored(llm, [request(tmp_path / "adapter"), None] * 2), [merged, model] * 2)
    assert_matches(scored(engine(tmp_path / "adapter")), [merged] * 4)


def test_a_name_on_the_hub(llama, hub, tmp_path, monkeypatch):
    files = {path.name: path.read_bytes() for path in Path(llama.requests[0].path).iterdir()}
    hub.commits[COMMITS["main"]] = files | {"optimizer.pt": b"unwanted"}
    hub.commits[COMMITS["old"]] = {each.name: each.read_bytes() for each in llama.folder.iterdir()}
    settings = json.loads(files["adapter_config.json"])
    settings |= {"base_model_name_or_path": "some/open", "revision": "old"}
    hub.commits[COMMITS["main"]]["adapter_config.json"] = json.dumps(settings).encode()
    llm = hub.load(llama.folder, enable_lora=True)
    assert_matches(scored(llm, request("some/open")), llama.models[:1] * 4)
    assert hub.fetched == set(files)
    assert_matches(scored(hub.load("some/open")), llama.models[:1] * 4)
    go_offline(monkeypatch)
    assert_matches(scored(hub.load("some/open")), llama.models[:1] * 4)


@pytest.mark.parametrize(("tensor", "stages"), [(2, 2), (6, 1)])
def test_shards_add_up_with_no_more_collectives(llama, tensor, stages):
    """Six ranks share the KV heads, and pad the MLP and the vocabulary."""
    model = load_model_info(config := EngineConfig(model=llama.folder))
    graph, slots = with_adapter_slots(model.graph, 2, 8)

    def exchanges(whole):
        kinds = ops.AllReduce | ops.AllGather | ops.Send
        shards = shard(whole, tensor, stages)
        return [[n.op for n in each.nodes if isinstance(n.op, kinds)] for each in shards]

    assert exchanges(graph) == exchanges(model.graph)
    changes = slots.changes(AdapterLoader(model, config).get(llama.requests[0]), 2)
    graph, tokens = with_weights(graph, lambda w: changes.get(w, w)), list(range(5, 14))
    logits = logits_of(graph, tensor, stages, tokens, inputs={"adapter": 2})
    found = torch.from_numpy(logits).log_softmax(-1)
    np.testing.assert_allclose(found, logprobs_of(llama.models[0], tokens, 2), atol=1e-3)


@pytest.mark.slow
def test_two_ranks_swap_adapters(llama):
    llm = engine(llama.folder, enable_lora=True, max_loras=2, tensor_parallel_size=2)
    assert_matches(scored(llm, llama.requests, params=SCORED), llama.models)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_the_reference_keeps_slots_apart(bad):
    rng = torch.Generator().manual_seed(0)
    y, x, down, up = (
        torch.randn(shape, generator=rng) for shape in [(4, 7), (4, 5), (3, 2, 5), (3, 7, 2)]
    )
    y[0, 0], down[1, 0, 0], up[1, 0, 0] = -0.0, bad, bad
    slot = torch.tensor([[0.0], [1], [3], [2]])
    found = KERNELS["lora"](None, y, x, slot, down, up)
    assert found[0].numpy().tobytes() == y[0].numpy().tobytes()
    for row, own in (1, 0), (2, 2):
        torch.testing.assert_close(found[row], y[row] + up[own] @ down[own] @ x[row])
