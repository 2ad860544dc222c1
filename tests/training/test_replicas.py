"""Updates and sleep over the engines' processes."""

import asyncio
import pickle
import socket
import threading

import numpy as np
import psutil
import pytest

from core import AsyncLLM, BackendError, SamplingParams
from core.engine.client import wire
from core.engine.client.load_balancing import SPAN, Backlog, prefix_keys
from core.engine.client.messages import Order, Submit, pack, unpack
from core.loader.updates.updater import Update
from core.models.vision.prompt_image import PromptImage
from core.testing.models import randomise, tiny_model
from core.utils.processes import Channel
from core.weights.weight import Weight
from tests.models.oracle import logprobs_of
from tests.support import eventually

PARAMS = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=0)
ENDLESS = SamplingParams(max_tokens=None, ignore_eos=True)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    model = tiny_model("llama", folder, hidden_size=96, max_position_embeddings=100_000)
    llm = AsyncLLM(folder, device="cpu", data_parallel_size=2)
    yield llm, model
    llm.shutdown()


async def last(outputs):
    return [each async for each in outputs][-1]


async def assert_both_agree(llm, model):
    """An endless request keeps the first replica busy, so that the next goes to the other."""
    router, served, route = llm._client.router, set(), llm._client.router._route

    def noted(inflight):
        route(inflight)
        if inflight.request.prompt_tokens != [5]:
            served.add(inflight.replica)

    async def check(prompt):
        output = (await last(llm.generate(prompt, PARAMS))).outputs[0]
        expected = logprobs_of(model, prompt + output.token_ids[:-1], len(prompt) - 1)
        assert output.cumulative_logprob == pytest.approx(expected.max(-1).sum(), abs=1e-3)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(router, "_route", noted)
        await check([7] * 20)
        busy = llm.generate([5], ENDLESS)
        await anext(busy)
        await check([7] * 20)
        await busy.aclose()
    assert served == {0, 1}


def restart(llm, index):
    replica = llm._client._replicas[index]
    psutil.Process(replica._child.process.pid).kill()
    router = llm._client.router
    eventually(lambda: replica not in router.replicas and router.num_replicas_up == 2)


@pytest.mark.slow
def test_an_update_and_a_sleep_reach_every_replica_and_one_that_restarts(pair):
    llm, model = pair

    async def scenario():
        await assert_both_agree(llm, model)
        randomise(model, 1)
        first, *rest = model.named_parameters()
        await llm.update_weights(rest)
        await llm.update_weights([first])
        with pytest.raises(ValueError, match="no tensor named"):
            await llm.update_weights({first[0]: first[1] * 2, "bias": first[1]})
        await assert_both_agree(llm, model)

        await llm.sleep()
        assert await llm.is_sleeping()
        with pytest.raises(BackendError, match="asleep"):
            await last(llm.generate([5], PARAMS))
        await llm.check_health()
        restart(llm, 0)
        assert await llm.wake_up()
        await assert_both_agree(llm, model)

    asyncio.run(scenario())


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["abort", "wait", "keep"])
def test_what_sleep_does_with_open_requests(mode, pair):
    llm, _ = pair
    params = SamplingParams(temperature=0, max_tokens=200, ignore_eos=True)

    async def scenario():
        outputs = llm.generate([5], ENDLESS if mode == "abort" else params)
        await anext(outputs)
        await llm.sleep(mode=mode)
        if mode == "keep":
            await llm.wake_up()
        output = (await last(outputs)).outputs[0]
        await llm.wake_up()
        return output

    output = asyncio.run(scenario())
    assert output.finish_reason == ("abort" if mode == "abort" else "length")


@pytest.mark.slow
def test_an_update_holds_for_all_replicas_or_for_none(pair, monkeypatch):
    llm, model = pair
    misshapen = Order(Update({0: Weight.zeros("w", (1,))}), asleep=False)

    def spoil(patch, replica):
        patch.setattr(replica, "order", lambda _, order=replica.order: order(misshapen))

    with monkeypatch.context() as patch:
        for replica in llm._client._replicas:
            spoil(patch, replica)
        with pytest.raises(ValueError, match="cannot take values"):
            asyncio.run(llm.update_weights({"model.norm.weight": np.zeros(96)}))
    asyncio.run(assert_both_agree(llm, model))

    spoil(monkeypatch, failing := llm._client._replicas[0])
    randomise(model, 2)
    asyncio.run(llm.update_weights(model.state_dict()))
    assert failing not in llm._client.router.replicas
    eventually(lambda: llm._client.router.num_replicas_up == 2)
    asyncio.run(assert_both_agree(llm, model))


def test_large_arrays_reach_an_engine_outside_every_pickle():
    pixels = np.arange(1 << 20, dtype="f4").reshape(4, -1)
    packed = pack([{"pixels": pixels, "grid": np.arange(3)}])
    assert len(packed.pickled) < 1000 and np.shares_memory(packed.arrays[0].raw(), pixels)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        commands = Submit(["a"], packed, False), "the next"
        sender = threading.Thread(target=lambda: [wire.send(Channel(ours), c) for c in commands])
        sender.start()
        submit, following = (wire.receive(Channel(theirs)) for _ in commands)
        sender.join()
    (request,) = unpack(submit.requests, None)
    np.testing.assert_array_equal(request["pixels"], pixels)
    assert request["pixels"].flags.writeable and following == "the next"
    assert pickle.loads(pickle.dumps(request))["grid"].tolist() == [0, 1, 2]


def test_a_prefix_ends_where_its_images_differ():
    def keys(digest):
        image = PromptImage(digest, np.arange(2 * SPAN + 3, 3 * SPAN), (), dict)
        return prefix_keys([9] * 5 * SPAN, b"", [image])

    backlog = Backlog(10**4)
    backlog.remember(keys(b"cat"))
    assert [backlog.uncached(5 * SPAN, keys(d)) for d in (b"cat", b"dog")] == [0, 3 * SPAN]
