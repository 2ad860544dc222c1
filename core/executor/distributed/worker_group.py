"""The ranks of one model as a single worker, however they were started."""

from __future__ import annotations

import contextlib
import logging
import os
import pickle
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Protocol

from core.config import EngineConfig
from core.errors import BackendError, TooLittleMemory
from core.executor.distributed import serialization
from core.executor.distributed.failure_report import describe_failure
from core.executor.distributed.rank_process import RankStatus
from core.executor.distributed.shards import Shards
from core.executor.distributed.side_worker import SideWorker
from core.executor.distributed.sockets import RankSockets
from core.executor.distributed_worker import DistributedWorker, common_capabilities, total_footprint
from core.executor.memory import Pool
from core.executor.workers import MODEL
from core.graph.nodes import Graph
from core.graph.sharding import shard
from core.plugin import (
    Capabilities,
    Footprint,
    GroupSizes,
    Memory,
    Rank,
    Settings,
    Shape,
    StepPlan,
    StepResult,
    Weight,
    Worker,
)

LOADING_FACTOR = 10
MIN_LOADING_SECONDS = 60.0
"""Each phase of startup may take `LOADING_FACTOR` times a step's timeout, and at least this."""
CLOSING_SECONDS = 5.0
GRACE_SECONDS = 0.2
"""How long to keep collecting the other ranks' messages after the first sign of a failure."""
MAX_REMEMBERED_LOGS = 10_000


class RankController(Protocol):
    """A `RankProcess`, here or on another host."""

    alarm: int | None
    """A descriptor that becomes readable if the remote `RankProcess` itself is lost."""

    def launch(self) -> None: ...

    def examine(self, link_closed: bool) -> RankStatus: ...

    def stop(self, timeout: float) -> None: ...


@dataclass(frozen=True)
class RankHandle:
    """What the driver holds of one rank, from before the rank is launched."""

    rank: Rank
    link: socket.socket
    process: RankController
    address: str = ""
    """The IP address of the rank's host, in a cluster."""


