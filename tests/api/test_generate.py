"""The forms of `generate`'s arguments and results, and when it stops."""

import copy
import dataclasses
import pickle

import numpy as np
import pytest

from core import LLM, SamplingParams, TextPrompt, TokensPrompt
from tests.api import cases
from tests.api.cases import ABC, ABC_TEXT, FRANCE, FRANCE_IDS, L_TOKEN, complete, greedy


def test_every_form_of_prompt(smol):
    params = greedy(max_tokens=1)
    texts = [FRANCE, TextPrompt(prompt=FRANCE)]
    ids = [FRANCE_IDS, TokensPrompt(prompt_token_ids=FRANCE_IDS), np.array(FRANCE_IDS)]
    results = [smol.generate(prompt, params)[0] for prompt in texts + ids]
    results += smol.generate(iter(texts + ids), params)
    both = {"prompt": FRANCE, "prompt_token_ids": FRANCE_IDS}
    results += smol.generate(both, params, lora_request=None)
    echoed = [FRANCE, FRANCE, None, None, None] * 2 + [FRANCE]
    assert [result.prompt for result in results] == echoed
    assert len({result.request_id for result in results}) == len(results)
    for result in results:
        assert (result.prompt_token_ids, result.outputs[0].text) == (FRANCE_IDS, " Paris")


def test_no_prompts_give_no_results(tiny):
    assert tiny.generate([]) == list(tiny.stream([])) == []


def test_results_come_in_input_order_with_their_own_params(tiny):
    lengths = [9, 1, 5]
    params = [greedy(max_tokens=length, ignore_eos=True) for length in lengths]
    results = tiny.generate([[5], [6], [7]], params)
    assert [result.prompt_token_ids for result in results] == [[5], [6], [7]]
    assert [len(result.outputs[0].token_ids) for result in results] == lengths


def test_the_fields_of_a_result(smol):
    (result,) = smol.generate(ABC, greedy())
    (output,) = result.outputs
    assert isinstance(result.request_id, str) and result.finished and output.finished()
    assert (output.index, output.text, output.finish_reason) == (0, ABC_TEXT, "length")
    assert output.token_ids == smol.get_tokenizer().encode(ABC_TEXT)
    unset = result.prompt_logprobs, output.logprobs, output.cumulative_logprob, output.stop_reason
    assert unset == (None,) * 4
    *moments, generated = dataclasses.astuple(result.metrics)
    assert all(isinstance(moment, float) for moment in moments)
    assert generated == len(output.token_ids)
    assert pickle.loads(pickle.dumps(result)) == result


def test_num_cached_tokens_and_resetting_the_cache(tiny):
    def cached():
        return tiny.generate([11] * 70, greedy(max_tokens=1))[0].num_cached_tokens

    block = tiny._engine.runner.settings.block_size
    cached()
    assert cached() == 69 // block * block
    assert tiny.reset_prefix_cache() and cached() == 0


@pytest.mark.parametrize(
    ("settings", "text", "count", "reason"),
    [
        ({"stop": "K"}, " I J ", 3, "K"),
        ({"stop": ["J K"], "include_stop_str_in_output": True}, " I J K", 3, "J K"),
        ({"stop": ["I J K L", "K"]}, " I J ", 3, "K"),
        ({"stop": ["J K", "K"]}, " I ", 3, "J K"),
        ({"stop": ["K", "J K"]}, " I J ", 3, "K"),
        ({"stop": ["K", "J "]}, " I ", 3, "J "),
        ({"stop": ["H I", *map(str, range(200)), "L"]}, " I J K ", 4, "L"),
        ({"stop": "K", "max_tokens": 3, "ignore_eos": True}, " I J ", 3, "K"),
        ({"stop_token_ids": [L_TOKEN], "max_tokens": 4, "ignore_eos": True}, " I J K", 4, L_TOKEN),
        ({"stop_token_ids": [L_TOKEN], "include_stop_str_in_output": True}, " I J K L", 4, L_TOKEN),
        ({"stop": "J K!", "max_tokens": 3}, " I J K", 3, None),
    ],
    ids=lambda value: f"{value!s:.50}",
)
def test_stopping(smol, settings, text, count, reason):
    output = complete(smol, ABC, **settings)
    assert (output.text, len(output.token_ids), output.stop_reason) == (text, count, reason)
    assert output.finish_reason == ("length" if reason is None else "stop")
    pieces = [piece.outputs[0] for piece in smol.stream(ABC, greedy(**settings))]
    assert "".join(piece.text for piece in pieces) == text
    assert [piece.finish_reason for piece in pieces] == [None] * (count - 1) + [
        output.finish_reason
    ]


