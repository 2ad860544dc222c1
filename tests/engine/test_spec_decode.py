"""Speculative decoding saves steps and changes no answer. See also test_same_answer."""

import random
from array import array
from unittest.mock import Mock

import pytest

from core import LLM, SamplingParams
from core.engine.spec_decode.ngram import NgramProposer
from core.plugin import host_memory
from core.testing.models import tiny_model
from tests.api.cases import assert_idle, complete

NGRAM = {"method": "ngram"}


def drafted(llm):
    return llm._engine.speculator.drafted, llm._engine.speculator.accepted


@pytest.mark.parametrize("settings", [{}, {"temperature": 1, "top_p": 0.9, "seed": 3}])
def test_a_model_that_drafts_for_itself_is_always_right(tiny_folder, tiny, settings):
    wanted = {"model": tiny_folder, "num_speculative_tokens": 3}
    llm = LLM(tiny_folder, device="cpu", speculative_config=wanted, max_num_batched_tokens=16)
    settings = {"max_tokens": 40, "ignore_eos": True, "logprobs": 2, **settings}
    for _ in range(2):  # The second time, both caches have the prefix.
        prompt = list(range(3, 73))
        assert complete(llm, prompt, **settings) == complete(tiny, prompt, **settings)
    assert drafted(llm) == (58, 58)  # After the first token, 39 come in steps of four.
    assert_idle(llm)


def test_a_step_with_no_room_for_drafts_leaves_no_hole_in_the_drafts_cache(tiny_folder):
    limits = {"max_num_seqs": 2, "max_num_batched_tokens": 16}
    llm = LLM(tiny_folder, device="cpu", speculative_config={"model": tiny_folder}, **limits)
    params = [SamplingParams(temperature=0, ignore_eos=True, max_tokens=n) for n in (200, 8, 1)]
    llm.generate([[5, 6], [7, 8], list(range(3, 153))], params)
    made, accepted = drafted(llm)
    assert made == accepted > 100


def test_text_that_is_copied_is_mostly_drafted(smol_folder, smol):
    llm = LLM(smol_folder, device="cpu", dtype="float32", speculative_config=NGRAM)
    line = "The quick brown fox jumps over the lazy dog, and then it runs far into the woods.\n"
    settings = {"max_tokens": 40, "stop": "woods.\nThe quick brown fox jumps over"}
    found = complete(llm, line * 3, **settings)
    assert found == complete(smol, line * 3, **settings) and found.finish_reason == "stop"
    assert drafted(llm)[1] > 0.7 * len(found.token_ids)
    pattern = {"structured_outputs": {"regex": "The quick brown cat[a-z ]*"}}
    assert complete(llm, line * 3, **pattern) == complete(smol, line * 3, **pattern)


@pytest.mark.parametrize(("period", "fewest", "most"), [(2000, 0, 10), (50, 3000, 4000)])
def test_ngram_drafts_only_where_matches_go_on(period, fewest, most):
    rng, lookup, sequence = random.Random(0), NgramProposer(2, 8, 8), Mock(tokens=array("i"))
    counts = []
    for token in (rng.choices(range(20), k=period) * 40)[:2000]:
        sequence.tokens.append(token)
        counts.append(len(lookup.propose([(sequence, 1)], {sequence: 4}).get(sequence, ())))
    assert fewest <= sum(counts[1000:]) <= most


@pytest.mark.parametrize("seed", range(5))
def test_the_search_finds_the_latest_of_the_longest_matches(seed):
    rng, lookup = random.Random(seed), NgramProposer(2, 4, 8)
    for _ in range(200):  # The bytes of these ids also match across the ends of tokens.
        tokens = rng.choices([0, 1, 256, 65536], k=rng.randint(1, 20))
        places = [
            (run, source)
            for run in range(2, 5)
            for source in range(run, len(tokens))
            if tokens[source - run : source] == tokens[-run:]
        ]
        match = lookup._search(array("i", tokens))
        assert (match and (match.run, match.source)) == max(places, default=None)


@pytest.mark.parametrize(
    ("wanted", "message"),
    [
        ({"method": "eagle"}, "'ngram' or 'draft_model'"),
        ({"num_speculative_tokens": 3}, "method is missing"),
        ({"method": "draft_model"}, 'a draft model as "model"'),
        ({**NGRAM, "num_speculative_token": 3}, "did you mean 'num_speculative_tokens'"),
        ({**NGRAM, "prompt_lookup_min": 5, "prompt_lookup_max": 4}, "above prompt_lookup_max"),
    ],
)
def test_a_mistake_is_named_before_anything_loads(wanted, message):
    with pytest.raises(ValueError, match=message):
        LLM("no such model", speculative_config=wanted)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"vocab_size": 100}, "same vocabulary"),
        ({"max_position_embeddings": 64}, "max_model_len=64"),
    ],
)
def test_a_draft_model_that_does_not_fit_is_refused(tiny_folder, tmp_path, config, message):
    tiny_model("llama", tmp_path, **config)
    with pytest.raises(ValueError, match=message):
        LLM(tiny_folder, device="cpu", speculative_config={"model": tmp_path})


def test_a_draft_model_too_large_for_memory_is_refused_before_loading(tiny_folder, edited):
    large = edited(tiny_folder, config={"intermediate_size": 1 << 18})
    options = {"load_format": "dummy", "gpu_memory_utilization": (32 << 20) / host_memory().total}
    with pytest.raises(ValueError, match=r"the weights take \d+.\d MiB in"):
        LLM(tiny_folder, device="cpu", speculative_config={"model": large}, **options)
