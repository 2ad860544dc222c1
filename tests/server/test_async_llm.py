"""`AsyncLLM`, against `LLM`; and its replicas."""

import asyncio
import errno
import gc

import psutil
import pytest

from core import LLM, AsyncEngineArgs, AsyncLLM, AsyncLLMEngine, BackendError, SamplingParams
from core.engine.client import stream
from core.engine.client.load_balancing import SPAN, Backlog, choose, prefix_keys
from core.sampling_params import RequestOutputKind
from tests.support import alive, eventually

ENDLESS = SamplingParams(max_tokens=None, ignore_eos=True)


@pytest.fixture(scope="module")
def offline(wordy_folder):
    return LLM(wordy_folder, device="cpu")


@pytest.fixture(scope="module")
def llm(wordy_folder):
    arguments = AsyncEngineArgs(model=wordy_folder, device="cpu", scheduling_policy="priority")
    engine = AsyncLLMEngine.from_engine_args(arguments)
    yield engine
    engine.shutdown()


async def gather(outputs):
    return [output async for output in outputs]


def processes(llm):
    return [psutil.Process(replica._child.process.pid) for replica in llm._client._replicas]


@pytest.mark.parametrize("kind", RequestOutputKind)
def test_each_kind_of_output_comes_to_what_llm_gives(llm, offline, kind):
    params = SamplingParams(n=2, seed=1, logprobs=2, prompt_logprobs=1, output_kind=kind)
    (expected,) = offline.generate("Once upon", params)
    outputs = asyncio.run(gather(llm.generate("Once upon", params, "mine")))
    assert [each.finished for each in outputs] == [False] * (len(outputs) - 1) + [True]
    assert {(each.request_id, each.prompt) for each in outputs} == {("mine", "Once upon")}
    assert outputs[0].prompt_logprobs == expected.prompt_logprobs
    if kind is RequestOutputKind.DELTA:
        pieces = [piece for each in outputs for piece in each.outputs if piece.index == 1]
        assert "".join(piece.text for piece in pieces) == expected.outputs[1].text
    else:
        assert outputs[-1].outputs == expected.outputs
        lengths = [len(each.outputs[0].token_ids) for each in outputs]
        assert len(set(lengths)) == len(lengths)
        assert kind is RequestOutputKind.CUMULATIVE or len(outputs) == 1


def test_a_priority_goes_with_its_request(llm):
    async def scenario():
        outputs = llm.generate([5], ENDLESS, priority=-3)
        await anext(outputs)
        assert [each.request.priority for each in llm._client.router._inflight.values()] == [-3]
        await outputs.aclose()

    asyncio.run(scenario())


def test_abort_and_cancelling_end_a_request_and_bad_input_only_its_own(llm):
    async def scenario():
        first = llm.generate([5], ENDLESS, "first")
        await anext(first)
        with pytest.raises(ValueError, match="still running"):
            await anext(llm.generate([5], ENDLESS, "first"))
        with pytest.raises(ValueError, match="empty"):
            await anext(llm.generate([], ENDLESS))
        early = asyncio.create_task(gather(llm.generate([5], ENDLESS, "early")))
        await asyncio.sleep(0)
        await llm.abort(["first", "early", "never"])
        for outputs in await gather(first), await early:
            assert outputs[-1].finished and outputs[-1].outputs[0].finish_reason == "abort"
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(gather(llm.generate([5], ENDLESS)), 0.1)
        await llm.check_health()

    asyncio.run(scenario())
    labels = {"model_name": llm._client.config.model, "engine": "0"}
    registry = llm._client.metrics.registry
    eventually(lambda: registry.get_sample_value("vllm:kv_cache_usage_perc", labels) == 0)
    assert not llm._open and not llm._client.router._inflight


def test_a_reader_that_falls_behind_pauses_its_request_and_loses_nothing(llm, offline, monkeypatch):
    monkeypatch.setattr(stream, "UNREAD", 0)
    settings = {"n": 2, "seed": 1, "logprobs": 9, "max_tokens": 150, "ignore_eos": True}
    params = SamplingParams(**settings, stop="never said", output_kind=RequestOutputKind.CUMULATIVE)

    async def scenario():
        outputs = llm.generate("Once upon", params)
        for _ in range(2):
            await anext(outputs)
            (inflight,) = llm._client.router._inflight.values()
            await asyncio.to_thread(eventually, lambda own=inflight: own.stream.paused)
            held = len(inflight.stream.pending)
            await gather(llm.generate("Another", SamplingParams(max_tokens=5)))
            assert len(inflight.stream.pending) == held < 50
            await anext(outputs)
        return (await gather(outputs))[-1]

    assert asyncio.run(scenario()).outputs == offline.generate("Once upon", params)[0].outputs


def test_one_output_above_the_limit_does_not_pause_its_request(llm, monkeypatch):
    monkeypatch.setattr(stream, "UNREAD", 0)
    monkeypatch.setattr(stream, "UNREAD_PER_CHOICE", 0)
    monkeypatch.setattr(llm._client.router, "_pause", (paused := []).append)
    asyncio.run(gather(llm.generate("Once upon", SamplingParams(max_tokens=1))))
    assert not paused


def test_the_engines_warnings_reach_the_callers_log(tiny_folder, caplog):
    AsyncLLM(tiny_folder, device="cpu", block_size=3).shutdown()
    assert "block_size=3" in caplog.text


def test_what_stops_the_engine_from_starting_is_raised_here(tiny_folder):
    with pytest.raises(ValueError, match="No plugin for the device 'abacus'"):
        AsyncLLM(tiny_folder, device="abacus")
    with pytest.raises(ValueError, match="AsyncLLM"):
        LLM(tiny_folder, data_parallel_size=2)


