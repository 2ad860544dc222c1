"""The driver's end of a socket to each rank, all waited on together.

Ctrl-C may strike between any two bytecodes, and must neither tear a message nor let one rank have
a step that another never gets. So each change to the books is a single call into C: in
`list.extend(map(system_call, ...))`, no signal handler runs between the call and its record.
"""

from __future__ import annotations

import contextlib
import pickle
import select
import socket
from collections.abc import Mapping, Sequence
from typing import Any

from core.utils.processes import HEADER

LOST = ("lost", None)
"""Stands for a message when a rank's link has closed."""

_READ_SIZE = (1 << 16,)
_SEND_FLAGS = (getattr(socket, "MSG_NOSIGNAL", 0),)


class Links:
    """Messages are framed as a `Channel` frames them, which is what the ranks use."""

    def __init__(self, sockets: Sequence[socket.socket], alarms: Mapping[int, int]) -> None:
        """`alarms` maps descriptors to ranks: if one stirs, that rank is lost."""
        self._sockets, self._alarms = sockets, alarms
        self._ranks = {link.fileno(): rank for rank, link in enumerate(sockets)}
        self._inbox: list[list[bytes]] = [[] for _ in sockets]
        # The rank, the bytes, and how many of them each system call took.
        self._outbox: list[tuple[int, memoryview, list[int]]] = []
        self._readable = self._poller()
        for link in sockets:
            link.setblocking(False)

    def send(self, pickles: Sequence[bytes]) -> None:
        """One for each rank. It never waits: `receive` sends what a socket has no room for."""
        self._outbox += [
            (rank, memoryview(HEADER.pack(len(data)) + data), [])
            for rank, data in enumerate(pickles)
        ]
        self._flush()

    def receive(self, timeout: float) -> list[tuple[int, Any]]:
        """(rank, message) for what has come. It may return with nothing before `timeout`."""
        poller = self._readable
        if self._outbox and (blocked := self._flush()):
            poller = self._poller()
            for rank in blocked:
                poller.modify(self._sockets[rank], select.POLLIN | select.POLLOUT)
        messages: list[tuple[int, Any]] = []
        # No spinning: on a CPU the driver has no core of its own, and would keep a rank waiting.
        for descriptor, event in poller.poll(timeout * 1000):
            if descriptor in self._alarms:
                messages.append((self._alarms[descriptor], LOST))
            elif event != select.POLLOUT:
                self._read(self._ranks[descriptor], messages)
        return messages

    def close(self) -> None:
        for link in self._sockets:
            with contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)  # Even if a fork holds a copy.
            link.close()

    def _poller(self) -> select.poll:
        poller = select.poll()
        for descriptor in *self._ranks, *self._alarms:
            poller.register(descriptor, select.POLLIN)
        return poller

    def _flush(self) -> set[int]:
        """Returns the ranks that have more to come."""
        blocked: set[int] = set()
        for rank, data, sent in self._outbox:
            try:
                while rank not in blocked and (done := sum(sent)) < len(data):
                    sent.extend(map(self._sockets[rank].send, (data[done:],), _SEND_FLAGS))
            except OSError:  # Full, or broken, which reading will show.
                blocked.add(rank)
        self._outbox = [each for each in self._outbox if each[0] in blocked] if blocked else []
        return blocked

    def _read(self, rank: int, messages: list[tuple[int, Any]]) -> None:
        chunks = self._inbox[rank]
        try:
            chunks.extend(map(self._sockets[rank].recv, _READ_SIZE))
        except BlockingIOError:
            return
        except OSError:
            chunks.append(b"")
        closed = not chunks[-1]
        while (held := sum(map(len, chunks))) >= HEADER.size:
            if len(chunks[0]) < HEADER.size:
                chunks[:] = [b"".join(chunks)]
            end = HEADER.size + HEADER.unpack_from(chunks[0])[0]
            if held < end:
                break
            data = b"".join(chunks)
            chunks[:] = [data[end:]] if held > end else []
            messages.append((rank, pickle.loads(data[HEADER.size : end])))
        if closed:
            messages.append((rank, LOST))
