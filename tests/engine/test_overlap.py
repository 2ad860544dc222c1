"""Overlap scheduling keeps a device a step ahead, and changes no answer."""

import logging
from dataclasses import replace

import pytest

from core import LLM, SamplingParams
from tests.api.cases import ABC, assert_idle, complete, greedy
from tests.engine import overlapping


@pytest.fixture
def ahead(tiny_folder, tiny, monkeypatch):
    overlapping.install(monkeypatch)
    return LLM(tiny_folder, device="cpu")


@pytest.mark.parametrize("settings", [{}, {"frequency_penalty": 1.5}, {"min_tokens": 2}])
def test_each_step_begins_before_the_last_is_collected(ahead, tiny, settings):
    settings = {"max_tokens": 4, "ignore_eos": True, **settings}
    assert complete(ahead, [5, 6], **settings) == complete(tiny, [5, 6], **settings)
    events = ahead._engine.runner.worker.events
    assert events == ["begin", *["begin", "collect"] * 3, "collect"]


def test_the_step_after_a_stop_token_is_discarded(ahead, tiny):
    third = complete(tiny, [5], ignore_eos=True).token_ids[2]
    for _ in range(2):
        found = complete(ahead, [5], stop_token_ids=[third])
        assert found == complete(tiny, [5], stop_token_ids=[third]) and found.stop_reason == third
        assert_idle(ahead)


def test_rules_that_read_tokens_wait_for_them(smol_folder, smol, monkeypatch):
    overlapping.install(monkeypatch)
    llm = LLM(smol_folder, device="cpu", dtype="float32")
    params = [
        greedy(max_tokens=4, bad_words=["J K"]),
        greedy(max_tokens=6, structured_outputs={"regex": "( [A-K])*!"}),
        greedy(max_tokens=9, stop="O P"),
    ]
    found, expected = (each.generate([ABC] * 3, params) for each in (llm, smol))
    assert [each.outputs for each in found] == [each.outputs for each in expected]


def test_a_failed_step_spares_other_requests(ahead, tiny, monkeypatch):
    bystander = ahead.stream([5] * 40, greedy())
    pieces = [next(bystander)]
    with monkeypatch.context() as patch:
        patch.setattr(overlapping.Overlapping, "step", lambda self, plan: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            ahead.generate([6])
    tokens = [token for piece in [*pieces, *bystander] for token in piece.outputs[0].token_ids]
    assert tokens == complete(tiny, [5] * 40).token_ids
    assert_idle(ahead)


def test_compilations_after_warm_up_are_counted_and_reported_once(ahead, monkeypatch, caplog):
    runner = ahead._engine.runner
    step = runner.worker.step

    def compiling(plan):
        result = replace(step(plan)(), compilations=2)
        return lambda: result

    monkeypatch.setattr(runner.worker, "step", compiling)
    with caplog.at_level(logging.WARNING):
        ahead.generate([5], SamplingParams(max_tokens=3, ignore_eos=True))
    assert runner.compilations == 6 and caplog.text.count("compiled after warm-up") == 1
