"""logprobs_mode, load_format, rope overrides and cache_salt."""

import numpy as np
import pytest
import torch
import transformers

from core import LLM, SamplingParams
from core.config import EngineConfig
from core.loader.model_info import load_model_info
from core.testing.models import tiny_model
from tests.api.cases import complete, greedy

PROMPT = [5, 9, 77, 5]
MODES = ["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"]


@pytest.fixture(scope="module")
def oracle(tiny_folder):
    return transformers.AutoModelForCausalLM.from_pretrained(tiny_folder).eval()


@pytest.mark.parametrize("mode", MODES)
def test_logprobs_mode_against_transformers(mode, tiny_folder, tiny, oracle):
    t = transformers
    penalty = t.RepetitionPenaltyLogitsProcessor(1.5)
    cases = [
        ({"temperature": 0, "repetition_penalty": 1.5}, [penalty]),
        ({"temperature": 0.01}, [t.TemperatureLogitsWarper(0.01)]),
        (
            {"temperature": 0.01, "top_k": 50},
            [t.TemperatureLogitsWarper(0.01), t.TopKLogitsWarper(50)],
        ),
        (
            {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.5},
            [
                penalty,
                t.TemperatureLogitsWarper(0.7),
                t.TopKLogitsWarper(20),
                t.TopPLogitsWarper(0.8),
            ],
        ),
        ({"min_p": 0.2}, [t.MinPLogitsWarper(0.2)]),
        (
            {"allowed_token_ids": [8, 9]},
            [lambda _, x: x + torch.tensor([0.0 if i in (8, 9) else -np.inf for i in range(333)])],
        ),
    ]
    common = {"max_tokens": 3, "seed": 1, "ignore_eos": True, "logprobs": -1, "prompt_logprobs": 1}
    params = [SamplingParams(**common, **settings) for settings, _ in cases]
    llm = LLM(tiny_folder, device="cpu", max_logprobs=-1, logprobs_mode=mode)
    results, usual = (each.generate([PROMPT] * len(cases), params) for each in (llm, tiny))
    for result, plain, (_, processors) in zip(results, usual, cases, strict=True):
        output = result.outputs[0]
        assert output.token_ids == plain.outputs[0].token_ids
        values = oracle(torch.tensor([PROMPT])).logits[0].detach()
        values = values.log_softmax(-1) if mode.endswith("logprobs") else values
        for position, entries in enumerate(result.prompt_logprobs[1:]):
            for token, entry in entries.items():
                assert entry.logprob == pytest.approx(values[position, token].item(), abs=2e-3)
        for step, entries in enumerate(output.logprobs):
            tokens = torch.tensor([PROMPT + output.token_ids[:step]])
            values = oracle(tokens).logits[:, -1].detach()
            for processor in processors if mode.startswith("processed") else ():
                values = processor(tokens, values)
            expected = (values.log_softmax(-1) if mode.endswith("logprobs") else values)[0]
            found = [entries[token].logprob for token in range(333)]
            np.testing.assert_allclose(found, expected, atol=2e-3)
            by_rank = [e.logprob for e in sorted(entries.values(), key=lambda e: e.rank)]
            assert by_rank == sorted(found, reverse=True)
        assert np.isfinite(output.cumulative_logprob)


@pytest.mark.parametrize(
    ("family", "dtype", "tied"),
    [("llama", "bfloat16", False), ("gpt2", "float32", True), ("opt", "float16", True)],
)
def test_dummy_weights_need_no_file(family, dtype, tied, tmp_path):
    model = tiny_model(family, tmp_path, tie_word_embeddings=tied)
    model.to(getattr(torch, dtype)).save_pretrained(tmp_path)
    real = load_model_info(EngineConfig(model=tmp_path)).graph
    (tmp_path / "model.safetensors").unlink()
    dummy = load_model_info(EngineConfig(model=tmp_path, load_format="dummy")).graph
    assert [(w.shape, w.dtype) for w in dummy.weights] == [(w.shape, w.dtype) for w in real.weights]
    first, second = (
        complete(LLM(tmp_path, device="cpu", load_format="dummy"), PROMPT, logprobs=5)
        for _ in range(2)
    )
    values = [entry.logprob for entry in first.logprobs[0].values()]
    assert first == second and np.isfinite(values).all() and len(set(values)) == 5


@pytest.mark.parametrize(
    "option", [{"rope_theta": 77.0}, {"rope_scaling": {"type": "linear", "factor": 4.0}}], ids=str
)
def test_rope_overrides_take_effect(option, tiny_folder, tiny):
    overridden = LLM(tiny_folder, device="cpu", hf_overrides=option)
    assert complete(overridden, PROMPT, logprobs=1) != complete(tiny, PROMPT, logprobs=1)


def test_only_prompts_with_the_same_salt_share_the_cache(tiny):
    tiny.reset_prefix_cache()
    prompts = [
        {"prompt_token_ids": list(range(200)), "cache_salt": salt}
        for salt in (None, "a", "b", "a", None)
    ]
    results = [tiny.generate(prompt, greedy())[0] for prompt in prompts]
    assert [bool(result.num_cached_tokens) for result in results] == [0, 0, 0, 1, 1]
    assert all(result.outputs == results[0].outputs for result in results)
    for salt in "", 7:
        with pytest.raises(ValueError, match="cache_salt"):
            tiny.generate(prompts[0] | {"cache_salt": salt})
