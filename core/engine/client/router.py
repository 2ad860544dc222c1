"""The books of open requests: which replica has each, and who waits for its outputs."""

from __future__ import annotations

import itertools
import os
import threading
from collections import defaultdict
from dataclasses import dataclass

from core.engine.client import load_balancing
from core.engine.client.inflight import InflightRequest
from core.engine.client.messages import Abort, Load, Report, ResetPrefixCache, Submit, pack
from core.engine.client.metrics import EngineMetrics
from core.engine.client.replica import Replica
from core.engine.client.stream import Stream, wake
from core.engine.request import Request
from core.errors import BackendError
from core.outputs import RequestOutput

MAX_LOSSES = 5
"""A request that gets no further while this many engines die may be what kills them."""


@dataclass
class ReplicaState:
    """A replica that is up."""

    replica: Replica
    metrics: EngineMetrics
    backlog: load_balancing.Backlog


class Router:
    """Any thread may call it, and none is made to wait for an engine."""

    def __init__(self, routed: bool) -> None:
        self.error: Exception | None = None
        """Why no more requests are taken."""
        self._routed, self._owner = routed, os.getpid()
        self._replica_states: dict[int, ReplicaState] = {}
        self._inflight: dict[str, InflightRequest] = {}
        self._pauses = itertools.count()
        # Re-entrant, since the garbage collector may close a stream on any thread at any time.
        self._lock = threading.RLock()

    @property
    def replica_states(self) -> int:
        return len(self._replica_states)

    @property
    def is_inherited(self) -> bool:
        """By a forked child, which has neither the threads nor the sockets that serve it."""
        return os.getpid() != self._owner

    def submit(self, requests: list[Request]) -> Stream:
        """From a coroutine, whose event loop the stream then belongs to."""
        self.check()
        stream = Stream(len(requests), sum(r.resolved.params.n for r in requests), self._resume)
        inflights = [InflightRequest.issue(request, stream) for request in requests]
        for inflight in inflights if self._routed else ():
            inflight.keys = load_balancing.prefix_keys(
                inflight.request.prompt_tokens, inflight.request.salt
            )
        with self._lock:
            self.check()
            self._inflight |= {inflight.request.id: inflight for inflight in inflights}
            self._send(inflights)
        return stream

    def check(self) -> None:
        """Raises `BackendError` once it has been shut."""
        if self.is_inherited:
            raise BackendError("This engine belongs to the parent process; make it after the fork")
        if self.error:
            raise BackendError(str(self.error))

    def abort(self, ids: list[str], error: Exception | None = None) -> None:
        """End requests now, with `error` or else the finish reason "abort"."""
        if self.is_inherited:
            return
        with self._lock:
            inflights = [inflight for id in ids if (inflight := self._inflight.get(id))]
            for index, own in _by_replica(inflights).items():
                self._replica_states[index].replica.send(Abort([each.name for each in own]))
            for inflight in inflights:
                self._deliver(inflight, inflight.aborted(), error)
        wake(inflight.stream for inflight in inflights)

    def reset_prefix_cache(self) -> None:
        with self._lock:
            for replica_state in self._replica_states.values():
                replica_state.replica.send(ResetPrefixCache())

    def shut(self, error: Exception) -> None:
        """Fail every open request, and all that come later."""
        with self._lock:
            self.error = self.error or error
            self.abort(list(self._inflight), BackendError(str(self.error)))

    def replica_up(self, index: int, replica_state: ReplicaState) -> None:
        with self._lock:
            self._replica_states[index] = replica_state
            waiting = [inflight for inflight in self._inflight.values() if inflight.replica is None]
            self._send([inflight for inflight in waiting if not inflight.stream.paused])

    def replica_down(self, index: int, error: Exception) -> None:
        """Its requests go on elsewhere, or wait for a replica to come up."""
        with self._lock:
            orphans = [
                inflight for inflight in self._inflight.values() if inflight.replica == index
            ]
            for inflight in orphans:
                inflight.losses += 1
                inflight.moved = True
            blamed = BackendError(f"{MAX_LOSSES} replicas died with this request. {error}")
            self.abort([t.request.id for t in orphans if t.losses == MAX_LOSSES], blamed)
            self._replica_states.pop(index).metrics.note_load(Load())
            for inflight in orphans:
                inflight.replica = None
            self._send([inflight for inflight in orphans if inflight.losses < MAX_LOSSES])

    def report(self, index: int, report: Report) -> None:
        streams: dict[Stream, bool] = {}  # Whether each was full already, so its reader is behind.
        with self._lock:
            self._replica_states[index].metrics.note_load(report.load)
            for name, error in report.errors.items():
                if inflight := self._named(name):
                    self.abort([inflight.request.id], error)
            for output in report.outputs:
                if inflight := self._named(output.request_id):
                    streams.setdefault(inflight.stream, inflight.stream.is_full)
                    self._deliver(inflight, output)
            for stream, is_behind in streams.items():
                if is_behind and not stream.paused:
                    self._pause(stream)
        wake(streams)

    def _named(self, name: str) -> InflightRequest | None:
        """None if the request has been aborted or paused since the engine was given it."""
        inflight = self._inflight.get(name.partition("/")[0])
        return inflight if inflight and inflight.name == name else None

    def _pause(self, stream: Stream) -> None:
        """Take the requests of a reader that has fallen behind off their engines."""
        stream.paused = True
        inflights = [inflight for inflight in self._inflight.values() if inflight.stream is stream]
        for index, own in _by_replica(inflights).items():
            replica_state = self._replica_states[index]
            replica_state.replica.send(Abort([inflight.name for inflight in own]))
            for inflight in own:
                replica_state.backlog.work -= inflight.work
                replica_state.backlog.sequences -= len(inflight.delivered)
                inflight.name = f"{inflight.request.id}/{next(self._pauses)}"
                inflight.replica, inflight.moved = None, True

    def _resume(self, stream: Stream) -> None:
        with self._lock:
            stream.paused = False
            self._send(
                [inflight for inflight in self._inflight.values() if inflight.stream is stream]
            )

    def _deliver(
        self, inflight: InflightRequest, output: RequestOutput, error: Exception | None = None
    ) -> None:
        inflight.record(output)
        if inflight.replica is not None:
            replica_state = self._replica_states[inflight.replica]
            replica_state.metrics.note_output(inflight, output, failed=error is not None)
            work = 0 if output.finished else load_balancing.SEQUENCE_COST * len(inflight.delivered)
            replica_state.backlog.work += work - inflight.work
            replica_state.backlog.sequences -= len(inflight.delivered) * output.finished
            inflight.work = work
        if output.finished:
            self._inflight.pop(inflight.request.id, None)
        inflight.stream.add(error or output)

    def _send(self, inflights: list[InflightRequest]) -> None:
        for inflight in inflights if self._replica_states else ():
            self._route(inflight)
        for index, own in _by_replica(inflights).items():
            requests = [inflight.remainder() for inflight in own]
            slow = any(request.resolved.params.structured_outputs for request in requests)
            ids = [request.id for request in requests]
            self._replica_states[index].replica.send(Submit(ids, pack(requests), slow))

    def _route(self, inflight: InflightRequest) -> None:
        backlogs = {
            index: replica_state.backlog for index, replica_state in self._replica_states.items()
        }
        index, uncached = load_balancing.choose(
            backlogs, len(inflight.request.prompt_tokens), inflight.keys
        )
        inflight.replica = index
        inflight.work = uncached + load_balancing.SEQUENCE_COST * len(inflight.delivered)
        backlogs[index].work += inflight.work
        backlogs[index].sequences += len(inflight.delivered)
        backlogs[index].remember(inflight.keys)


def _by_replica(inflights: list[InflightRequest]) -> dict[int, list[InflightRequest]]:
    groups = defaultdict(list)
    for inflight in inflights:
        if inflight.replica is not None:
            groups[inflight.replica].append(inflight)
    return groups
