"""The executor "ray". test_ray.py runs these, and they refuse to run any other way."""

import asyncio
import contextlib
import functools
import gc
import importlib.metadata
import os
import shutil
import signal

import psutil
import pytest

from core import AsyncLLM, BackendError, SamplingParams
from core.config import EngineConfig
from core.engine.launch import launch
from tests.parallel import cases, network, plugins
from tests.parallel.cases import GREEDY, SPLITS, TEXTS, assert_same_answers, tokens
from tests.parallel.hosting import check_hosting
from tests.parallel.network import FAR, NEAR
from tests.support import ROOT, alive, eventually, write_plugin

assert importlib.metadata.version("ray") == "2.49.2", "Its probes are known for this version only"
network.isolate()

import ray  # noqa: E402

split = functools.partial(cases.split, distributed_executor_backend="ray")


@pytest.fixture(scope="module")
def near_only(tmp_path_factory):
    return tmp_path_factory.mktemp("near")


@pytest.fixture(scope="module", autouse=True)
def everywhere(plugin_folder, near_only, tmp_path_factory):
    """Each node has the resources "one" and "two" in those amounts, so these span both nodes."""
    for folder, name, resource in [
        (plugin_folder, "pair", "one"),
        (plugin_folder, "quad", "two"),
        (plugin_folder, "gpu", "GPU"),
        (plugin_folder, "absent", "acme"),
        (near_only, "partial", "one"),
    ]:
        backend = f"plugins.quick_backend({name!r}, ray_resource={resource!r})"
        write_plugin(folder, name, plugins.SOURCE.format(backend))
    backend = (
        "plugins.quick_backend('yonder', ray_resource='far', priority=9, probe=plugins.if_far)"
    )
    write_plugin(plugin_folder, "yonder", plugins.SOURCE.format(backend))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TEST_SCENE", str(tmp_path_factory.mktemp("scene")))
        patch.setenv("PYTHONPATH", f"{plugin_folder}:{near_only}:{ROOT}", prepend=":")
        patch.delenv("OMP_NUM_THREADS", raising=False)
        patch.syspath_prepend(plugin_folder)
        patch.syspath_prepend(near_only)
        yield


@pytest.fixture(autouse=True)
def fresh_scene(everywhere):
    plugins.direct()


