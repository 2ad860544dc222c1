"""A setting takes effect, or is refused by name."""

import pytest
from safetensors.numpy import load_file, save_file

from core import LLM, SamplingParams


def default_params(folder, **options):
    return LLM(folder, device="cpu", **options).get_default_sampling_params()


def test_do_sample_false_means_greedy(tiny_folder, edited):
    folder = edited(tiny_folder, generation_config={"do_sample": False, "temperature": 0.7})
    assert default_params(folder).temperature == 0
    assert (
        default_params(folder, override_generation_config={"temperature": 0.5}).temperature == 0.5
    )
    assert default_params(folder, override_generation_config={"do_sample": True}).temperature == 0.7
    assert (
        default_params(tiny_folder, override_generation_config={"do_sample": False}).temperature
        == 0
    )
    with pytest.raises(ValueError, match="'top_p', which would do nothing while do_sample"):
        default_params(folder, override_generation_config={"top_p": 0.5})


def test_tokens_that_the_model_suppresses(tiny_folder, edited):
    folder = edited(tiny_folder, generation_config={"suppress_tokens": list(range(332))})
    assert set(LLM(folder, device="cpu").generate([5])[0].outputs[0].token_ids) == {332}


def test_a_tied_head_that_differs_in_one_row_is_used(tiny_folder, edited):
    folder = edited(tiny_folder, config={"tie_word_embeddings": True})
    state = load_file(tiny_folder / "model.safetensors")
    state["lm_head.weight"] = state["model.embed_tokens.weight"].copy()
    state["lm_head.weight"][150] *= 1000
    state["lm_head.weight"][151] = -state["lm_head.weight"][150]
    save_file(state, folder / "model.safetensors")
    [result] = LLM(folder, device="cpu").generate([5], SamplingParams(temperature=0))
    assert set(result.outputs[0].token_ids) <= {150, 151}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"override_generation_config": {"max_tokens": 3}}, "did you mean 'max_new_tokens'"),
        ({"override_generation_config": {"stop": "a"}}, "'stop'.*which would do nothing"),
        ({"override_generation_config": {"temperature": -1}}, "override_generation_config is un"),
        ({"hf_overrides": {"rope_thetta": 5.0}}, "did you mean 'rope_theta'"),
        ({"hf_overrides": {"sliding_window": 8}}, "'sliding_window' to 8, which would do nothing"),
        ({"hf_overrides": {"architectures": ["Other"]}}, "'architectures'"),
        ({"hf_overrides": {"text_config": {"rope_theta": 5.0}}}, "'text_config'"),
        ({"structured_outputs_config": {"reasoning_parser": "qwen3"}}, "reasoning_parser"),
    ],
)
def test_an_override_that_would_do_nothing_is_refused(tiny_folder, options, cause):
    with pytest.raises(ValueError, match=cause):
        LLM(tiny_folder, device="cpu", **options)


def test_an_override_may_restate_what_holds_and_may_add_an_eos_token(tiny_folder):
    overrides = {"architectures": ["LlamaForCausalLM"], "hidden_size": 96, "eos_token_id": 7}
    llm = LLM(tiny_folder, device="cpu", hf_overrides=overrides)
    [result] = llm.generate([5], SamplingParams(allowed_token_ids=[7]))
    assert (result.outputs[0].token_ids, result.outputs[0].finish_reason) == ([7], "stop")


def test_vllms_harmless_options_are_taken(tiny, tiny_folder):
    llm = LLM(
        tiny_folder,
        device="cpu",
        tokenizer_mode="hf",
        max_model_len=-1,
        language_model_only=True,
        structured_outputs_config={"backend": "xgrammar", "reasoning_parser": ""},
        speculative_config={"method": "ngram", "max_model_len": 100},
    )
    params = SamplingParams(seed=1, flat_logprobs=False)
    assert llm.generate([5], params, priority=0)[0].outputs == tiny.generate([5], params)[0].outputs
    with pytest.raises(ValueError, match="priority=1 is not supported"):
        llm.generate([5], priority=1)
    with pytest.raises(ValueError, match="seed"):
        SamplingParams(seed=2**64)


@pytest.mark.parametrize("caching", [True, False])
def test_the_choices_of_a_request_share_one_prefill(tiny, tiny_folder, caching, monkeypatch):
    options = {"block_size": 16, "max_num_batched_tokens": 64, "enable_prefix_caching": caching}
    llm, prompt, computed = LLM(tiny_folder, device="cpu", **options), list(range(3, 164)), []
    run = llm._engine.runner.run
    monkeypatch.setattr(
        llm._engine.runner, "run", lambda plan: computed.append(len(plan.batch.tokens)) or run(plan)
    )
    outputs = llm.generate(prompt, SamplingParams(n=8, seed=5, max_tokens=1, logprobs=1))[0].outputs
    assert sum(computed) == 160 + 8
    for index, output in enumerate(outputs):
        params = SamplingParams(seed=5 + index, max_tokens=1, logprobs=1)
        assert output.logprobs == tiny.generate(prompt, params)[0].outputs[0].logprobs
    assert llm.generate(prompt, SamplingParams(n=2))[0].num_cached_tokens == 160 * caching
