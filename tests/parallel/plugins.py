"""Plugins for the tests. None holds executor code; `Faulty` only injects scripted faults."""

import ctypes
import json
import logging
import os
import re
import socket
import subprocess
import time
from dataclasses import replace
from pathlib import Path

from tests.support import write_plugin

TRIGGER = 111
"""A step that begins with this token sets off a fault of steps."""

SOURCE = """
from core.plugin import Backend, hookimpl
from tests.parallel import plugins

@hookimpl
def core_backend():
    return {}
"""
BACKENDS = {
    "dynamic": "worker='core.testing.simulated:dynamic_worker'",
    "static": "worker='core.testing.simulated:static_worker'",
    "faulty": "worker='tests.parallel.plugins:on_torch'",
    "ahead": "worker='tests.engine.overlapping:on_torch'",
    "redrawing": "worker='core.testing.simulated:overlapping_worker'",
    "liar": "communicator='tests.parallel.plugins:liar'",
}


def install(folder):
    """They are installed once `folder` is on the path."""
    for name, parts in BACKENDS.items():
        backend = f"Backend(name={name!r}, api=1, priority=-1, {parts})"
        write_plugin(folder, name, SOURCE.format(backend))
    write_plugin(folder, "quick", SOURCE.format("plugins.quick_backend('quick')"))
    write_plugin(folder, "twin", SOURCE.format("plugins.twin_backend()"))


def quick_backend(name, **fields):
    """The CPU plugin with faults. Its ranks start without torch."""
    from core_plugin_cpu import core_backend

    backend = core_backend()

    def environment(rank):
        slot, limit = f"{rank.local_index}/{rank.local_size}", os.environ.get("OMP_NUM_THREADS", "")
        return {**backend.environment(rank), "TEST_SLOT": slot, "TEST_THREAD_LIMIT": limit}

    fields = {"priority": -1, "environment": environment, **fields}
    return replace(backend, name=name, worker=f"{__name__}:on_cpu", **fields)


def twin_backend():
    """Two devices, of which each rank is shown only its own."""
    return quick_backend(
        "twin",
        device_count=lambda: len(os.environ.get("TEST_VISIBLE", "0,1").split(",")),
        environment=lambda rank: {"TEST_VISIBLE": str(rank.local_index)},
    )


def if_far():
    return None if socket.gethostname() == "far" else "only the far node has one"


def on_cpu(parts):
    from core_plugin_cpu.worker import CpuWorker

    return Faulty(CpuWorker(parts), parts.rank)


def on_torch(parts):
    from core.reference import TorchWorker

    return Faulty(TorchWorker(parts), parts.rank)


def liar(rank):
    """Gives its input back, as a misconfigured runtime does."""
    from core.reference import TorchCommunicator

    communicator = TorchCommunicator(rank)
    communicator.all_reduce = lambda x: x
    return communicator


def scene():
    """The folder through which a test and its ranks talk."""
    return Path(os.environ["TEST_SCENE"])


def direct(**script):
    """Tell the ranks that start next what to do: `rank`, `when` and `fault`, and the like."""
    for path in scene().iterdir():
        path.unlink()
    (scene() / "script").write_text(json.dumps(script))


def started():
    """The facts that each rank has recorded about itself, in rank order."""
    facts = [json.loads(path.read_text()) for path in scene().glob("rank.*")]
    return sorted(facts, key=lambda rank: (rank["index"], rank["local_index"]))


def await_file(name):
    while not (scene() / name).exists():
        time.sleep(0.005)


def hang_with_the_gil():
    ctypes.PyDLL(None).sleep(3600)  # It keeps the GIL, as a stuck kernel may.
    hang_with_the_gil()


def send():
    """Not a communicator's method, whatever its name suggests."""
    hang_with_the_gil()


def acme_kernel():
    raise OSError("acme error 42")


FAULTS = {
    "raise": acme_kernel,
    "exit": lambda: os._exit(7),
    "crash": lambda: ctypes.string_at(0),
    "hang": hang_with_the_gil,
    "hang in send": send,
    "wait": lambda: ((scene() / "waiting").touch(), await_file("go")),
}


class Faulty:
    def __init__(self, worker, rank):
        self._worker, self._rank, self._parts = worker, rank, 0
        self._script = json.loads((scene() / "script").read_text())
        self.start, self.close = worker.start, worker.close
        facts = {"pid": os.getpid(), "slot": os.environ.get("TEST_SLOT"), **vars(rank)}
        if self._script.get("helper"):
            facts["helper"] = subprocess.Popen(["sleep", "600"]).pid
        facts |= {"host": socket.gethostname(), "limit": os.environ.get("TEST_THREAD_LIMIT")}
        facts["shared"] = re.findall(r"/dev/shm/\S+", Path("/proc/self/maps").read_text())
        (scene() / f"rank.{os.getpid()}").write_text(json.dumps(facts))
        self._act("create")

    def capabilities(self):
        own = self._worker.capabilities()
        ops = own.ops.difference(self._script.get("lacks", ()))
        return replace(own, ops=ops, **self._script.get("capabilities", {}))

    def memory(self):
        return replace(self._worker.memory(), **self._script.get("memory", {}))

    def load(self, graph, settings):
        logging.getLogger("acme").warning("All of %d ranks say this", self._rank.size)
        self._act("load")
        return self._worker.load(graph, settings)

    def step(self, plan):
        if self._script.get("hold_at") in plan.batch.cached.tolist():
            (scene() / f"held.{os.getpid()}").touch()
            await_file("go")
        if plan.batch.tokens[0] == TRIGGER:
            self._act("step")
            if self._script.get("overlap"):
                self._insist_on_overlap()
        return self._worker.step(plan)

    def _insist_on_overlap(self):
        """The last stage ends its first batch only once the first stage is in its second."""
        self._parts += 1
        if (self._rank.index, self._parts) == (0, 2):
            (scene() / "second begun").touch()
        if self._rank.samples and self._parts == 1:
            step = self._worker.step
            self._worker.step = lambda plan: (step(plan), await_file("second begun"))[0]

    def _act(self, when):
        if (self._script.get("rank"), self._script.get("when")) == (self._rank.index, when):
            FAULTS[self._script["fault"]]()
