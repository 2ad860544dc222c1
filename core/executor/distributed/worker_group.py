"""The ranks of one model as a single worker, however they were started."""

from __future__ import annotations

import contextlib
import logging
import os
import pickle
import socket
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NoReturn, Protocol

from core.config import EngineConfig
from core.errors import BackendError
from core.executor.distributed import serialization
from core.executor.distributed.failure_report import describe_failure
from core.executor.distributed.rank_process import RankStatus
from core.executor.distributed.sockets import Links
from core.executor.distributed_worker import DistributedWorker, common_capabilities, total_footprint
from core.executor.memory import Pool
from core.graph.sharding import shard
from core.plugin import (
    Capabilities,
    Footprint,
    Graph,
    Memory,
    Rank,
    Settings,
    Shape,
    StepPlan,
    StepResult,
)

LOADING_FACTOR = 10
MIN_LOADING_SECONDS = 60.0
"""Each part of starting may take `LOADING_FACTOR` times as long as a step, and at least this."""
CLOSING_SECONDS = 5.0
AFTERMATH_SECONDS = 0.2
"""How long to hear the other ranks out after the first sign of a failure."""
MAX_REMEMBERED_LOGS = 10_000


class Keeping(Protocol):
    """A `RankProcess`, here or on another host."""

    alarm: int | None

    def launch(self) -> None: ...

    def examine(self, link_closed: bool) -> RankStatus: ...

    def stop(self, patience: float) -> None: ...


@dataclass(frozen=True)
class RankHandle:
    """A place for a rank, which has not started yet."""

    rank: Rank
    link: socket.socket
    rank_process: Keeping
    address: str = ""
    """Of its host, in a cluster."""


