"""Grammars, bad words and speculation change no answer where steps overlap, and keep them so."""

import functools
import itertools
import random
import string
from collections import Counter

import numpy as np
import pytest

from core import LLM, SamplingParams
from core.config import NO_SPECULATION
from core.engine.request import Sequence
from core.engine.spec_decode.ngram import WAIT_COST
from core.engine.structured_output import Matcher
from core.plugin import NO_TOKEN, StepResult
from core.testing.simulated import SimulatedDevice, overlapping_worker
from tests.api.cases import assert_idle, complete, greedy
from tests.engine import overlapping
from tests.engine.overlapping import DISTINCT
from tests.engine.test_same_answer import draft_boldly, random_params, run_mixture
from tests.engine.test_spec_decode import text
from tests.executor.parts import default_parts

NGRAM = {"method": "ngram", "prompt_lookup_min": 1}
LETTERS = {"regex": "[a-z]{30}"}
LOOP = {"allowed_token_ids": [13, 14, 15], "temperature": 1, "seed": 1, "max_tokens": 40}
AHEAD = ["begin", "collect"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("spelling")
    return functools.cache(lambda family: overlapping.spelling_model(family, root / family))


@pytest.fixture(scope="module")
def plain(folder):
    return LLM(folder("llama"), device="cpu", speculative_config=NO_SPECULATION)


@pytest.fixture
def ahead(folder, plain, monkeypatch):
    """Makes an LLM, and returns it with the log of its worker."""
    overlapping.install(monkeypatch, redraws=True)

    def make(**options):
        llm = LLM(folder("llama"), device="cpu", **options)
        return llm, llm._engine.runner.worker.events

    return make


def log_calls(monkeypatch, owner, name, events):
    real = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: events.append(name) or real(*args))


def with_rules(rng):
    settings = vars(random_params(rng)) | {"max_tokens": rng.choice([1, 2, 9, 30, 45])}
    if rng.random() < 0.5:
        grammar = rng.choice([DISTINCT, DISTINCT, LETTERS, {"regex": "(ab|c)[a-f]{0,6}"}])
        settings |= {"structured_outputs": grammar, "allowed_token_ids": None}
        settings |= {"stop_token_ids": [60], "min_tokens": min(settings["max_tokens"], 12)}
    if rng.random() < 0.4:
        pairs = itertools.product(string.ascii_lowercase, "ace")
        settings["bad_words"] = ["".join(pair) for pair in pairs]
    if rng.random() < 0.2:
        settings["stop"] = ["d", "7,"]
    return SamplingParams(**settings)


def mix(seeds, folder, monkeypatch, redraws=True, **options):
    seen, admit = Counter(), Matcher.admit
    draft_boldly(monkeypatch)

    def counting(matcher, token):
        seen.update(refusals=not (admitted := admit(matcher, token)))
        return admitted

    monkeypatch.setattr(Matcher, "admit", counting)
    for seed in seeds:
        with pytest.MonkeyPatch.context() as patch:
            seen += run_mixture(
                seed, folder, "float32", patch, True, redraws, with_rules, **options
            )
    assert seen["refusals"] and seen["prefix_hits"] and bool(seen["redraw"]) == redraws
    if "speculative_config" in options:
        assert seen["right"] and seen["wrong"]
    return seen


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"logprobs_mode": "processed_logprobs"}),
        ("llama", {"logprobs_mode": "processed_logits", "redraws": False}),
        ("llama", {"speculative_config": NGRAM, "redraws": False}),
        ("mistral", {"scheduling_policy": "priority"}),
        ("mistral", {"speculative_config": NGRAM, "logprobs_mode": "processed_logprobs"}),
    ],
)
def test_any_mixture_gets_the_same_bits(folder, monkeypatch, family, options):
    assert mix([2, 3], folder(family), monkeypatch, **options)["preemptions"]


@pytest.mark.parametrize("redraws", [False, True])
def test_the_same_with_a_draft_model(folder, monkeypatch, redraws):
    wanted = {"model": folder("mistral")}
    mix([2, 3], folder("llama"), monkeypatch, redraws, speculative_config=wanted)


@pytest.mark.slow
@pytest.mark.parametrize("scarce", [False, True])
def test_the_same_with_recurrent_states(folder, monkeypatch, scarce):
    if scarce:  # Not every sequence can keep its earlier state.
        monkeypatch.setattr("core.executor.cache_sizes._Layout.slots", lambda *_: 5)
    mix([2, 3], folder("lfm2"), monkeypatch)


