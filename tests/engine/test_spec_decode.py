"""Speculative decoding saves steps and changes no answer. See also test_same_answer."""

import random
from array import array
from dataclasses import replace
from unittest.mock import Mock

import pytest

from core import LLM, SamplingParams
from core.config import NO_SPECULATION
from core.engine.spec_decode.matches import Matcher
from core.engine.spec_decode.ngram import NgramProposer
from core.plugin import NO_TOKEN, host_memory
from core.testing.models import tiny_model
from core_plugin_cpu.worker import CpuWorker
from tests.api.cases import assert_idle, complete
from tests.engine.test_same_answer import draft_boldly

NGRAM = {"method": "ngram"}
LOOP = {"allowed_token_ids": [5, 6, 7], "max_tokens": 90, "logprobs": 2}
"""So few tokens that n-grams recur, and go on now as they did and now otherwise."""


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


@pytest.mark.parametrize("named", [False, True])
def test_a_rounded_copy_drafts_for_the_exact_model(tmp_path, named):
    tiny_model("llama", tmp_path, hidden_size=192, intermediate_size=256)
    wanted = {"model": tmp_path if named else None, "quantization": "int4"}
    llm, exact = (LLM(tmp_path, device="cpu", speculative_config=c) for c in (wanted, {}))
    for settings in {}, {"temperature": 1, "seed": 3}:
        settings |= {"max_tokens": 60, "ignore_eos": True, "logprobs": 2}
        assert complete(llm, [3, 4], **settings) == complete(exact, [3, 4], **settings)
    made, accepted = drafted(llm)
    assert made / 3 < accepted < made


@pytest.mark.parametrize(
    ("capabilities", "wanted", "on"),
    [
        ({}, None, True),
        ({}, NO_SPECULATION, False),
        ({}, {**NGRAM, **NO_SPECULATION}, False),
        ({}, {}, False),
        ({"prompt_lookup": False}, None, False),
        ({"prompt_lookup": False}, NGRAM, True),
        ({"batch_invariant": "on_request"}, None, False),
        ({"mixed_batches": False}, None, False),
        ({"overlaps": True}, None, False),
    ],
)
def test_the_device_decides_unless_the_user_does(
    tiny_folder, tiny, monkeypatch, caplog, capabilities, wanted, on
):
    real = CpuWorker.capabilities
    monkeypatch.setattr(CpuWorker, "capabilities", lambda self: replace(real(self), **capabilities))
    llm = LLM(tiny_folder, device="cpu", speculative_config=wanted)
    assert (llm._engine.speculator is not None) == on
    assert llm._engine.runner.settings == tiny._engine.runner.settings
    assert "specul" not in caplog.text