class WorkerGroup(DistributedWorker):
    """Waits on all ranks together, with a timeout, and stops them all at the first failure.

    Ranks start when they are first needed, so a model that cannot be sharded starts none.
    """

    def __init__(
        self,
        config: EngineConfig,
        device: str,
        create_handles: Callable[[], Sequence[RankHandle]],
        release: Callable[[], None] = lambda: None,
    ) -> None:
        """`release` frees the executor's reserved resources, once the ranks have stopped."""
        self._config, self._device = config, device
        self._create_handles, self._release = create_handles, release
        self._handles: Sequence[RankHandle] = ()
        self._sockets: RankSockets | None = None
        self._owner = os.getpid()
        self._stop_reason: str | None = None
        """Why the group can no longer be used."""
        self._calling = False
        self._overlaps = False
        """If True, a rank collects a step only on command, and meanwhile can begin the next."""
        self._warm: set[tuple[str, str, Shape | None]] = set()
        """Each worker, method and shape that has run. The first call may have to compile."""
        self._serial = 0
        self._results: dict[int, list[Any]] = {}
        self._calls = 0
        """Numbers the calls, so that the late reply to an interrupted one is told apart."""
        self._replies: dict[int, Any] = {}
        self._shards: dict[str, Shards] = {}
        self._logged: set[tuple[str, int, str]] = set()
        self._step_seconds = config.distributed_timeout_seconds
        self._loading_seconds = max(LOADING_FACTOR * self._step_seconds, MIN_LOADING_SECONDS)

    def shard_graph(self, graph: Graph) -> list[Graph]:
        return shard(graph, self._config.tensor_parallel_size, self._config.pipeline_parallel_size)

    def capabilities(self) -> Capabilities:
        capabilities = common_capabilities(self._call_all("capabilities"))
        # In a pipeline, the stage that samples a token is not the one that embeds it.
        self._overlaps = capabilities.overlaps and self._config.pipeline_parallel_size == 1
        return replace(capabilities, overlaps=self._overlaps)

    def memory(self) -> Memory:
        memories = [pool.memory for pool in self.pools()]
        return Memory(
            total=sum(memory.total for memory in memories),
            free=sum(memory.free for memory in memories),
            shared=any(memory.shared for memory in memories),
        )

    def pools(self) -> list[Pool]:
        memories: list[Memory] = self._call_all("memory")
        users: dict[str | int, list[int]] = {}
        for index, (handle, memory) in enumerate(zip(self._handles, memories, strict=True)):
            users.setdefault(handle.address if memory.shared else index, []).append(index)
        pools = []
        for ranks in users.values():
            memory = min((memories[index] for index in ranks), key=lambda each: each.free)
            replicas = self._handles[ranks[0]].rank.local_size // len(ranks) if memory.shared else 1
            pools.append(Pool(memory, tuple(ranks), replicas))
        return pools

    def load(self, graph: Graph, settings: Settings) -> Footprint:
        sizes = self._config.tensor_parallel_size, self._config.pipeline_parallel_size
        self.footprints = self.load_shards(MODEL, Shards(graph, *sizes), settings)
        return total_footprint(self.footprints)

    def update_weights(self, changes: Mapping[Weight, Weight], name: str = MODEL) -> None:
        for parts in self._shards[name].divide(changes):
            if not all(self.call(name, "update_weights", [(part,) for part in parts])):
                raise NotImplementedError("A rank cannot change these weights in place")

    def beside(self, name: str) -> Worker:
        return SideWorker(self, name)

    def load_shards(self, name: str, shards: Shards, settings: Settings) -> list[Footprint]:
        self._shards[name] = shards
        loads = [(graph, settings) for graph in shards.graphs]
        return self.call(name, "load", loads, f"load the {name}")

    def call(
        self, name: str, method: str, arguments: Sequence[tuple[Any, ...]], task: str = ""
    ) -> list[Any]:
        """Call a method of the worker `name`, in as many ranks as have `arguments`."""
        self._live_sockets()  # Launches the ranks at the first call.
        self._calls += 1
        calls = [(method, self._calls, name, *each) for each in arguments]
        other_hosts = self._config.distributed_executor_backend == "ray"
        commands = serialization.dumps_with_files(calls, other_hosts)
        return self._call(commands, task or f"answer {method}()")

    def size_groups(self, sizes: GroupSizes) -> None:
        self._call_all("size_groups", sizes)

    def start(self, blocks: int) -> None:
        self._call_all("start", blocks)

    def step(self, plan: StepPlan) -> Callable[[], StepResult]:
        return self.begin(MODEL, "step", plan, self._overlaps)

    def can_redraw(self) -> bool:
        return all(self._call_all("can_redraw"))

    def redraw(self, plan: StepPlan) -> Callable[[], StepResult]:
        return self.begin(MODEL, "redraw", plan, self._overlaps)

    def begin(
        self, name: str, method: str, plan: StepPlan, overlaps: bool
    ) -> Callable[[], StepResult]:
        """Call `step` or `redraw` of the worker `name`, in the ranks that have that worker."""
        sockets = self._live_sockets()
        ranks = len(self._handles) if name == MODEL else 1
        serial = self._serial = self._serial + 1
        command = (method, serial, name, serialization.flatten(plan), not overlaps)
        sockets.send([pickle.dumps(command, pickle.HIGHEST_PROTOCOL)] * ranks)

        def collect() -> StepResult:
            if overlaps:
                self._live_sockets().send([pickle.dumps(("collect", serial, name))] * ranks)
            kind = name, method, plan.batch.shape
            seconds = self._step_seconds if kind in self._warm else self._loading_seconds
            self._wait(lambda: serial in self._results, seconds, "finish a step")
            self._warm.add(kind)
            result: StepResult = serialization.restore(self._results[serial])
            # Earlier steps that were never collected have been abandoned.
            self._results = {later: flat for later, flat in self._results.items() if later > serial}
            return result

        return collect

    def check(self) -> None:
        while self._poll(0):
            pass

    def close(self) -> None:
        self._stop("These ranks have been closed", 0 if self._calling else CLOSING_SECONDS)

    def _live_sockets(self) -> RankSockets:
        if os.getpid() != self._owner:
            raise BackendError("Ranks obey only the process that started them; make a new LLM here")
        if self._stop_reason:
            raise BackendError(self._stop_reason)
        return self._sockets or self._launch()

    def _launch(self) -> RankSockets:
        handles = self._handles = self._create_handles()
        alarms = {h.process.alarm: h.rank.index for h in handles if h.process.alarm is not None}
        self._sockets = RankSockets([handle.link for handle in handles], alarms)
        for handle in handles:
            handle.process.launch()
        level = logging.getLogger("core").getEffectiveLevel()
        commands = [pickle.dumps((self._device, handle.rank, level)) for handle in handles]
        self._call(commands, "start")
        return self._sockets

    def _call_all(self, method: str, *arguments: Any) -> list[Any]:
        self._live_sockets()  # Launches the ranks at the first call.
        return self.call(MODEL, method, [arguments] * len(self._handles))

    def _call(self, commands: list[bytes], task: str) -> list[Any]:
        sockets = self._live_sockets()
        replies = self._replies = {}
        self._calling = True
        sockets.send(commands)
        self._wait(lambda: len(replies) == len(commands), self._loading_seconds, task)
        self._calling = False
        return [replies[rank] for rank in range(len(commands))]

    def _wait(self, done: Callable[[], bool], seconds: float, task: str) -> None:
        self._live_sockets()  # Raises if the group has stopped.
        left = seconds
        while not done():
            if left <= 0:
                remedy = "if it is only slow, raise distributed_timeout_seconds"
                self._fail([], f"did not {task} within {seconds:g} s; {remedy}")
            began, tick = time.monotonic(), min(left, seconds / 4, 1)
            self._poll(tick)
            # Time for which this process was suspended does not count towards the timeout.
            left -= min(time.monotonic() - began, tick)

    def _poll(self, seconds: float) -> bool:
        """Handle the ranks' pending messages. Returns whether there were any."""
        messages = self._live_sockets().receive(seconds)
        for at, (rank, (kind, content)) in enumerate(messages):
            if kind == "result":
                self._results[content[0]] = content[1]
            elif kind == "reply":
                if content[0] == self._calls:
                    self._replies[rank] = content[1]
            elif kind == "log":
                self._log(content)
            else:
                self._fail(messages[at:], "stopped answering")
        return bool(messages)

    def _log(self, entry: tuple[str, int, str]) -> None:
        """Log each distinct record once, since the ranks mostly log the same."""
        if entry not in self._logged:
            if len(self._logged) >= MAX_REMEMBERED_LOGS:
                self._logged.clear()
            self._logged.add(entry)
            logging.getLogger(entry[0]).log(entry[1], "%s", entry[2])

    def _fail(self, messages: list[tuple[int, Any]], symptom: str) -> NoReturn:
        reason = "A rank has failed"
        try:
            reason = self._diagnose(messages, symptom)
        finally:
            self._stop(reason, 0)
        lacks_memory = any(kind == "error" and what.lacks_memory for _, (kind, what) in messages)
        raise (TooLittleMemory if lacks_memory else BackendError)(reason)

    def _diagnose(self, messages: list[tuple[int, Any]], symptom: str) -> str:
        time.sleep(GRACE_SECONDS)
        messages += self._live_sockets().receive(0)
        errors, closed = {}, set()
        for rank, (kind, content) in messages:
            if kind == "error":
                errors[rank] = content
            elif kind == "lost":
                closed.add(rank)
            elif kind == "log":
                self._log(content)

        def examine(handle: RankHandle) -> RankStatus:
            return handle.process.examine(handle.rank.index in closed)

        with ThreadPoolExecutor(len(self._handles)) as threads:
            statuses = list(threads.map(examine, self._handles))
        names = [f"Rank {h.rank.index}{h.address and f' (on {h.address})'}" for h in self._handles]
        return describe_failure(names, statuses, errors, symptom)

    def _stop(self, reason: str, timeout: float) -> None:
        if os.getpid() != self._owner:
            return
        self._stop_reason = self._stop_reason or reason
        if self._sockets:
            self._sockets.close()
        deadline = time.monotonic() + timeout

        def stop(handle: RankHandle) -> None:
            handle.process.stop(max(deadline - time.monotonic(), 0))

        with contextlib.ExitStack() as stack:  # Every callback runs, even if one is interrupted.
            stack.callback(self._release)
            for handle in self._handles:
                stack.callback(stop, handle)
