"""The driver's end of a socket to each rank, all waited on together.

Ctrl-C may arrive between any two bytecodes, and must neither split a message nor let one rank get
a step that another never gets. So each change to the buffers is a single call into C: in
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
"""The message that `receive` reports for a rank whose connection has closed."""

_READ_SIZE = (1 << 16,)
_SEND_FLAGS = (getattr(socket, "MSG_NOSIGNAL", 0),)


class RankSockets:
    """Messages are framed as by `Channel`, which the ranks use at their end."""

    def __init__(self, sockets: Sequence[socket.socket], alarms: Mapping[int, int]) -> None:
        """`alarms` maps descriptors to ranks: if one becomes readable, its rank is lost."""
        self._sockets, self._alarms = sockets, alarms
        self._ranks = {link.fileno(): rank for rank, link in enumerate(sockets)}
        self._inbox: list[list[bytes]] = [[] for _ in sockets]
        # For each message: its rank, its bytes, and how many of them each system call sent.
        self._outbox: list[tuple[int, memoryview, list[int]]] = []
        self._readable = self._poller()
        for link in sockets:
            link.setblocking(False)

    def send(self, pickles: Sequence[bytes]) -> None:
        """Send each rank its message, without blocking. `receive` sends what does not fit yet."""
        self._outbox += [
            (rank, memoryview(HEADER.pack(len(data)) + data), [])
            for rank, data in enumerate(pickles)
        ]
        self._flush()

    def receive(self, timeout: float) -> list[tuple[int, Any]]:
        """The (rank, message) pairs that have arrived. May return none, even before `timeout`."""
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
        """Send what the sockets have room for. Returns the ranks that still have unsent bytes."""
        blocked: set[int] = set()
        for rank, data, sent in self._outbox:
            try:
                while rank not in blocked and (done := sum(sent)) < len(data):
                    sent.extend(map(self._sockets[rank].send, (data[done:],), _SEND_FLAGS))
            except OSError:  # The socket is full, or broken, which the next read will show.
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