class WorkerGroup(DistributedWorker):
    """Waits on all ranks together, with a deadline, and ends them all at the first failure.

    Ranks start when they are first needed, so a split that cannot work starts none.
    """

    def __init__(
        self,
        config: EngineConfig,
        device: str,
        seating: Callable[[], Sequence[RankHandle]],
        release: Callable[[], None] = lambda: None,
    ) -> None:
        """`release` gives back what the executor has reserved, once the ranks have ended."""
        self._config, self._device = config, device
        self._seating, self._release = seating, release
        self._handles: Sequence[RankHandle] = ()
        self._links: Links | None = None
        self._owner = os.getpid()
        self._ended: str | None = None
        """Why the group can no longer be used."""
        self._calling = False
        self._overlaps = False
        """If so, a rank waits for a step only when told to, and meanwhile can begin the next."""
        self._warm: set[Shape | None] = set()
        """The shapes that have run. The first step of each may have to be compiled."""
        self._serial = 0
        self._results: dict[int, list[Any]] = {}
        self._replies: dict[int, Any] = {}
        self._logged: set[tuple[str, int, str]] = set()
        self._step_seconds = config.distributed_timeout_seconds
        self._loading_seconds = max(LOADING_FACTOR * self._step_seconds, MIN_LOADING_SECONDS)

    def divide(self, graph: Graph) -> list[Graph]:
        return shard(graph, self._config.tensor_parallel_size, self._config.pipeline_parallel_size)

    def capabilities(self) -> Capabilities:
        capabilities = common_capabilities(self._call_all("capabilities"))
        # In a pipeline, the stage that draws a token is not the one that embeds it.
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
        shares = [("load", share, settings) for share in self.divide(graph)]
        orders = serialization.dumps_with_files(
            shares, self._config.distributed_executor_backend == "ray"
        )
        self.footprints = self._call(orders, "load the model")
        return total_footprint(self.footprints)

    def start(self, blocks: int) -> None:
        self._call_all("start", blocks)

    def step(self, plan: StepPlan) -> Callable[[], StepResult]:
        links = self._live_links()
        serial = self._serial = self._serial + 1
        order = ("step", serial, serialization.flatten(plan), not self._overlaps)
        links.send([pickle.dumps(order, pickle.HIGHEST_PROTOCOL)] * len(self._handles))

        def collect() -> StepResult:
            if self._overlaps:
                self._live_links().send([pickle.dumps(("collect", serial))] * len(self._handles))
            shape = plan.batch.shape
            seconds = self._step_seconds if shape in self._warm else self._loading_seconds
            self._wait(lambda: serial in self._results, seconds, "finish a step")
            self._warm.add(shape)
            result: StepResult = serialization.restore(self._results[serial])
            # Any earlier one has been given up.
            self._results = {later: flat for later, flat in self._results.items() if later > serial}
            return result

        return collect

    def check(self) -> None:
        while self._listen(self._live_links(), 0):
            pass

    def close(self) -> None:
        self._end("These ranks have been closed", 0 if self._calling else CLOSING_SECONDS)

    def _live_links(self) -> Links:
        if os.getpid() != self._owner:
            raise BackendError("Ranks obey only the process that started them; make a new LLM here")
        if self._ended:
            raise BackendError(self._ended)
        return self._links or self._launch()

    def _launch(self) -> Links:
        handles = self._handles = self._seating()
        alarms = {
            s.rank_process.alarm: s.rank.index for s in handles if s.rank_process.alarm is not None
        }
        self._links = Links([handle.link for handle in handles], alarms)
        for handle in handles:
            handle.rank_process.launch()
        level = logging.getLogger("core").getEffectiveLevel()
        self._call(
            [pickle.dumps((self._device, handle.rank, level)) for handle in handles], "start"
        )
        return self._links

    def _call_all(self, method: str, *arguments: Any) -> list[Any]:
        self._live_links()
        order = pickle.dumps((method, *arguments))
        return self._call([order] * len(self._handles), f"answer {method}()")

    def _call(self, orders: list[bytes], task: str) -> list[Any]:
        links = self._live_links()
        replies = self._replies = {}
        self._calling = True
        links.send(orders)
        self._wait(lambda: len(replies) == len(orders), self._loading_seconds, task)
        self._calling = False
        return [replies[rank] for rank in range(len(orders))]

    def _wait(self, done: Callable[[], bool], seconds: float, task: str) -> None:
        links, left = self._live_links(), seconds
        while not done():
            if left <= 0:
                remedy = "if it is only slow, raise distributed_timeout_seconds"
                self._fail(links, [], f"did not {task} within {seconds:g} s; {remedy}")
            began, tick = time.monotonic(), min(left, seconds / 4, 1)
            self._listen(links, tick)
            # Time for which this process was suspended is not held against the ranks.
            left -= min(time.monotonic() - began, tick)

    def _listen(self, links: Links, seconds: float) -> bool:
        """Takes in what the ranks have said, if anything."""
        messages = links.receive(seconds)
        for at, (rank, (kind, content)) in enumerate(messages):
            if kind == "result":
                self._results[content[0]] = content[1]
            elif kind == "reply":
                self._replies[rank] = content
            elif kind == "log":
                self._log(content)
            else:
                self._fail(links, messages[at:], "stopped answering")
        return bool(messages)

    def _log(self, entry: tuple[str, int, str]) -> None:
        """Ranks mostly have the same to say, and the user needs it once."""
        if entry not in self._logged:
            if len(self._logged) >= MAX_REMEMBERED_LOGS:
                self._logged.clear()
            self._logged.add(entry)
            logging.getLogger(entry[0]).log(entry[1], "%s", entry[2])

    def _fail(self, links: Links, messages: list[tuple[int, Any]], silence: str) -> NoReturn:
        reason = "A rank has failed"
        try:
            reason = self._investigate(links, messages, silence)
        finally:
            self._end(reason, 0)
        raise BackendError(reason)

    def _investigate(self, links: Links, messages: list[tuple[int, Any]], silence: str) -> str:
        time.sleep(AFTERMATH_SECONDS)
        messages += links.receive(0)
        errors, closed = {}, set()
        for rank, (kind, content) in messages:
            if kind == "error":
                errors[rank] = content
            elif kind == "lost":
                closed.add(rank)
            elif kind == "log":
                self._log(content)

        def examine(handle: RankHandle) -> RankStatus:
            return handle.rank_process.examine(handle.rank.index in closed)

        with ThreadPoolExecutor(len(self._handles)) as threads:
            statuses = list(threads.map(examine, self._handles))
        names = [
            f"Rank {handle.rank.index}{handle.address and f' (on {handle.address})'}"
            for handle in self._handles
        ]
        return describe_failure(names, statuses, errors, silence)

    def _end(self, reason: str, patience: float) -> None:
        if os.getpid() != self._owner:
            return
        self._ended = self._ended or reason
        if self._links:
            self._links.close()
        deadline = time.monotonic() + patience
        with contextlib.ExitStack() as stack:  # Each runs, even if another is interrupted.
            stack.callback(self._release)
            for handle in self._handles:
                stack.callback(
                    lambda rank_process: rank_process.stop(max(deadline - time.monotonic(), 0)),
                    handle.rank_process,
                )
