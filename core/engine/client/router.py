"""Routes requests to replicas and outputs to streams, and moves requests off a dead replica."""

from __future__ import annotations

import itertools
import os
import threading
from collections import defaultdict
from dataclasses import dataclass

from core.engine.client import load_balancing
from core.engine.client.inflight import InflightRequest
from core.engine.client.messages import Abort, EngineStats, Report, ResetPrefixCache, Submit, pack
from core.engine.client.metrics import EngineMetrics
from core.engine.client.replica import Replica
from core.engine.client.stream import Stream, wake
from core.engine.request import Request
from core.errors import BackendError
from core.outputs import RequestOutput

MAX_LOSSES = 5
"""A request fails once this many engines die with it between two tokens: it may be the cause."""


@dataclass
class ReplicaState:
    """A replica that is up."""

    replica: Replica
    metrics: EngineMetrics
    backlog: load_balancing.Backlog


class Router:
    """Tracks the open requests. It is thread-safe, and no method blocks on an engine."""

    def __init__(self, routed: bool) -> None:
        self.error: Exception | None = None
        """Why the router has been shut, if it has."""
        self.refusal: str | None = None
        """Why it takes no requests for now."""
        self._routed, self._owner = routed, os.getpid()
        self._states: dict[int, ReplicaState] = {}
        self._inflight: dict[str, InflightRequest] = {}
        self._pauses = itertools.count()
        # Re-entrant, since the garbage collector may close a stream on any thread at any time.
        self._lock = threading.RLock()

    @property
    def num_replicas_up(self) -> int:
        return len(self._states)

    @property
    def replicas(self) -> list[Replica]:
        """Those that are up."""
        with self._lock:
            return [state.replica for state in self._states.values()]

    @property
    def is_busy(self) -> bool:
        """Whether any request is open, apart from those that wait for a slow reader."""
        with self._lock:
            return any(not each.stream.paused for each in self._inflight.values())

    @property
    def is_inherited(self) -> bool:
        """Whether this is a forked child's copy, which has neither the threads nor the sockets."""
        return os.getpid() != self._owner

    def submit(self, requests: list[Request]) -> Stream:
        """Call this from a coroutine: the stream belongs to the running event loop."""
        self.check()
        stream = Stream(len(requests), sum(r.resolved.params.n for r in requests), self._resume)
        group = [InflightRequest.create(request, stream) for request in requests]
        for each in group if self._routed else ():
            request = each.request
            each.keys = load_balancing.prefix_keys(
                request.prompt_tokens, request.salt, request.images
            )
        with self._lock:
            self.check_awake()
            self._inflight |= {inflight.request.id: inflight for inflight in group}
            self._send(group)
        return stream

    def check(self) -> None:
        """Raise `BackendError` if the router takes no more requests."""
        if self.is_inherited:
            raise BackendError("This engine belongs to the parent process; make it after the fork")
        if self.error:
            raise BackendError(str(self.error))

    def check_awake(self) -> None:
        """Like `check`, but raises also while the engines sleep."""
        self.check()
        if refusal := self.refusal:
            raise BackendError(refusal)

    def abort(self, ids: list[str], error: Exception | None = None) -> None:
        """End requests now, with `error` or else the finish reason "abort"."""
        if self.is_inherited:
            return
        with self._lock:
            group = [inflight for id in ids if (inflight := self._inflight.get(id))]
            for index, own in _by_replica(group).items():
                self._states[index].replica.send(Abort([each.engine_id for each in own]))
            for inflight in group:
                self._deliver(inflight, inflight.aborted(), error)
        wake(inflight.stream for inflight in group)

    def abort_all(self) -> None:
        with self._lock:
            self.abort(list(self._inflight))

    def reset_prefix_cache(self) -> None:
        with self._lock:
            for state in self._states.values():
                state.replica.send(ResetPrefixCache())
            self.forget_prefixes()

    def forget_prefixes(self) -> None:
        with self._lock:
            for state in self._states.values():
                state.backlog.forget_prefixes()

    def shut(self, error: Exception) -> None:
        """Fail every open request, and all that come later."""
        with self._lock:
            self.error = self.error or error
            self.abort(list(self._inflight), BackendError(str(self.error)))

    def replica_up(self, index: int, state: ReplicaState) -> None:
        with self._lock:
            self._states[index] = state
            waiting = [each for each in self._inflight.values() if each.replica is None]
            self._send([each for each in waiting if not each.stream.paused])

    def replica_down(self, index: int, error: Exception) -> None:
        """Resume a dead replica's requests on another, or hold them until one is up."""
        with self._lock:
            orphans = [each for each in self._inflight.values() if each.replica == index]
            for inflight in orphans:
                inflight.losses += 1
                inflight.moved = True
            blamed = BackendError(f"{MAX_LOSSES} replicas died with this request. {error}")
            self.abort([each.request.id for each in orphans if each.losses == MAX_LOSSES], blamed)
            self._states.pop(index).metrics.record_stats(EngineStats())
            for inflight in orphans:
                inflight.replica = None
            self._send([each for each in orphans if each.losses < MAX_LOSSES])

    def report(self, index: int, report: Report) -> None:
        streams: dict[Stream, bool] = {}  # True if already full: that stream's reader is behind.
        with self._lock:
            self._states[index].metrics.record_stats(report.stats)
            for engine_id, error in report.errors.items():
                if inflight := self._find(engine_id):
                    self.abort([inflight.request.id], error)
            for output in report.outputs:
                if inflight := self._find(output.request_id):
                    streams.setdefault(inflight.stream, inflight.stream.is_full)
                    self._deliver(inflight, output)
            for stream, is_behind in streams.items():
                if is_behind and not stream.paused:
                    self._pause(stream)
        wake(streams)

    def _find(self, engine_id: str) -> InflightRequest | None:
        """None if the request has been aborted or paused since the engine was given it."""
        inflight = self._inflight.get(engine_id.partition("/")[0])
        return inflight if inflight and inflight.engine_id == engine_id else None

    def _pause(self, stream: Stream) -> None:
        """Apply backpressure: take a slow reader's requests off their engines until `_resume`."""
        stream.paused = True
        group = [each for each in self._inflight.values() if each.stream is stream]
        for index, own in _by_replica(group).items():
            state = self._states[index]
            state.replica.send(Abort([each.engine_id for each in own]))
            for inflight in own:
                state.backlog.work -= inflight.work
                state.backlog.sequences -= len(inflight.delivered)
                inflight.engine_id = f"{inflight.request.id}/{next(self._pauses)}"
                inflight.replica, inflight.moved = None, True

    def _resume(self, stream: Stream) -> None:
        with self._lock:
            stream.paused = False
            self._send([each for each in self._inflight.values() if each.stream is stream])

    def _deliver(
        self, inflight: InflightRequest, output: RequestOutput, error: Exception | None = None
    ) -> None:
        inflight.record(output)
        if inflight.replica is not None:
            state = self._states[inflight.replica]
            state.metrics.record_output(inflight, output, failed=error is not None)
            work = 0 if output.finished else load_balancing.SEQUENCE_COST * len(inflight.delivered)
            state.backlog.work += work - inflight.work
            state.backlog.sequences -= len(inflight.delivered) * output.finished
            inflight.work = work
        if output.finished:
            self._inflight.pop(inflight.request.id, None)
        inflight.stream.add(error or output)

    def _send(self, group: list[InflightRequest]) -> None:
        for inflight in group if self._states else ():
            self._route(inflight)
        for index, own in _by_replica(group).items():
            requests = [inflight.remainder() for inflight in own]
            slow = any(request.resolved.params.structured_outputs for request in requests)
            ids = [request.id for request in requests]
            self._states[index].replica.send(Submit(ids, pack(requests), slow))

    def _route(self, inflight: InflightRequest) -> None:
        backlogs = {index: state.backlog for index, state in self._states.items()}
        length = len(inflight.request.prompt_tokens)
        index, uncached = load_balancing.choose(backlogs, length, inflight.keys)
        inflight.replica = index
        inflight.work = uncached + load_balancing.SEQUENCE_COST * len(inflight.delivered)
        backlogs[index].work += inflight.work
        backlogs[index].sequences += len(inflight.delivered)
        backlogs[index].remember(inflight.keys)


def _by_replica(group: list[InflightRequest]) -> dict[int, list[InflightRequest]]:
    groups = defaultdict(list)
    for inflight in group:
        if inflight.replica is not None:
            groups[inflight.replica].append(inflight)
    return groups
