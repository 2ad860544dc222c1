"""Whole models through `LLM`."""

import contextlib
from dataclasses import replace

import pytest
import torch

from core import LLM, SamplingParams
from core.testing import tiny_model
from core_plugin_neuron import worker
from core_plugin_neuron.capabilities import capabilities
from tests.executor.families import check_family, selected
from tests.pooling.cases import check_backend

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
PROMPTS = [list(range(5, 175)), [9, 4, 7], [11]]


def tokens(outputs):
    return [list(output.outputs[0].token_ids) for output in outputs]


def by_transformers(model):
    sequences = [list(prompt) for prompt in PROMPTS]
    with torch.no_grad():
        for sequence in sequences:
            for _ in range(GREEDY.max_tokens):
                sequence.append(int(model(torch.tensor([sequence])).logits[0, -1].argmax()))
    return [sequence[-GREEDY.max_tokens :] for sequence in sequences]


def test_smollm2_gives_the_cpu_plugins_tokens_and_compiles_nothing_after_warm_up(
    graphs, metrics, monkeypatch
):
    story = "Once upon a time, in a small village by the sea, there lived a fisherman. " * 3
    prompts = ["The capital of France is", story, "A B C D E F G H"] * 2
    seeded = [SamplingParams(seed=seed, top_p=0.9, max_tokens=6) for seed in (1, 2, 3)]
    params = [GREEDY] * 3 + seeded
    options = {"dtype": "float32", "max_model_len": 64, "max_num_seqs": 8}
    with contextlib.closing(LLM(SMOLLM2, device="cpu", **options)) as llm:
        expected = tokens(llm.generate(prompts, params))

    monkeypatch.setenv("CORE_NEURON_BATCH_BUCKETS", "8")
    monkeypatch.setenv("NEURON_CONTEXT_LENGTH_BUCKETS", "64")
    monkeypatch.setenv("NEURON_TOKEN_GEN_BUCKETS", "64")
    unscored = replace(capabilities(), max_scored_rows=1)
    monkeypatch.setattr(worker, "capabilities", lambda description: unscored)
    metrics.clear_all()
    with contextlib.closing(
        LLM(SMOLLM2, device="neuron", num_gpu_blocks_override=24, **options)
    ) as llm:
        aliased = [count for _, count in metrics.metric_data("InputOutputAliasCount")[2]]
        # K and V of each layer, in each shape: the first four, any other four, and the last two.
        assert (aliased.count(2 * 4), aliased.count(2 * 2), len(graphs)) == (4, 2, 6)
        metrics.clear_all()
        outputs = llm.generate(prompts, params)

    assert tokens(outputs) == expected
    assert outputs[0].outputs[0].text.startswith(" Paris")
    assert outputs[4].num_cached_tokens == 32
    assert metrics.metric_data("ExecuteTime")[0] > 6
    assert metrics.metric_data("CompileTime") is None
    assert metrics.counter_value("UncachedCompile") is None


@pytest.mark.parametrize("family", ["gemma2", "qwen3_moe"])
def test_other_families_match_transformers(family, graphs, tmp_path, monkeypatch):
    """With one row, experts take another path than with many."""
    monkeypatch.setenv("CORE_NEURON_BATCH_BUCKETS", "1")
    expected = by_transformers(tiny_model(family, tmp_path))
    options = {"max_num_batched_tokens": 128, "num_gpu_blocks_override": 16}
    with contextlib.closing(
        LLM(tmp_path, device="neuron", skip_tokenizer_init=True, **options)
    ) as llm:
        assert tokens(llm.generate(PROMPTS, GREEDY)) == expected
    assert len(graphs) == 3


@pytest.mark.parametrize("family", selected("gemma4_text"))
def test_a_family_with_newer_ops_matches_transformers(family, two_shapes, graphs, tmp_path):
    check_family(family, tmp_path, "neuron")
    assert 2 <= len(graphs) <= 6  # Two shapes, each of up to three runs of layers.


def test_odd_buckets_serve_scored_prompts_prefix_hits_and_preemption(graphs, tmp_path, monkeypatch):
    """The prompts' buckets end short of the context, and no size is a whole number of blocks."""
    monkeypatch.setenv("NEURON_CONTEXT_LENGTH_BUCKETS", "21")
    monkeypatch.setenv("NEURON_TOKEN_GEN_BUCKETS", "1000, 75")
    monkeypatch.setenv("CORE_NEURON_BATCH_BUCKETS", "3")
    model = tiny_model("llama", tmp_path, num_hidden_layers=1)
    prompts = [[*range(5, 45), last] for last in (50, 51, 52)]
    params = SamplingParams(temperature=0, max_tokens=30, ignore_eos=True)
    options = {"max_model_len": 72, "block_size": 16, "num_gpu_blocks_override": 6}
    with contextlib.closing(
        LLM(tmp_path, device="neuron", skip_tokenizer_init=True, **options)
    ) as llm:
        warm = len(graphs)
        [scored] = llm.generate(prompts[:1], SamplingParams(max_tokens=1, prompt_logprobs=0))
        outputs = llm.generate(prompts, params)  # They grow to 11 blocks.
    assert len(graphs) == warm
    assert [output.num_cached_tokens for output in outputs] == [32] * 3
    with torch.no_grad():
        for prompt, made in zip(prompts, tokens(outputs), strict=True):
            assert made == model(torch.tensor([prompt + made])).logits[0, 40:-1].argmax(-1).tolist()
        expected = model(torch.tensor(prompts[:1])).logits[0].log_softmax(-1)
    for at, token in enumerate(prompts[0][1:]):
        found = scored.prompt_logprobs[at + 1][token].logprob
        assert found == pytest.approx(float(expected[at, token]), abs=1e-4)


def test_pooling_models_match_transformers(two_shapes, tmp_path):
    check_backend(tmp_path, "neuron", max_num_seqs=2)
