"""Each sampling setting reaches the sampler, and logprobs have vLLM's form."""

from collections import Counter

import numpy as np
import pytest
from transformers import AutoModelForCausalLM

from core import LLM, SamplingParams
from tests.api.cases import ABC, FRANCE, PARIS, THE, assert_france, complete, greedy
from tests.models.oracle import logprobs_of

PROMPT = [5, 6, 7, 8]


@pytest.fixture(scope="module")
def reference(tiny_folder):
    return AutoModelForCausalLM.from_pretrained(tiny_folder).eval()


def test_defaults():
    assert (
        vars(SamplingParams()).items()
        >= {
            "n": 1, "temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "seed": None,
            "max_tokens": 16, "min_tokens": 0, "presence_penalty": 0, "frequency_penalty": 0,
            "repetition_penalty": 1, "ignore_eos": False, "include_stop_str_in_output": False,
            "skip_special_tokens": True, "detokenize": True,
        }.items()
    )  # fmt: skip


def test_values_that_mean_something_else():
    assert SamplingParams(temperature=1e-5).temperature == 0.01
    harmless = {"seed": -1, "n": None, "stop": None, "temperature": None}
    assert SamplingParams(**harmless) == SamplingParams()


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.4, "top_k": -1},
        {"top_k": 4},
        {"temperature": 0.5, "top_p": 0.4},
        {"temperature": 2, "min_p": 0.6},
        {"temperature": 0.7, "min_p": 0.05, "top_k": 12, "top_p": 0.7},
    ],
    ids=str,
)
def test_samples_follow_the_filtered_distribution(tiny, reference, settings):
    params = SamplingParams(n=2000, seed=0, max_tokens=1, **settings)
    weights = np.exp(logprobs_of(reference, PROMPT)[-1].astype(float) / params.temperature)
    order = np.argsort(-weights)
    weights[weights < params.min_p * weights.max()] = 0
    weights[order[params.top_k if params.top_k > 0 else 333 :]] = 0
    before = np.cumsum(weights[order]) - weights[order]
    weights[order[before >= params.top_p * weights.sum()]] = 0
    expected = params.n * weights / weights.sum()

    drawn = [output.token_ids[0] for output in tiny.generate(PROMPT, params)[0].outputs]
    counts = np.bincount(drawn, minlength=333)
    assert not counts[expected == 0].any()
    assert (abs(counts - expected) <= 5 * np.sqrt(expected) + 3).all()


@pytest.mark.parametrize(
    ("name", "value"), [("presence", 1.5), ("presence", -2), ("frequency", -2), ("frequency", 0.3)]
)
def test_penalties_count_output_tokens_only(tiny, reference, name, value):
    allowed = [*PROMPT, 9, 10, 11, 12]
    settings = {f"{name}_penalty": value, "logit_bias": {9: 0.5}, "allowed_token_ids": allowed}
    tokens = complete(tiny, PROMPT, max_tokens=30, **settings).token_ids
    for step, row in enumerate(logprobs_of(reference, PROMPT + tokens[:-1], len(PROMPT) - 1)):
        row[9] += 0.5
        for token, count in Counter(tokens[:step]).items():
            row[token] -= value * (count if name == "frequency" else 1)
        assert tokens[step] == max(allowed, key=row.__getitem__)


def test_choice_i_uses_seed_plus_i(tiny):
    (result,) = tiny.generate(PROMPT, SamplingParams(n=3, seed=40))
    assert [output.index for output in result.outputs] == [0, 1, 2]
    choices = [output.token_ids for output in result.outputs]
    for seed, tokens in enumerate(choices, 40):
        assert tiny.generate(PROMPT, SamplingParams(seed=seed))[0].outputs[0].token_ids == tokens
    assert len(set(map(tuple, choices))) == 3


def test_unseeded_requests_differ_but_follow_the_llms_seed(tiny_folder):
    def samples(seed):
        results = LLM(tiny_folder, device="cpu", seed=seed).generate([PROMPT] * 2)
        return [result.outputs[0].token_ids for result in results]

    first = samples(0)
    assert first[0] != first[1] and first == samples(0) != samples(1)


def test_bad_words_ban_only_their_last_token(smol):
    assert complete(smol, FRANCE, max_tokens=1, bad_words=["Paris"]).token_ids == [THE]
    text = complete(smol, ABC, max_tokens=3, bad_words=["J K"]).text
    assert text.startswith(" I J") and text != " I J K"


def test_logprobs_are_raw(smol):
    assert_france(smol, temperature=0.3, top_p=0.5, repetition_penalty=2, logit_bias={THE: 3})


def test_the_chosen_token_comes_first_with_its_rank_and_text(smol):
    output = complete(smol, FRANCE, max_tokens=1, logprobs=1, allowed_token_ids=[THE])
    found = [(token, e.rank, e.decoded_token) for token, e in output.logprobs[0].items()]
    assert found == [(THE, 2, " the"), (PARIS, 1, " Paris")]


@pytest.mark.parametrize(("wanted", "top"), [(0, 0), (3, 3), (-1, 333), (1000, 333)])
def test_how_many_logprobs(tiny, wanted, top):
    params = greedy(temperature=1, seed=0, logprobs=wanted, prompt_logprobs=wanted)
    (result,) = tiny.generate(PROMPT, params)
    (output,) = result.outputs
    positions = result.prompt_logprobs[1:] + output.logprobs
    for token, entries in zip(PROMPT[1:] + output.token_ids, positions, strict=True):
        ranks = sorted(entry.rank for entry in entries.values())
        assert ranks == sorted({entries[token].rank, *range(1, top + 1)})
    chosen = [next(iter(entries.values())).logprob for entries in output.logprobs]
    assert output.cumulative_logprob == pytest.approx(sum(chosen))


def test_a_prompt_of_one_token_has_nothing_to_score(tiny):
    assert tiny.generate([5], greedy(prompt_logprobs=1))[0].prompt_logprobs == [None]
