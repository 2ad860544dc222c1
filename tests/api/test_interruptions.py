"""Ctrl-C, aborts, abandoned streams and threads leave an LLM usable."""

import collections
import gc
import linecache
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import core
from core import LLM
from tests.api.cases import ABC, ABC_TEXT, assert_idle, complete, greedy
from tests.engine import overlapping

ENDLESS = greedy(max_tokens=1000, ignore_eos=True)


def traced(work, at_line, only=None):
    """Run `work`, and call `at_line` before each line of core, or of the code object `only`."""
    root = str(Path(core.__file__).parent)

    def trace(frame, event, _):
        place = frame.f_code.co_filename, frame.f_lineno
        # A trace function also fires between a `with` block and its exit, where no signal can.
        if event == "line" and not linecache.getline(*place).lstrip().startswith("with "):
            at_line((frame.f_code, frame.f_lineno))
        return trace

    previous = sys.gettrace()
    if only:  # Tracing every line would take most of a test's time.
        sys.settrace(lambda frame, _, __: trace if frame.f_code is only else None)
    else:
        sys.settrace(lambda frame, *_: trace if frame.f_code.co_filename.startswith(root) else None)
    try:
        return work()
    finally:
        sys.settrace(previous)


@pytest.mark.parametrize("overlap", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_ctrl_c_at_any_line(tiny_folder, monkeypatch, overlap):
    if overlap:
        overlapping.install(monkeypatch)
    llm = LLM(tiny_folder, device="cpu", block_size=16, num_gpu_blocks_override=4)
    prompts, params = [[7] * 31, [7] * 30, [9] * 15], greedy(max_tokens=4, logprobs=1)

    def work():
        return [result.outputs for result in llm.generate(prompts, params)]

    def with_a_bystander(at_line, only=None):
        llm.reset_prefix_cache()
        bystander = llm.stream([8], greedy(max_tokens=3))
        pieces = [next(bystander)]
        try:
            traced(work, at_line, only)
        finally:
            pieces += bystander
            tokens = [token for piece in pieces for token in piece.outputs[0].token_ids]
            aborted = pieces[-1].outputs[0].finish_reason == "abort"
            assert tokens == (alone[: len(tokens)] if aborted else alone)

    alone, expected, places = complete(llm, [8], max_tokens=3).token_ids, work(), []
    with_a_bystander(places.append)
    assert llm._engine.scheduler.preemptions
    visits = collections.Counter(places)
    for place, earlier in {(each, n) for each, count in visits.items() for n in (0, count - 1)}:
        countdown = [True] * earlier

        def interrupt(reached, place=place, countdown=countdown):
            if reached == place and not (countdown and countdown.pop()):
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            with_a_bystander(interrupt, only=place[0])
        assert work() == expected, (place, earlier)
        assert_idle(llm)


def test_a_failed_step_spares_other_requests(tiny, monkeypatch):
    expected = complete(tiny, [5]).token_ids
    bystander = tiny.stream([5], greedy())
    pieces = [next(bystander)]
    with monkeypatch.context() as patch:
        patch.setattr(tiny._engine.runner, "run", lambda plan: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            tiny.generate([6], ENDLESS)
    pieces += bystander
    assert [token for piece in pieces for token in piece.outputs[0].token_ids] == expected
    assert_idle(tiny)


def test_abort_ends_one_request_of_a_stream(tiny):
    stream = tiny.stream([[5], [6]], greedy(ignore_eos=True))
    victim = next(stream).request_id
    tiny.abort(victim)
    endings = {each.request_id: each.outputs[0].finish_reason for each in stream if each.finished}
    assert endings.pop(victim) == "abort" and list(endings.values()) == ["length"]
    tiny.abort(victim)
    tiny.abort("never heard of")
    assert_idle(tiny)


def test_an_abandoned_stream_frees_its_blocks(tiny):
    tiny.stream([5], ENDLESS)
    for _ in tiny.stream([[5], [6]], ENDLESS):
        break
    assert_idle(tiny)


def test_a_stream_collected_in_the_middle_of_a_step(tiny, monkeypatch):
    expected, run = complete(tiny, [6], max_tokens=2), tiny._engine.runner.run
    streams = [tiny.stream([5], ENDLESS)]
    next(streams[0])
    monkeypatch.setattr(tiny._engine.runner, "run", lambda plan: streams.clear() or run(plan))
    assert complete(tiny, [6], max_tokens=2) == expected
    assert_idle(tiny)


def test_finished_requests_need_no_garbage_collector(tiny):
    complete(tiny, [5])
    gc.collect()
    gc.disable()
    try:
        complete(tiny, [5], logprobs=2)
        assert gc.collect() == 0
    finally:
        gc.enable()


def test_threads_share_an_llm(tiny):
    def work(token):
        abandoned = tiny.stream([token], ENDLESS)
        next(abandoned)
        return complete(tiny, [token] * token, temperature=1, seed=token, max_tokens=30, logprobs=3)

    expected = list(map(work, range(3, 60)))
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(work, range(3, 60))) == expected
    tiny.reset_prefix_cache()  # Any call applies the aborts that arrived during a step.
    assert_idle(tiny)


def test_threads_share_a_tokenizer(smol):
    with ThreadPoolExecutor(4) as threads:
        texts = threads.map(lambda _: complete(smol, ABC, stop="Z").text, range(4))
        assert list(texts) == [ABC_TEXT] * 4


def test_two_llms_at_once(tiny, smol):
    expected = complete(tiny, [5], ignore_eos=True).token_ids
    streams = tiny.stream([5], greedy(ignore_eos=True)), smol.stream(ABC, greedy())
    pairs = [(a.outputs[0], b.outputs[0]) for a, b in zip(*streams, strict=True)]
    assert [a.token_ids[0] for a, _ in pairs] == expected
    assert "".join(b.text for _, b in pairs) == ABC_TEXT


def test_close_ends_open_streams_and_refuses_new_work(tiny_folder):
    llm = LLM(tiny_folder, device="cpu")
    stream = llm.stream([5], ENDLESS)
    next(stream)
    llm.close()
    llm.close()
    assert [piece.outputs[0].finish_reason for piece in stream] == ["abort"]
    with pytest.raises(RuntimeError, match="closed"):
        llm.generate([5])