def running(text):
    commands = (" ".join(p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"]))
    return any(text in command for command in commands)


def test_with_no_cluster_one_is_started_for_as_long_as_it_is_used(model):
    folder, alone = model("opt")
    assert_same_answers(split(folder, 2, 1, "cpu"), alone)
    assert not ray.is_initialized()
    eventually(lambda: not running("raylet") and not running("gcs_server"))


class TestCluster:
    @pytest.fixture(scope="class")
    @staticmethod
    def far(everywhere, near_only):
        with network.two_nodes(near_only) as pid, pytest.MonkeyPatch.context() as patch:
            patch.setenv("RAY_ADDRESS", network.ADDRESS)
            ray.init()
            eventually(lambda: len(ray.nodes()) == 2)
            ray.shutdown()  # The first test joins by RAY_ADDRESS, and the rest find it initialised.
            yield pid
            ray.shutdown()

    @pytest.fixture(autouse=True)
    def all_is_given_back(self, far):
        yield
        gc.collect(1)
        eventually(
            lambda: (
                not running("core.executor.distributed.rank_main") and not running("ray::RankActor")
            )
        )
        groups = ray.util.placement_group_table
        eventually(lambda: all(group["state"] == "REMOVED" for group in groups().values()))

    @pytest.mark.parametrize(("name", "tensor", "stages"), SPLITS)
    def test_the_tokens_of_a_single_worker(self, model, name, tensor, stages):
        folder, alone = model(name)
        assert_same_answers(split(folder, tensor, stages, "cpu"), alone)

    def test_updates_sleep_a_tower_and_a_draft_model(self):
        check_hosting(device="cpu", tensor_parallel_size=2, distributed_executor_backend="ray")

    @pytest.mark.parametrize(("tensor", "stages"), [(3, 1), (1, 2)])
    def test_smollm(self, smol_folder, smol, tensor, stages):
        assert_same_answers(split(smol_folder, tensor, stages, "cpu"), smol, TEXTS)

    def test_a_simulated_device(self, model):
        folder, alone = model("opt")
        assert_same_answers(split(folder, 2, 1, "dynamic"), alone)

    def test_two_nodes_serve_one_model(self, model):
        folder, alone = model("llama-8-2")
        llm = split(folder, 2, 2, "quad")
        ranks = plugins.started()
        assert ranks[0]["hosts"] == [NEAR, NEAR, FAR, FAR]
        for node in ranks[:2], ranks[2:]:
            assert {rank["slot"] for rank in node} == {"0/2", "1/2"}
        assert {rank["limit"] for rank in ranks} == {""}
        for rank in ranks[:2]:
            sockets = psutil.Process(rank["pid"]).net_connections()
            assert {each.laddr.ip for each in sockets} <= {NEAR, f"::ffff:{NEAR}"}
        assert_same_answers(llm, alone)

    def test_ranks_learn_which_accelerators_are_theirs(self, tiny_folder):
        split(tiny_folder, device="gpu").close()
        first, second = plugins.started()
        assert first["devices"] == second["devices"] and sorted(first["devices"]) == ["0", "1"]

    def test_models_and_replicas_share_out_devices_that_have_no_ids(self, tiny_folder):
        def replica(number):
            options = {"data_parallel_size": 3, "distributed_executor_backend": "ray"}
            config = EngineConfig(model=tiny_folder, device="quad", **options)
            return launch(config, number)[-1].runner

        def taken():
            return sorted((r["host"], r["slot"]) for r in plugins.started() if alive(r["pid"]))

        every = [(host, slot) for host in ("far", "near") for slot in ("0/2", "1/2")]
        users = [split(tiny_folder, 1, 1, "quad"), *map(replica, range(3))]
        assert taken() == every
        users[1].close()
        users[1] = replica(0)
        assert taken() == every
        for user in users:
            user.close()

    def test_auto_finds_a_device_that_the_driver_lacks(self, tiny_folder, tiny):
        llm = split(tiny_folder, 1, 1, "auto")
        assert (llm.device, tokens(llm)) == ("yonder", tokens(tiny))

    def test_short_resources(self, tiny_folder, monkeypatch):
        with pytest.raises(ValueError, match=r"4 ranks need 4 of .*'one', but the cluster has 2"):
            split(tiny_folder, 2, 2, "pair")
        with pytest.raises(BackendError, match="'acme', which no node"):
            split(tiny_folder, device="absent")
        holder = split(tiny_folder, 1, 1, "pair")
        monkeypatch.setattr("core.executor.distributed.ray.executor.PLACEMENT_SECONDS", 1)
        with pytest.raises(ValueError, match="of the cluster's 2 are free"):
            split(tiny_folder, device="pair")
        holder.close()

    def test_a_node_without_the_plugin(self, tiny_folder):
        with pytest.raises(BackendError, match=f"{FAR} lacks the partial.*core-plugin-partial 1.0"):
            split(tiny_folder, device="partial")

    def test_a_node_without_the_model(self, tiny_folder, near_only):
        folder = shutil.copytree(tiny_folder, near_only / "model")
        with pytest.raises(BackendError, match=f"^Rank 1 .on {FAR}.*has no {folder}.*same path"):
            split(folder, device="pair")

    @pytest.mark.parametrize(
        ("victim", "how", "message"),
        [
            ("rank", signal.SIGKILL, "was killed by SIGKILL"),
            ("rank", signal.SIGSTOP, "is frozen"),
            ("actor", signal.SIGKILL, "was lost with its Ray actor"),
        ],
    )
    def test_a_signal_in_mid_generation(self, tiny_folder, victim, how, message):
        llm = split(tiny_folder, distributed_timeout_seconds=1 if how == signal.SIGSTOP else 3600)
        stream = llm.stream([5], GREEDY)
        next(stream)
        pid = plugins.started()[1]["pid"]
        os.kill(pid if victim == "rank" else psutil.Process(pid).ppid(), how)
        eventually(lambda: how == signal.SIGSTOP or not alive(pid))
        with pytest.raises(BackendError, match=rf"^Rank 1 \(on 192.0.2.\d\) {message}"):
            list(stream)

    def test_a_link_cut_in_mid_generation(self, tiny_folder, tiny, far):
        llm = split(tiny_folder, device="pair", distributed_timeout_seconds=3600)
        assert tokens(llm) == tokens(tiny)
        stream = llm.stream([5], GREEDY)
        next(stream)
        with network.cut(far):
            with pytest.raises(BackendError, match=rf"^Rank 1 \(on {FAR}\) is out of reach"):
                list(stream)
            eventually(lambda: not any(alive(rank["pid"]) for rank in plugins.started()))

    def test_replicas_lose_no_request(self, tiny_folder, tiny, far, caplog):
        prompts = [[token] for token in range(3, 11)]
        params = SamplingParams(seed=1, max_tokens=40, ignore_eos=True)
        expected, scene = tokens(tiny, prompts, params), plugins.scene()
        plugins.direct(hold_at=20)
        llm = AsyncLLM(
            tiny_folder,
            device="pair",
            data_parallel_size=2,
            distributed_executor_backend="ray",
            distributed_timeout_seconds=3,
        )

        async def complete(prompt):
            outputs = [output async for output in llm.generate(prompt, params)]
            return outputs[-1].outputs[0].token_ids

        async def despite(fault, undo):
            ranks = {rank["host"]: rank["pid"] for rank in plugins.started() if alive(rank["pid"])}
            held = [scene / f"held.{ranks[host]}" for host in ("near", "far")]
            for path in *held, scene / "go":
                path.unlink(missing_ok=True)
            work = asyncio.gather(*map(complete, prompts))
            await asyncio.to_thread(eventually, lambda: all(path.exists() for path in held))
            if fault == "cut":
                undo.enter_context(network.cut(far))
            else:
                os.kill(ranks["far"], fault)
            (scene / "go").touch()
            return await work

        with contextlib.ExitStack() as stack:
            stack.callback(llm.shutdown)
            for fault, message in [
                (signal.SIGKILL, "was killed by SIGKILL"),
                (signal.SIGSTOP, "is frozen"),
                ("cut", "is out of reach"),
            ]:
                caplog.clear()
                eventually(lambda: llm._client.router.num_replicas_up == 2)
                with contextlib.ExitStack() as undo:
                    assert asyncio.run(despite(fault, undo)) == expected
                assert f"Rank 0 (on {FAR}) {message}" in caplog.text
