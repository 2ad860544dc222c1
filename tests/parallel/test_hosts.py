"""Ranks start from any kind of program, survive its Ctrl-C, and never outlive it."""

import contextlib
import os
import runpy
import signal
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

from core import LLM, BackendError, SamplingParams
from core.config import EngineConfig
from core.engine.launch import launch
from tests.api.test_interruptions import traced
from tests.parallel import plugins
from tests.parallel.cases import set_off, split, tokens
from tests.support import ROOT, alive, eventually, run_python

pytestmark = pytest.mark.usefixtures("installed")

SCRIPT = """
print("started", flush=True)
from core import LLM, SamplingParams
llm = LLM({folder!r}, device="quick", tensor_parallel_size=2)
params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
print(llm.generate({prompt}, params, use_tqdm=False)[0].outputs[0].token_ids, flush=True)
"""
# As in a notebook: `__main__` has no file, the streams have no descriptor, an event loop is
# running, and the thread that started the ranks is gone before they are used.
NOTEBOOK = """
import asyncio, io, sys, threading, types
sys.modules["__main__"] = cell = types.ModuleType("__main__")
real, sys.stdout, sys.stderr = sys.stdout, io.StringIO(), io.StringIO()
async def kernel():
    exec({script!r}, vars(cell))
thread = threading.Thread(target=asyncio.run, args=[kernel()])
thread.start()
thread.join()
exec({script!r}.splitlines()[-1], vars(cell))
print(*sys.stdout.getvalue().splitlines()[::2], sep="\\n", file=real)
"""
FORK = """
import os, sys
from core import BackendError
if not os.fork():
    try:
        llm.generate([5])
    except BackendError as error:
        print(error, flush=True)
    sys.exit()
os.wait()
"""


@pytest.mark.slow
@pytest.mark.parametrize("host", ["script", "notebook"])
def test_ranks_start_from(host, tiny_folder, tiny, plugin_folder, tmp_path):
    script = SCRIPT.format(folder=str(tiny_folder), prompt=[5])
    (tmp_path / "script.py").write_text(script)
    arguments = {
        "script": [tmp_path / "script.py"],
        "notebook": ["-c", NOTEBOOK.format(script=script)],
    }
    done = run_python(*arguments[host], path=[plugin_folder, ROOT], cwd=tmp_path)
    assert done.stdout.splitlines() == ["started", str(tokens(tiny, [[5]])[0])], done.stderr
    assert done.returncode == 0 and "Traceback" not in done.stderr
    assert [alive(rank["pid"]) for rank in plugins.started()] == [False, False]


@pytest.mark.slow
def test_ranks_start_from_a_command_and_a_fork_leaves_them_be(tiny_folder, tiny, plugin_folder):
    script = SCRIPT.format(folder=str(tiny_folder), prompt=[5])
    done = run_python("-c", script + FORK + script.splitlines()[-1], path=[plugin_folder, ROOT])
    _, before, error, after = done.stdout.splitlines()
    assert before == after == str(tokens(tiny, [[5]])[0])
    assert "only the process that started them" in error


@pytest.mark.slow
def test_killing_the_parent_leaves_nothing(tiny_folder, plugin_folder, tmp_path):
    plugins.direct(rank=1, when="step", fault="wait", helper=True)
    script = SCRIPT.format(folder=str(tiny_folder), prompt=[plugins.TRIGGER])
    paths = {"PYTHONPATH": f"{plugin_folder}{os.pathsep}{ROOT}", "TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", script], env=os.environ | paths) as parent:
        try:
            eventually((plugins.scene() / "waiting").exists)
            os.kill(plugins.started()[1]["pid"], signal.SIGSTOP)
        finally:
            parent.kill()
    pids = [rank[key] for rank in plugins.started() for key in ("pid", "helper")]
    eventually(lambda: not any(map(alive, pids)))
    assert not list(tmp_path.iterdir())


def test_ctrl_c_anywhere_in_a_step(tiny_folder, tiny, caplog, nothing_left):
    plugins.direct(rank=1, when="step", fault="wait")
    llm = split(tiny_folder, distributed_timeout_seconds=30)
    assert caplog.messages.count("All of 2 ranks say this") == 1

    def interrupt_the_wait():
        eventually((plugins.scene() / "waiting").exists)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        threading.Thread(target=interrupt_the_wait).start()
        set_off(llm)
    (plugins.scene() / "go").touch()
    assert set_off(llm) == set_off(tiny)

    places, params = [], SamplingParams(temperature=0, max_tokens=1)
    expected = traced(lambda: tokens(llm, [[5], [6]], params), places.append)
    in_executor = {place for place in places if "executor/distributed" in place[0].co_filename}
    assert in_executor
    for place in in_executor:
        for skip in {0, min(places.count(place) - 1, 1)}:
            countdown = iter(range(skip))

            def interrupt(here, place=place, countdown=countdown):
                if here == place and next(countdown, None) is None:
                    raise KeyboardInterrupt

            # Whether a wait reaches a given line depends on how soon the ranks answer.
            with contextlib.suppress(KeyboardInterrupt):
                traced(lambda: tokens(llm, [[7] * 9], params), interrupt, only=place[0])
            assert tokens(llm, [[5], [6]], params) == expected, place
    llm.close()


@pytest.mark.slow
def test_each_replica_has_its_own_share_of_the_host(tiny_folder):
    plugins.direct(memory={"total": 64 << 20, "free": 64 << 20})

    def blocks(replicas):
        config = EngineConfig(model=tiny_folder, device="quick", data_parallel_size=replicas)
        runner = launch(config, replicas - 1)[-1].runner
        runner.close()
        return runner.blocks

    alone, shared = blocks(1), blocks(4)
    assert alone / 8 < shared <= alone / 4
    assert [rank["slot"] for rank in plugins.started()] == [None, "3/4"]
    assert "TEST_SLOT" not in os.environ


def test_without_ray_the_install_command_is_given(tiny_folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ValueError, match="pip install ray"):
        LLM(tiny_folder, distributed_executor_backend="ray")


@pytest.mark.parametrize("missing", ["ENABLE_RAY_CLUSTER", "start_api_server"])
def test_a_ray_whose_probes_cannot_be_switched_off_is_not_started(monkeypatch, missing):
    constants, node = SimpleNamespace(ENABLE_RAY_CLUSTER=True), SimpleNamespace(start_api_server=1)
    delattr(constants if hasattr(constants, missing) else node, missing)
    private = SimpleNamespace(ray_constants=constants, node=SimpleNamespace(Node=node))
    ray = SimpleNamespace(__version__="9", is_initialized=lambda: False, _private=private)
    monkeypatch.setitem(sys.modules, "ray", ray)
    monkeypatch.setenv("RAY_ADDRESS", "local")
    session = runpy.run_module("core.executor.distributed.ray.session")["ray_session"](
        EngineConfig(model="any")
    )
    with pytest.raises(BackendError, match=f"Ray 9 .*{missing}.*ray start --head"), session:
        pass