def test_a_backlog_knows_the_longest_prefix_that_it_still_has_room_for():
    backlog, tokens = Backlog(cache_tokens=3 * SPAN), list(range(5 * SPAN))
    backlog.remember(prefix_keys(tokens, None))
    assert backlog.uncached(5 * SPAN, prefix_keys(tokens, None)) == 2 * SPAN
    assert backlog.uncached(SPAN + 1, prefix_keys([*tokens[:SPAN], 0], None)) == 1
    assert backlog.uncached(5 * SPAN, prefix_keys(tokens, "salt")) == 5 * SPAN


def test_a_prefix_that_all_share_does_not_send_all_to_one_replica():
    backlogs, keys = {0: Backlog(10**6), 1: Backlog(10**6)}, prefix_keys(range(4000), None)
    for _ in range(60):
        backlog = backlogs[choose(backlogs, 4000, keys)[0]]
        backlog.sequences += 1
        backlog.remember(keys)
    assert min(backlog.sequences for backlog in backlogs.values()) >= 20


@pytest.mark.slow
def test_a_dropped_engine_ends_and_a_frozen_one_is_given_up(tiny_folder):
    llm = AsyncLLM(tiny_folder, device="cpu")
    (process,) = processes(llm)
    del llm
    gc.collect()
    eventually(lambda: not alive(process.pid))

    llm = AsyncLLM(tiny_folder, device="cpu", distributed_timeout_seconds=0.1)
    (process,) = processes(llm)
    process.suspend()
    with pytest.raises(BackendError, match="did not respond"):
        asyncio.run(gather(llm.generate([5], ENDLESS)))
    assert not alive(process.pid)
    with pytest.raises(BackendError):
        asyncio.run(llm.check_health())


@pytest.fixture(scope="module")
def pair(wordy_folder):
    llm = AsyncLLM(wordy_folder, device="cpu", data_parallel_size=2, distributed_timeout_seconds=3)
    yield llm
    llm.shutdown()


@pytest.mark.slow
def test_a_replica_does_not_restart_on_other_weights(tiny_folder, edited, caplog):
    folder = edited(tiny_folder)
    llm, path = AsyncLLM(folder, device="cpu", data_parallel_size=2), folder / "model.safetensors"
    try:
        weights = path.read_bytes()
        path.write_bytes(weights[:-9000] + bytes(4) + weights[-8996:])
        processes(llm)[0].kill()
        eventually(lambda: "two sets of weights" in caplog.text)
        assert llm._client.router.num_replicas_up == 1
        path.write_bytes(weights)
        eventually(lambda: llm._client.router.num_replicas_up == 2)
    finally:
        llm.shutdown()


@pytest.mark.slow
def test_replicas_share_the_load_and_a_prefix_goes_where_it_is_cached(pair):
    async def scenario():
        streams = [pair.generate([token] * 640, ENDLESS) for token in range(4)]
        for each in streams:
            await anext(each)
        assert sorted(t.replica for t in pair._client.router._inflight.values()) == [0, 0, 1, 1]
        for token in 3, 1, 0, 2:
            outputs = await gather(pair.generate([token] * 640 + [9], SamplingParams(max_tokens=1)))
            assert outputs[-1].num_cached_tokens == 640

    asyncio.run(scenario())


@pytest.mark.slow
@pytest.mark.parametrize(("harm", "victims"), [("kill", [0]), ("suspend", [1]), ("kill", [0, 1])])
def test_requests_outlive_their_replica_with_the_same_tokens(
    pair, offline, harm, victims, monkeypatch
):
    common = {"max_tokens": 400, "ignore_eos": True, "seed": 4}
    settings = [
        {"n": 2, "logprobs": 1, "prompt_logprobs": 1},
        {"stop": ["never said"], "frequency_penalty": 1},
        {"structured_outputs": {"regex": "(a[0-9]é){400}"}},
    ]
    params = [SamplingParams(**common | each) for each in settings for _ in range(2)]
    prompts = [f"Story number {number}" for number in range(len(params))]

    router, victims, seen = pair._client.router, set(victims), {}
    report = router.report

    def report_and_harm(index, news):
        """As soon as the replica's own requests are under way: it may be far ahead of the other."""
        report(index, news)
        with router._lock:
            seen.update(router._inflight)
            own = [each for each in router._inflight.values() if each.replica == index]
            has_begun = own and all(each.delivered[0].tokens for each in own)
            if index not in victims or len(seen) < len(params) or not has_begun:
                return
            victims.remove(index)
            getattr(processes(pair)[index], harm)()

    async def scenario():
        streams = map(pair.generate, prompts, params)
        found = [outputs[-1] for outputs in await asyncio.gather(*map(gather, streams))]
        assert not victims and any(inflight.moved for inflight in seen.values())
        return found

    monkeypatch.setattr(router, "report", report_and_harm)

    for found, expected in zip(
        asyncio.run(scenario()), offline.generate(prompts, params), strict=True
    ):
        assert (found.outputs, found.prompt_logprobs) == (
            expected.outputs,
            expected.prompt_logprobs,
        )
    eventually(lambda: pair._client.router.num_replicas_up == 2)


@pytest.mark.slow
def test_when_no_replica_can_be_started_again_requests_fail(pair, monkeypatch):
    """Last, since it ends the module's replicas."""

    def refuse(*_):
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr("core.engine.client.replica.Child", refuse)
    for process in processes(pair):
        process.kill()
    with pytest.raises(BackendError, match="Too many open files"):
        asyncio.run(asyncio.wait_for(gather(pair.generate([5], ENDLESS)), 60))