@pytest.mark.parametrize("family", ["mistral", pytest.param("lfm2", marks=pytest.mark.slow)])
def test_a_refused_token_finds_its_window_and_its_state_at_any_position(
    folder, monkeypatch, family
):
    llm = functools.partial(LLM, folder(family), device="cpu", block_size=16)
    prompts = [[5 + length] * length for length in range(10, 42)]
    params = SamplingParams(seed=1, max_tokens=24, logprobs=1, structured_outputs=DISTINCT)
    expected = llm(speculative_config=NO_SPECULATION).generate(prompts, params)
    overlapping.install(monkeypatch, redraws=True)
    found = (ahead := llm(enable_prefix_caching=False)).generate(prompts, params)
    assert [each.outputs for each in found] == [each.outputs for each in expected]
    assert ("collect", "collect") not in itertools.pairwise(ahead._engine.runner.worker.events[:-1])
    assert_idle(ahead)


def test_a_step_runs_while_each_mask_is_made(ahead, plain, monkeypatch):
    settings = {"structured_outputs": LETTERS, "max_tokens": 4}
    expected, (llm, events) = complete(plain, [5], **settings), ahead()
    log_calls(monkeypatch, Matcher, "advance", events)
    assert complete(llm, [5], **settings) == expected
    assert events == ["begin", *[*AHEAD, "advance", "redraw"] * 3, "collect"]


def test_a_worker_that_cannot_redraw_waits_for_each_mask(folder, monkeypatch):
    overlapping.install(monkeypatch)
    llm = LLM(folder("llama"), device="cpu")
    complete(llm, [5], structured_outputs=LETTERS, max_tokens=4)
    assert llm._engine.runner.worker.events == AHEAD * 4


@pytest.mark.simulated
def test_the_host_waits_once_a_step_on_a_simulated_device(folder, plain, monkeypatch):
    device = SimulatedDevice()
    worker = overlapping_worker(default_parts(), device)
    monkeypatch.setattr("core_plugin_cpu.worker.CpuWorker", lambda _: worker)
    rules = [{"structured_outputs": LETTERS}, {"bad_words": ["ab"]}, {"presence_penalty": 1}]
    params = [greedy(max_tokens=6, ignore_eos=True, **each) for each in rules]
    llm = LLM(folder("llama"), device="cpu", dtype="float32")
    before = device.syncs
    found, expected = (each.generate([[5, 6]] * 3, params) for each in (llm, plain))
    assert [each.outputs for each in found] == [each.outputs for each in expected]
    assert device.syncs - before == 6


def test_a_dead_end_in_a_grammar_fails_only_its_request(ahead, plain):
    llm, _ = ahead()
    params = [greedy(structured_outputs={"regex": "abc"}, bad_words=["bc"]), greedy()]
    found, expected = (each.generate([[5], [6]], params) for each in (llm, plain))
    assert [each.outputs for each in found] == [each.outputs for each in expected]
    assert found[0].outputs[0].finish_reason == "error"
    assert_idle(llm)


def test_look_up_that_finds_nothing_costs_no_overlap(ahead):
    llm, events = ahead(speculative_config={"method": "ngram"})
    complete(llm, [5], max_tokens=20, frequency_penalty=2, repetition_penalty=2, ignore_eos=True)
    assert not llm._engine.speculator.drafted
    assert events == ["begin", *AHEAD * 19, "collect"]


def test_drafts_follow_a_token_that_is_still_being_sampled(ahead, monkeypatch):
    draft_boldly(monkeypatch)
    llm, events = ahead(speculative_config={**NGRAM, "num_speculative_tokens": 2})
    worker, steps = llm._engine.runner.worker, []
    step = worker.step
    monkeypatch.setattr(worker, "step", lambda p: steps.append(p.batch.tokens.tolist()) or step(p))
    after = {"allowed_token_ids": [7], "max_tokens": 5}
    assert complete(llm, [7, 8, 9, 7, 7, 7], **after).token_ids == [7] * 5
    assert steps == [[7, 8, 9, 7, 7, 7], [-1, 7, 7], [7]]
    assert events == ["begin", *AHEAD, "collect", *AHEAD]


def steps_for(folder, monkeypatch, whole, overlap):
    """How many steps it takes to write `whole`, and how many of those overlapped the one before."""

    def recite(self, plan):
        tokens = np.array(whole, np.int32)[plan.draws["position"]]
        steps.append(plan)
        return lambda: StepResult(tokens)

    steps = []
    with monkeypatch.context() as patch:
        patch.setattr("core.engine.spec_decode.costs.DraftCosts.price", lambda *_: 0.02)
        patch.setattr("core.engine.engine.Engine._may_overlap", lambda _: overlap)
        llm = LLM(folder, device="cpu")
        patch.setattr(type(llm._engine.runner.worker), "step", recite)
        reply = complete(llm, whole[:1], max_tokens=len(whole) - 1, ignore_eos=True)
    assert reply.token_ids == whole[1:]
    return len(steps), sum(plan.batch.tokens[0] < 0 for plan in steps)