def test_a_stream_withholds_only_what_may_begin_a_stop(smol):
    stream = smol.stream(ABC, greedy(max_tokens=4, stop=["J K!", "a long string"]))
    assert [piece.outputs[0].text for piece in stream] == [" I", " ", "", "J K L"]


@pytest.mark.parametrize("token", [cases.EOS, L_TOKEN])
def test_min_tokens_masks_eos_and_stop_ids(smol, token):
    output = complete(smol, ABC, logit_bias={token: 100}, stop_token_ids=[L_TOKEN], min_tokens=3)
    assert output.token_ids.index(token) == 3 and output.finish_reason == "stop"


def test_special_tokens_are_skipped_unless_asked_for(smol):
    settings = {"allowed_token_ids": [cases.EOS], "ignore_eos": True, "max_tokens": 2}
    assert complete(smol, ABC, **settings).text == ""
    assert complete(smol, ABC, skip_special_tokens=False, **settings).text == "<|im_end|>" * 2


def test_without_detokenizing_there_is_no_text(smol):
    output = complete(smol, FRANCE, max_tokens=1, detokenize=False, logprobs=0)
    assert (output.text, output.token_ids) == ("", [cases.PARIS])
    assert output.logprobs[0][cases.PARIS].decoded_token is None


@pytest.mark.parametrize("max_tokens", [None, 30, 10**30])
def test_output_is_cut_at_the_end_of_the_context(tiny, max_tokens):
    output = complete(tiny, [5] * 1000, max_tokens=max_tokens, ignore_eos=True)
    assert (len(output.token_ids), output.finish_reason) == (24, "length")


def test_a_request_may_use_the_last_slot_of_the_cache(tiny_folder):
    llm = LLM(tiny_folder, device="cpu", block_size=16, num_gpu_blocks_override=2)
    for max_tokens in 3, None:
        assert len(complete(llm, [5] * 30, max_tokens=max_tokens, ignore_eos=True).token_ids) == 3
    with pytest.raises(ValueError, match="need 33 slots"):
        complete(llm, [5] * 30, max_tokens=4)


@pytest.mark.parametrize(("keep", "kept"), [(3, 3), (-1, 1014)])
def test_truncation_keeps_the_end(tiny, keep, kept):
    prompt = [index % 333 for index in range(2000)]
    (result,) = tiny.generate(prompt, greedy(truncate_prompt_tokens=keep))
    assert result.prompt_token_ids == prompt[-kept:]


def test_params_can_be_changed_in_any_order_and_copied(smol):
    params = SamplingParams()
    params.min_tokens = 20
    params.max_tokens, params.min_tokens, params.temperature, params.stop = None, 0, 0, "K"
    for each in params, params.clone(), copy.copy(params), pickle.loads(pickle.dumps(params)):
        assert smol.generate(ABC, each)[0].outputs[0].text == " I J "


def test_changing_params_does_not_reach_a_request_in_flight(smol):
    params = greedy(max_tokens=3, stop=["Z"])
    stream = smol.stream(ABC, params)
    params.stop.append("J")
    assert "".join(piece.outputs[0].text for piece in stream) == " I J K"
