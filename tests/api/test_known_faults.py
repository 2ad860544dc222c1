"""Faults that users reported in other engines. Those of a whole process are in test_process.py."""

import dataclasses
import json
import math

import pytest
import tokenizers
import torch
from safetensors.torch import load_file, save_file

from core import LLM, BackendError, SamplingParams
from tests.api import cases
from tests.api.cases import ABC, ABC_TEXT, assert_chat, assert_france, complete, greedy


def streamed(llm, prompt, **settings):
    return [piece.outputs[0] for piece in llm.stream(prompt, greedy(**settings))]


def test_a_character_split_across_tokens_is_not_mangled(smol):
    assert complete(smol, cases.PIZZA * 4, max_tokens=6).text == "🍕🍕"
    chunks = [chunk.text for chunk in streamed(smol, cases.PIZZA * 4, max_tokens=6)]
    assert chunks == ["", "", "🍕"] * 2


def test_the_start_of_a_stop_string_is_not_streamed(smol):
    chunks = streamed(smol, ABC, stop=["K L M"])
    assert "".join(chunk.text for chunk in chunks) == " I J "
    assert (chunks[-1].finish_reason, chunks[-1].stop_reason) == ("stop", "K L M")
    assert sum(len(chunk.token_ids) for chunk in chunks) == 5


def test_a_stop_string_does_not_end_generation_before_min_tokens(smol):
    output = complete(smol, ABC, stop=["J", "N"], min_tokens=4)
    assert (output.text, output.stop_reason) == (" I J K L M ", "N")


def test_extra_eos_tokens_end_generation_unless_eos_is_ignored(smol_folder, edited):
    folder = edited(smol_folder, generation_config={"eos_token_id": [2, cases.L_TOKEN]})
    llm = LLM(folder, device="cpu")
    output = complete(llm, ABC)
    assert (output.text, output.finish_reason, output.stop_reason) == (" I J K", "stop", 450)
    output = complete(llm, ABC, ignore_eos=True)
    assert (output.text, output.finish_reason) == (ABC_TEXT, "length")


def test_top_k_does_not_put_infinities_in_logprobs(smol):
    result = assert_france(smol, temperature=1, top_k=1)
    json.dumps(dataclasses.asdict(result), allow_nan=False)


def test_a_prefix_cache_hit_does_not_spoil_prompt_logprobs(tiny, tiny_folder):
    prompt, scoring = list(range(100, 300)), greedy(max_tokens=1, prompt_logprobs=1)
    uncached = LLM(tiny_folder, device="cpu", enable_prefix_caching=False)
    expected = uncached.generate(prompt, scoring)[0].prompt_logprobs
    assert len(expected) == 200
    complete(tiny, prompt, max_tokens=1)
    assert tiny.generate(prompt, greedy(max_tokens=1))[0].num_cached_tokens
    for _ in range(2):
        assert tiny.generate(prompt, scoring)[0].prompt_logprobs == expected


@pytest.mark.parametrize(("penalty", "text"), [(1, " cat" * 6), (1.5, " dog\nThe sentence is a")])
def test_repetition_penalty_has_an_effect(smol, penalty, text):
    assert complete(smol, "cat cat cat cat", max_tokens=6, repetition_penalty=penalty).text == text


def test_huge_top_k_and_mixed_sampling_share_a_batch(smol):
    sampled = [greedy(temperature=1, top_k=k) for k in (9999999, 5)]
    results = smol.generate([ABC] * 3, [greedy(), *sampled])
    assert all(result.finished for result in results)
    assert results[0].outputs[0].text == ABC_TEXT


def test_chat_does_not_add_a_second_bos(smol_folder, edited):
    # Only the generic class is sure to keep the file's post-processor in every transformers.
    folder = edited(smol_folder, tokenizer_config={"tokenizer_class": "PreTrainedTokenizerFast"})
    path = str(folder / "tokenizer.json")
    tokenizer = tokenizers.Tokenizer.from_file(path)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<|im_start|> $A", special_tokens=[("<|im_start|>", 1)]
    )
    tokenizer.save(path)
    llm = LLM(folder, device="cpu")
    assert assert_chat(llm).prompt_token_ids[:2] == [1, 9690]
    (result,) = llm.generate(cases.FRANCE, greedy(max_tokens=1))
    assert result.prompt_token_ids == [1, *cases.FRANCE_IDS]


