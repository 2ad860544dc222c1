"""The books of open requests: which replica has each, and who waits for its outputs."""

from __future__ import annotations

import itertools
import os
import threading
from collections import defaultdict
from dataclasses import dataclass

from core.engine.client import load_balancing
from core.engine.client.inflight import Ticket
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
class Station:
    """A replica that is up."""

    replica: Replica
    metrics: EngineMetrics
    backlog: load_balancing.Backlog


class Dispatcher:
    """Any thread may call it, and none is made to wait for an engine."""

    def __init__(self, routed: bool) -> None:
        self.error: Exception | None = None
        """Why no more requests are taken."""
        self._routed, self._owner = routed, os.getpid()
        self._stations: dict[int, Station] = {}
        self._tickets: dict[str, Ticket] = {}
        self._pauses = itertools.count()
        # Re-entrant, since the garbage collector may close a stream on any thread at any time.
        self._lock = threading.RLock()

    @property
    def stations(self) -> int:
        return len(self._stations)

    @property
    def is_inherited(self) -> bool:
        """By a forked child, which has neither the threads nor the sockets that serve it."""
        return os.getpid() != self._owner

    def submit(self, requests: list[Request]) -> Stream:
        """From a coroutine, whose event loop the stream then belongs to."""
        self.check()
        stream = Stream(len(requests), sum(r.rules.params.n for r in requests), self._resume)
        tickets = [Ticket.issue(request, stream) for request in requests]
        for ticket in tickets if self._routed else ():
            ticket.keys = load_balancing.prefix_keys(
                ticket.request.prompt_tokens, ticket.request.salt
            )
        with self._lock:
            self.check()
            self._tickets |= {ticket.request.id: ticket for ticket in tickets}
            self._send(tickets)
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
            tickets = [ticket for id in ids if (ticket := self._tickets.get(id))]
            for index, own in _by_replica(tickets).items():
                self._stations[index].replica.send(Abort([each.name for each in own]))
            for ticket in tickets:
                self._deliver(ticket, ticket.aborted(), error)
        wake(ticket.stream for ticket in tickets)

    def reset_prefix_cache(self) -> None:
        with self._lock:
            for station in self._stations.values():
                station.replica.send(ResetPrefixCache())

    def shut(self, error: Exception) -> None:
        """Fail every open request, and all that come later."""
        with self._lock:
            self.error = self.error or error
            self.abort(list(self._tickets), BackendError(str(self.error)))

    def replica_up(self, index: int, station: Station) -> None:
        with self._lock:
            self._stations[index] = station
            waiting = [ticket for ticket in self._tickets.values() if ticket.replica is None]
            self._send([ticket for ticket in waiting if not ticket.stream.paused])

    def replica_down(self, index: int, error: Exception) -> None:
        """Its requests go on elsewhere, or wait for a replica to come up."""
        with self._lock:
            orphans = [ticket for ticket in self._tickets.values() if ticket.replica == index]
            for ticket in orphans:
                ticket.losses += 1
                ticket.moved = True
            blamed = BackendError(f"{MAX_LOSSES} replicas died with this request. {error}")
            self.abort([t.request.id for t in orphans if t.losses == MAX_LOSSES], blamed)
            self._stations.pop(index).metrics.note_load(Load())
            for ticket in orphans:
                ticket.replica = None
            self._send([ticket for ticket in orphans if ticket.losses < MAX_LOSSES])

    def report(self, index: int, report: Report) -> None:
        streams: dict[Stream, bool] = {}  # Whether each was full already, so its reader is behind.
        with self._lock:
            self._stations[index].metrics.note_load(report.load)
            for name, error in report.errors.items():
                if ticket := self._named(name):
                    self.abort([ticket.request.id], error)
            for output in report.outputs:
                if ticket := self._named(output.request_id):
                    streams.setdefault(ticket.stream, ticket.stream.is_full)
                    self._deliver(ticket, output)
            for stream, is_behind in streams.items():
                if is_behind and not stream.paused:
                    self._pause(stream)
        wake(streams)

    def _named(self, name: str) -> Ticket | None:
        """None if the request has been aborted or paused since the engine was given it."""
        ticket = self._tickets.get(name.partition("/")[0])
        return ticket if ticket and ticket.name == name else None

    def _pause(self, stream: Stream) -> None:
        """Take the requests of a reader that has fallen behind off their engines."""
        stream.paused = True
        tickets = [ticket for ticket in self._tickets.values() if ticket.stream is stream]
        for index, own in _by_replica(tickets).items():
            station = self._stations[index]
            station.replica.send(Abort([ticket.name for ticket in own]))
            for ticket in own:
                station.backlog.work -= ticket.work
                station.backlog.sequences -= len(ticket.delivered)
                ticket.name = f"{ticket.request.id}/{next(self._pauses)}"
                ticket.replica, ticket.moved = None, True

    def _resume(self, stream: Stream) -> None:
        with self._lock:
            stream.paused = False
            self._send([ticket for ticket in self._tickets.values() if ticket.stream is stream])

    def _deliver(
        self, ticket: Ticket, output: RequestOutput, error: Exception | None = None
    ) -> None:
        ticket.record(output)
        if ticket.replica is not None:
            station = self._stations[ticket.replica]
            station.metrics.note_output(ticket, output, failed=error is not None)
            work = 0 if output.finished else load_balancing.SEQUENCE_COST * len(ticket.delivered)
            station.backlog.work += work - ticket.work
            station.backlog.sequences -= len(ticket.delivered) * output.finished
            ticket.work = work
        if output.finished:
            self._tickets.pop(ticket.request.id, None)
        ticket.stream.add(error or output)

    def _send(self, tickets: list[Ticket]) -> None:
        for ticket in tickets if self._stations else ():
            self._route(ticket)
        for index, own in _by_replica(tickets).items():
            requests = [ticket.remainder() for ticket in own]
            slow = any(request.rules.params.structured_outputs for request in requests)
            ids = [request.id for request in requests]
            self._stations[index].replica.send(Submit(ids, pack(requests), slow))

    def _route(self, ticket: Ticket) -> None:
        backlogs = {index: station.backlog for index, station in self._stations.items()}
        index, uncached = load_balancing.choose(
            backlogs, len(ticket.request.prompt_tokens), ticket.keys
        )
        ticket.replica = index
        ticket.work = uncached + load_balancing.SEQUENCE_COST * len(ticket.delivered)
        backlogs[index].work += ticket.work
        backlogs[index].sequences += len(ticket.delivered)
        backlogs[index].remember(ticket.keys)


def _by_replica(tickets: list[Ticket]) -> dict[int, list[Ticket]]:
    groups = defaultdict(list)
    for ticket in tickets:
        if ticket.replica is not None:
            groups[ticket.replica].append(ticket)
    return groups
