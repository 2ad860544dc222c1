"""A rank's main loop: create a worker, then run the driver's commands until it disconnects."""

from __future__ import annotations

import contextlib
import faulthandler
import logging
import os
import pickle
import select
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from core.errors import TooLittleMemory
from core.executor import rank_state
from core.executor.discovery import find_plugin
from core.executor.distributed import serialization
from core.executor.optional_methods import can_redraw, load_graph, size_groups, update_weights
from core.executor.workers import MODEL, Workers
from core.plugin import Rank, StepResult, Weight
from core.utils.processes import Channel
from core.weights.progress import loading

STACK_SIGNAL = signal.SIGUSR1
SPIN_SECONDS = 2e-3
"""How long to busy-wait for a command, as waking is slow. It outlasts the gap between steps."""


class RankError(NamedTuple):
    report: str
    """The exception and its traceback."""
    while_waiting: bool
    """Raised while waiting for another rank, so probably a result of that rank's failure."""
    lacks_memory: bool = False


def main(parent: Channel) -> None:
    _, (link, stacks, state), _, _ = socket.recv_fds(parent.socket, 1, 3)
    for descriptor in link, stacks, state:
        os.set_inheritable(descriptor, False)
    rank_state.publish_to(state)
    # faulthandler needs no GIL, so it also works in native code that has crashed or hangs.
    faulthandler.enable(stacks, all_threads=False)
    # Any thread may get the signal, such as the first to wake in a process that was frozen.
    faulthandler.register(STACK_SIGNAL, stacks, all_threads=True)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [STACK_SIGNAL])  # The mask is inherited.
    driver = DriverConnection(socket.socket(fileno=link))
    logging.captureWarnings(True)
    logging.getLogger().addHandler(driver)
    with contextlib.suppress(DriverDisconnected):
        _serve(driver)


class DriverDisconnected(Exception):
    """The driver has closed its end of the connection."""


class DriverConnection(logging.Handler):
    """The connection to the driver, which also carries this process's log records."""

    def __init__(self, link: socket.socket) -> None:
        super().__init__()
        link.setblocking(True)
        self._channel = Channel(link)
        self._poller = select.poll()
        self._poller.register(link, select.POLLIN)
        os.register_at_fork(after_in_child=link.close)  # A copy would hide this rank's death.

    def receive_command(self) -> tuple[Any, ...]:
        rank_state.put(rank_state.IDLE)
        stop = time.perf_counter() + SPIN_SECONDS
        while not self._poller.poll(0):
            if time.perf_counter() < stop:
                os.sched_yield()
            else:
                with _without_preempting():
                    self._poller.poll()
        try:
            data = self._channel.receive_bytes()
        except EOFError:
            raise DriverDisconnected from None
        rank_state.put(rank_state.BUSY)  # Unpickling a graph reads its files, which may hang.
        command: tuple[Any, ...] = pickle.loads(data)
        return command

    def send(self, kind: str, content: Any) -> None:
        try:
            self._channel.send((kind, content))
        except OSError:
            raise DriverDisconnected from None

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(DriverDisconnected):
            self.send("log", (record.name, record.levelno, self.format(record)))


@contextlib.contextmanager
def _without_preempting() -> Iterator[None]:
    """A rank that preempted the driver on waking would delay the step for the other ranks."""
    if sys.platform != "linux" or os.sched_getscheduler(0) != os.SCHED_OTHER:
        yield
        return
    with contextlib.suppress(OSError):  # Some sandboxes forbid it, which costs only time.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    yield
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def _serve(driver: DriverConnection) -> None:
    # Closing a communicator may block, so the parts of a worker that failed wait for its report.
    workers, leftovers = None, contextlib.ExitStack()
    try:
        device, rank, log_level = driver.receive_command()
        logging.getLogger().setLevel(log_level)
        workers = RankWorkers(device, rank, leftovers)
        driver.send("reply", (0, None))
        in_flight: dict[str, dict[int, Callable[[], StepResult]]] = {}
        while True:
            method, *arguments = driver.receive_command()
            if method in ("step", "redraw"):
                serial, name, plan, collect_now = arguments
                collect = getattr(workers[name], method)(serialization.restore(plan))
                # The driver collects none but the last two. It has abandoned any before them.
                last = [*in_flight.get(name, {}).items()][-1:]
                in_flight[name] = dict([*last, (serial, collect)])
                if not collect_now:
                    continue
            elif method == "collect":
                serial, name = arguments
            else:
                serial, name, *rest = arguments
                driver.send("reply", (serial, workers.call(name, method, rest)))
                del arguments, rest  # New weights would otherwise stay until the next command.
                continue
            result = in_flight[name].pop(serial)()
            if rank.samples or name != MODEL:
                driver.send("result", (serial, serialization.flatten(result)))
    except DriverDisconnected:
        raise
    except BaseException as error:
        report = f"{type(error).__name__}: {error}\n\n{traceback.format_exc().rstrip()}"
        is_waiting = rank_state.get() == rank_state.WAITING
        failure = RankError(report, is_waiting, isinstance(error, TooLittleMemory))
        # Exiting now would make the other ranks fail too, and hide which failed first.
        while True:
            driver.send("error", failure)  # Repeated, since Ctrl-C may make the driver drop one.
            leftovers.close()
            driver.receive_command()
    finally:
        leftovers.close()
        if workers is not None:
            workers.close()


class RankWorkers(Workers):
    """A rank's shard of the model, and the whole models that the driver puts beside it."""

    def __init__(self, device: str, rank: Rank, leftovers: contextlib.ExitStack) -> None:
        plugin = find_plugin(device)
        backend = plugin.load()
        with plugin.wrap_errors("give a rank its environment"):
            os.environ.update(backend.environment(rank))
        alone = replace(rank, index=0, size=1, stages=1, rendezvous="", hosts=())
        worker = plugin.start(backend, rank, leftovers)
        super().__init__(worker, lambda: plugin.start(backend, alone))
        self._shows_progress = not rank.local_index  # One progress bar per host.
        self._weights: dict[str, list[Weight]] = {}

    def call(self, name: str, method: str, arguments: list[Any]) -> Any:
        worker = self[name]
        if method == "load":
            weights = self._weights[name] = arguments[0].weights
            bar = loading(sum(weight.size for weight in weights))
            with bar if self._shows_progress else contextlib.nullcontext():
                return load_graph(worker, *arguments)
        if method == "size_groups":
            return size_groups(worker, *arguments)
        if method == "update_weights":
            changes = {self._weights[name][index]: new for index, new in arguments[0].items()}
            return update_weights(worker, changes)
        if method == "can_redraw":
            return can_redraw(worker)
        if method == "run":
            return worker.step(*arguments)()
        return getattr(worker, method)(*arguments)