@pytest.mark.parametrize(
    ("kept", "overlapping_share"), [(0, 0.99), (0.5, 0.95), (0.7, 0.8), (0.9, 0), (0.98, 0)]
)
def test_look_up_waits_for_tokens_only_where_that_saves_steps(
    tiny_folder, monkeypatch, kept, overlapping_share
):
    whole = [token % 333 for token in text(random.Random(1), kept)[:1000]]
    serial, _ = steps_for(tiny_folder, monkeypatch, whole, overlap=False)
    steps, early = steps_for(tiny_folder, monkeypatch, whole, overlap=True)
    assert early >= overlapping_share * steps
    assert steps + WAIT_COST * (steps - early) <= 1.03 * serial * (1 + WAIT_COST)


@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_tokens_are_recorded_only_while_the_next_step_runs(
    ahead, plain, folder, monkeypatch, method
):
    draft_boldly(monkeypatch)
    expected = complete(plain, [5, 6], **LOOP)
    llm, events = ahead(
        speculative_config=NGRAM if method == "ngram" else {"model": folder("mistral")}
    )
    log_calls(monkeypatch, Sequence, "append", events)
    assert complete(llm, [5, 6], **LOOP) == expected and llm._engine.speculator.drafted
    running = itertools.accumulate((each == "begin") - (each == "collect") for each in events)
    last = len(events) - events[::-1].index("collect")
    assert all(
        count for each, count in zip(events[:last], running, strict=False) if each == "append"
    )


def test_a_draft_model_runs_its_steps_back_to_back(ahead, plain, folder):
    llm, _ = ahead(speculative_config={"model": folder("llama"), "num_speculative_tokens": 4})
    settings = {"max_tokens": 11, "ignore_eos": True}
    assert complete(llm, [5, 6], **settings) == complete(plain, [5, 6], **settings)
    assert llm._engine.speculator.accepted == 8
    round_ = ["begin", *AHEAD * 3, "collect"]
    assert llm._engine.runner._workers["draft"].events == ["begin", *round_ * 2]


def test_a_draft_model_keeps_up_with_steps_that_did_not_wait_for_it(ahead, folder):
    llm, events = ahead(speculative_config={"model": folder("llama")}, block_size=16)
    reply = complete(llm, [5] * 7, structured_outputs=LETTERS, max_tokens=30).token_ids
    assert events == ["begin", *[*AHEAD, "redraw"] * 29, "collect"]
    (result,) = llm.generate([5] * 7 + reply, greedy(max_tokens=30, ignore_eos=True))
    speculator = llm._engine.speculator
    assert result.num_cached_tokens == 32 and speculator.accepted == speculator.drafted > 20


def test_the_nan_of_a_draft_token_fails_no_request(ahead, plain, monkeypatch):
    draft_boldly(monkeypatch)
    llm, _ = ahead(speculative_config=NGRAM)
    worker, spoilt = llm._engine.runner.worker.inner, []
    step = worker.step

    def spoil(plan):
        result = step(plan)()
        if len(plan.rows) > 1:
            result.tokens[:] = NO_TOKEN
            spoilt.append(plan)
        return lambda: result

    monkeypatch.setattr(worker, "step", spoil)
    assert complete(llm, [5, 6], **LOOP) == complete(plain, [5, 6], **LOOP) and spoilt
    assert_idle(llm)


@pytest.mark.parametrize("method", ["step", "redraw"])
def test_a_failure_of_any_call_spares_the_other_requests(ahead, plain, monkeypatch, method):
    draft_boldly(monkeypatch)
    llm, _ = ahead(speculative_config=NGRAM)
    params = [SamplingParams(seed=2, structured_outputs=DISTINCT), SamplingParams(**LOOP)]
    expected = [each.outputs[0].token_ids for each in plain.generate([[5], [6]], params)]
    worker = llm._engine.runner.worker
    real = getattr(worker, method)
    for failing in range(10):
        others, calls = llm.stream([[5], [6]], params), itertools.count(-failing)
        pieces = [next(others)]
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(worker, method, lambda plan, calls=calls: 1 / next(calls) and real(plan))
            complete(llm, [7], max_tokens=99, ignore_eos=True)
        found = {5: [], 6: []}
        for piece in *pieces, *others:
            found[piece.prompt_token_ids[0]] += piece.outputs[0].token_ids
        assert [*found.values()] == expected
        assert_idle(llm)
