"""Bad input raises a `ValueError` that names it, before any work."""

import functools
import math

import pytest

from core import LLM, SamplingParams
from core.sampling_params import StructuredOutputsParams
from tests.api.cases import assert_idle, complete, greedy


@pytest.mark.parametrize(
    "settings",
    [
        *({"temperature": value} for value in (math.nan, math.inf, -1, 2.1, "warm")),
        *({"top_p": value} for value in (0, 1.1, math.nan)),
        *({"top_k": value} for value in (-2, 1.5)),
        *({"logit_bias": {1: value}} for value in (math.nan, math.inf)),
        {"min_p": 1.1},
        {"n": 0},
        {"n": 2, "temperature": 0},
        {"max_tokens": 0},
        {"min_tokens": 17},
        {"presence_penalty": 2.1},
        {"frequency_penalty": -2.1},
        {"repetition_penalty": 0},
        {"stop": ["a", ""]},
        {"stop": "a", "detokenize": False},
        {"allowed_token_ids": []},
        {"logprobs": -2},
        {"truncate_prompt_tokens": 0},
        {"temprature": 1},
    ],
    ids=str,
)
def test_sampling_params(settings):
    with pytest.raises(ValueError, match=f"^SamplingParams: .*{next(iter(settings))}") as caught:
        SamplingParams(**settings)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cpuu"}, "'cpuu'.*did you mean 'cpu'"),
        ({"max_model_length": 5}, "unknown argument.*did you mean 'max_model_len'"),
        ({"dtype": "int8"}, "dtype='int8'.*bfloat16"),
        ({"max_model_len": 1025}, "1025 is beyond the model's context of 1024"),
        ({"max_num_seqs": 0}, "max_num_seqs=0"),
        ({"gpu_memory_utilization": 90}, "gpu_memory_utilization=90"),
        ({"quantization": "awq"}, "'awq' is for a checkpoint that is stored so"),
        ({"quantization": "bitsandbytes"}, "quantization.*'int8', 'int4'"),
        ({"enable_prompt_embeds": True}, "enable_prompt_embeds=True is not supported"),
        ({"enable_lora": True, "max_loras": 0}, "max_loras=0"),
        ({"generation_config": "nowhere"}, "generation_config='nowhere'"),
        ({"tokenizer": "./nowhere"}, "nowhere does not exist"),
    ],
    ids=str,
)
def test_llm_options(options, message, tiny_folder):
    with pytest.raises(ValueError, match=message):
        LLM(tiny_folder, **{"device": "cpu"} | options)


@pytest.mark.parametrize(
    ("make", "names"),
    [
        (
            functools.partial(LLM, "./absent"),
            """disable_async_output_proc guided_decoding_backend max_context_len_to_capture
            max_long_partial_prefills max_num_partial_prefills max_seq_len_to_capture
            num_scheduler_steps preemption_mode scheduler_delay_factor use_v2_block_manager
            worker_use_ray task rope_scaling rope_theta""",
        ),
        (SamplingParams, "best_of guided_decoding logits_processors use_beam_search"),
        (functools.partial(StructuredOutputsParams, regex="a"), "backend disable_fallback"),
    ],
    ids=["LLM", "SamplingParams", "StructuredOutputsParams"],
)
def test_options_that_vllm_has_removed_are_unknown(make, names):
    for name in names.split():
        with pytest.raises(ValueError, match=f"unknown argument '{name}'"):
            make(**{name: None})


def test_a_model_that_is_not_there(tiny_folder, tmp_path):
    for model, message in [
        (tmp_path / "absent", "does not exist"),
        (tmp_path, "has no config.json"),
        (tiny_folder / "config.json", "is a file"),
        ("", "model=''"),
        (None, "model is missing"),
    ]:
        with pytest.raises(ValueError, match=message):
            LLM(model, device="cpu")


def changed(params, **fields):
    for name, value in fields.items():
        setattr(params, name, value)
    return params


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        ([5] * 8192, greedy(), "Prompt 1: .*length is 8192 .*has 8192 tokens.*max_model_len"),
        ("a" * 3_000_000, greedy(), "3,000,000 characters"),
        ("a\ud800", greedy(), "lone surrogate at index 1"),
        ([2**70], greedy(), "out of range"),
        ([1.5], greedy(), "must be integers"),
        (None, greedy(), "A prompt is a string"),
        (b"bytes", greedy(), "A prompt is a string"),
        ({"prompt": 5}, greedy(), "A prompt is a string"),
        ({"prompt": "a", "prompt_embeds": [1.0]}, greedy(), "'prompt_embeds' is not supported"),
        ({"prompt": "a", "multi_modal_data": {"audio": [0]}}, greedy(), 'takes only "image"'),
        ("a", {"temperature": 0}, "must be core.SamplingParams"),
        ("a", changed(greedy(), temperature=math.nan), "temperature=nan"),
        ("a", greedy(logprobs=21), "logprobs=21.*max_logprobs=20"),
        ("a", greedy(prompt_logprobs=-1), "prompt_logprobs=-1.*max_logprobs=20"),
        ("a", greedy(allowed_token_ids=[2], min_tokens=1), "No token is left"),
    ],
    ids=lambda value: f"{value!a:.30}",
)
def test_one_bad_request_stops_its_call_before_any_step(smol, prompt, params, message, monkeypatch):
    monkeypatch.setattr(smol._engine.runner, "run", None)
    for call in smol.generate, smol.stream:
        with pytest.raises(ValueError, match=message):
            call(["fine", prompt], [greedy(), params])
    assert_idle(smol)


def test_params_and_prompts_must_pair_up(tiny):
    with pytest.raises(ValueError, match="2 prompts but 1 SamplingParams"):
        tiny.generate([[5], [6]], [greedy()])


def test_text_needs_a_tokenizer(tiny):
    for call in (
        lambda: complete(tiny, "Hello"),
        lambda: complete(tiny, [5], stop="a"),
        lambda: tiny.chat([{"role": "user", "content": "Hello"}]),
        tiny.get_tokenizer,
    ):
        with pytest.raises(ValueError, match="tokenizer"):
            call()