def test_blocks_lent_to_drafts_come_back_after_every_step(tiny_folder, monkeypatch):
    draft_boldly(monkeypatch)
    llm, settings = LLM(tiny_folder, device="cpu", block_size=16), {"temperature": 1, "seed": 1}
    for _ in llm.stream([[5, 6]], SamplingParams(**LOOP, **settings)):
        for sequence in llm._engine.scheduler.running:
            assert len(sequence.blocks.ids) <= -(-len(sequence.tokens) // 16)
    made, accepted = drafted(llm)
    assert 0 < accepted < made
    assert_idle(llm)


def test_a_reply_that_ends_in_accepted_drafts_is_in_the_prefix_cache(tiny_folder, monkeypatch):
    draft_boldly(monkeypatch)
    llm, prompt = LLM(tiny_folder, device="cpu", block_size=16), [5] * 9
    reply = complete(llm, prompt, allowed_token_ids=[5], max_tokens=24).token_ids
    (result,) = llm.generate(prompt + reply, SamplingParams(max_tokens=1))
    assert drafted(llm)[1] and result.num_cached_tokens == 32


def test_a_stopped_clock_fails_no_request(tiny_folder, tiny, monkeypatch):
    draft_boldly(monkeypatch)
    monkeypatch.setattr("time.perf_counter", lambda: 1.0)
    llm = LLM(tiny_folder, device="cpu")
    assert complete(llm, [5, 6], **LOOP) == complete(tiny, [5, 6], **LOOP)
    assert drafted(llm)[0]


def test_the_nan_of_a_draft_token_fails_no_request(tiny_folder, tiny, monkeypatch):
    draft_boldly(monkeypatch)
    llm, spoilt = LLM(tiny_folder, device="cpu"), []
    run = llm._engine.runner.run

    def spoil(plan):
        result = run(plan)
        if len(plan.rows) > 1:
            result.tokens[:] = NO_TOKEN
            spoilt.append(plan)
        return result

    monkeypatch.setattr(llm._engine.runner, "run", spoil)
    assert complete(llm, [5, 6], **LOOP) == complete(tiny, [5, 6], **LOOP)
    assert spoilt


def test_a_step_with_no_room_for_drafts_leaves_no_hole_in_the_drafts_cache(tiny_folder):
    limits = {"max_num_seqs": 2, "max_num_batched_tokens": 16}
    llm = LLM(tiny_folder, device="cpu", speculative_config={"model": tiny_folder}, **limits)
    params = [SamplingParams(temperature=0, ignore_eos=True, max_tokens=n) for n in (200, 8, 1)]
    llm.generate([[5, 6], [7, 8], list(range(3, 153))], params)
    made, accepted = drafted(llm)
    assert made == accepted > 100


def test_text_that_is_copied_is_mostly_drafted(smol_folder, smol, monkeypatch):
    monkeypatch.setattr("core.engine.spec_decode.costs.DraftCosts.observe", lambda *_: None)
    llm = LLM(smol_folder, device="cpu", dtype="float32")
    line = "The quick brown fox jumps over the lazy dog, and then it runs far into the woods.\n"
    settings = {"max_tokens": 40, "stop": "woods.\nThe quick brown fox jumps over"}
    found = complete(llm, line * 3, **settings)
    assert found == complete(smol, line * 3, **settings) and found.finish_reason == "stop"
    assert drafted(llm)[1] > 0.7 * len(found.token_ids)
    pattern = {"structured_outputs": {"regex": "The quick brown cat[a-z ]*"}}
    assert complete(llm, line * 3, **pattern) == complete(smol, line * 3, **pattern)


def text(rng, kept):
    """Repeats its first 50 tokens, each with the chance `kept`."""
    first = rng.sample(range(1000), 50)
    return [token if rng.random() < kept else rng.randrange(1000) for token in first * 30]


def speed_up(texts, price, noise=0):
    """Decode `texts` together on a made-up clock, where a draft costs `price` plain tokens."""
    rng, lookup = random.Random(0), NgramProposer(2, 8, 8)
    running = {Mock(tokens=array("i", each[:1])): each for each in texts}
    spent, fixed = 0, len(texts) * (1 - price)
    while running:
        chunks = [(each, 1) for each in running]
        drafts = {}
        if looks := not lookup.rests(chunks):
            drafts = lookup.propose(chunks, lookup.wanted(chunks, dict.fromkeys(running, 16)))
        count = sum(map(len, drafts.values()))
        seconds = fixed + price * (len(running) + count)
        spent, measured = spent + seconds, seconds * (1 + noise * rng.random() ** 4)
        if looks:
            lookup.ended(len(chunks), count, measured)
        for sequence, whole in [*running.items()]:
            for guess in *drafts.get(sequence, ()), None:
                sequence.tokens.append(whole[len(sequence.tokens)])
                if len(sequence.tokens) == len(whole):
                    del running[sequence]
                if sequence not in running or guess != sequence.tokens[-1]:
                    break
    return sum(len(each) - 1 for each in texts) / spent


@pytest.mark.parametrize("noise", [0, 1])
@pytest.mark.parametrize(
    ("kept", "price", "least"),
    [
        ([0.98], 0.1, 3),  # An edit.
        ([0.98] * 4, 0.05, 3.8),  # Cheaper than it first thinks.
        ([0.98] * 4, 0.3, 1.8),
        ([0.9], 0.15, 1.4),
        ([0.7], 0.8, 0.98),  # Each token reads other experts.
        ([0.98], 0.85, 0.98),
        ([0.3], 0.3, 0.98),
        ([0.8] + [0] * 7, 0.5, 0.99),  # The batch ends with its slowest.
        ([0.7] * 8, 0.95, 0.98),
    ],
)
def test_ngram_drafts_only_where_it_pays(kept, price, least, noise):
    rng = random.Random(1)
    assert speed_up([text(rng, each) for each in kept], price, noise) >= least


@pytest.mark.parametrize("seed", range(5))
def test_the_search_finds_the_latest_of_the_longest_matches(seed):
    rng, lookup = random.Random(seed), Matcher(2, 4)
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
        ({**NGRAM, "quantization": "int4"}, 'either method="ngram"'),
        ({"quantization": "awq"}, 'drafts for itself with quantization="int4"'),
        ({"quantization": "int4", "revision": "main"}, "revision is that of a draft model"),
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