def test_a_model_saved_by_transformers_5_keeps_its_rope_base_and_template(smol_folder, edited):
    folder = edited(smol_folder)
    config = json.loads((folder / "config.json").read_text())
    del config["rope_scaling"]
    config["rope_parameters"] = {"rope_theta": config.pop("rope_theta"), "rope_type": "default"}
    config["dtype"] = config.pop("torch_dtype")
    (folder / "config.json").write_text(json.dumps(config))
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "chat_template.jinja").write_text(config.pop("chat_template"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    llm = LLM(folder, device="cpu", dtype="float32")
    assert_france(llm)
    assert_chat(llm)


def test_a_missing_output_head_is_not_left_random(smol, smol_folder, edited):
    assert_france(smol)
    with pytest.raises(ValueError, match=r"no tensor lm_head\.weight"):
        LLM(edited(smol_folder, config={"tie_word_embeddings": False}), device="cpu")


@pytest.mark.parametrize("calls", [[], None])
def test_empty_tool_calls_do_not_reach_the_template(smol, calls):
    template = "{% for m in messages %}{{ 'call' if 'tool_calls' in m else m.content }}{% endfor %}"
    messages = [{"role": "assistant", "content": "Hello", "tool_calls": calls}]
    (result,) = smol.chat(messages, greedy(max_tokens=1), chat_template=template)
    assert result.prompt == "Hello"


def test_content_given_as_parts_is_not_lost(smol):
    assert_chat(smol, [{"role": "user", "content": [{"type": "text", "text": cases.QUESTION}]}])


def test_structured_output_is_not_silently_ignored(smol):
    with pytest.raises(ValueError, match="guided_choice"):
        SamplingParams(guided_choice=["yes", "no"])
    params = SamplingParams(temperature=0, structured_outputs={"choice": ["yes", "no"]})
    [result] = smol.chat([{"role": "user", "content": cases.QUESTION}], params)
    assert result.outputs[0].text in ("yes", "no")


def test_a_prompt_that_fills_the_context_can_be_scored(tiny_folder):
    llm, params = (
        LLM(tiny_folder, device="cpu", max_model_len=64),
        greedy(max_tokens=1, prompt_logprobs=1),
    )
    for length in 63, 64:
        (result,) = llm.generate([5] * length, params)
        assert (len(result.prompt_logprobs), len(result.outputs[0].token_ids)) == (length, 1)
    with pytest.raises(ValueError, match=r"length is 64 .*65 tokens.*max_model_len"):
        llm.generate([5] * 65, params)


def test_a_request_too_big_for_the_cache_does_not_block_others(smol_folder):
    llm = LLM(
        smol_folder, device="cpu", block_size=16, num_gpu_blocks_override=4, max_model_len=512
    )
    with pytest.raises(ValueError, match=r"100 tokens.*KV cache has 64"):
        llm.generate([5] * 100, greedy())
    assert complete(llm, ABC).text == ABC_TEXT


def test_an_id_out_of_the_vocabulary_does_not_kill_the_engine(smol):
    bystander = smol.stream(ABC, greedy())
    text = next(bystander).outputs[0].text
    for token in 49152, -1:
        for prompt, settings in [
            ([5, token], {}),
            (ABC, {"logit_bias": {token: 1}}),
            (ABC, {"allowed_token_ids": [token]}),
            (ABC, {"stop_token_ids": [token], "min_tokens": 2}),
        ]:
            with pytest.raises(ValueError, match=f"Token id {token} in .* 0 to 49151"):
                complete(smol, prompt, **settings)
    assert text + "".join(piece.outputs[0].text for piece in bystander) == ABC_TEXT


@pytest.mark.parametrize("prompts", ["", {"prompt_token_ids": []}, [[]], ["a", ""]], ids=repr)
def test_an_empty_prompt_does_not_kill_the_engine(smol, prompts):
    with pytest.raises(ValueError, match="prompt is empty"):
        smol.generate(prompts)
    assert complete(smol, ABC, max_tokens=1).text == " I"


@pytest.fixture
def nan_at_zero(tiny_folder, edited):
    """A model whose token 0 was never trained."""
    path = edited(tiny_folder) / "model.safetensors"
    state = {name: tensor.clone() for name, tensor in load_file(path).items()}
    state["model.embed_tokens.weight"][0] = torch.nan
    save_file(state, path)
    return path.parent


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_nan_in_unused_cache_slots_does_not_pass_the_mask(dtype, nan_at_zero):
    llm = LLM(
        nan_at_zero,
        device="cpu",
        dtype=dtype,
        block_size=32,
        num_gpu_blocks_override=4,
        enable_prefix_caching=False,
    )
    prompts, params = [[5], list(range(9, 44))], greedy(logprobs=5, logit_bias={0: -math.inf})
    expected = [result.outputs for result in llm.generate(prompts, params)]
    with pytest.raises(BackendError, match="NaN"):
        complete(llm, [0] * 4 * 32, max_tokens=1)  # Writes NaN to every slot of every layer.
    assert [result.outputs for result in llm.generate(prompts, params)] == expected


@pytest.mark.parametrize("n", [1, 2])
def test_a_request_that_ends_in_nan_does_not_spoil_its_prefix(nan_at_zero, n):
    llm = LLM(nan_at_zero, device="cpu", block_size=16)
    params = SamplingParams(n=n, seed=1, max_tokens=4, logit_bias={0: -math.inf})
    prefix = list(range(16, 32))
    expected = llm.generate([[*prefix, 5]], params)[0].outputs
    for rest in range(8):  # With some, a tile of rows lies across the end of the block.
        llm.reset_prefix_cache()
        with pytest.raises(BackendError, match="NaN"):
            llm.generate([[*prefix, 0, *[5] * rest]], params)
        assert llm.generate([[*prefix, 5]], params)[0].outputs == expected
