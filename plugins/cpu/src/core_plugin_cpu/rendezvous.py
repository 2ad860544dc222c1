"""Gives the ranks of a host anonymous shared memory, which a crash cannot leave behind.

The ranks connect to an abstract Unix socket, which has no file either, and pass descriptors.
"""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import mmap
import os
import socket
import struct
import time

MAX_RANKS = 250
"""Ranks per host. Linux passes at most 253 descriptors in a message."""

_LOCAL_RANK = struct.Struct("i")
_CREDENTIALS = struct.Struct("iII")  # Process, user and group.


class Rendezvous:
    """Blocks until all `count` local ranks with the same `name` have connected."""

    def __init__(self, name: str, local_rank: int, count: int, size: int) -> None:
        if count > MAX_RANKS:
            raise ValueError(f"A host takes {MAX_RANKS} ranks at most, not {count}; use fewer")
        address = "\0core-cpu-" + hashlib.sha256(os.fsencode(name)).hexdigest()
        watched, held = os.pipe()
        self._held = open(held, "wb", buffering=0)  # noqa: SIM115
        try:
            memory, *lifelines = (
                _connect(address, local_rank, count, watched)
                if local_rank
                else _serve(address, count, size, watched)
            )
        finally:
            os.close(watched)
        self.lifelines = [open(each, "rb", buffering=0) for each in lifelines]  # noqa: SIM115
        """One pipe per local rank, which reaches EOF when that rank leaves or dies."""
        self.memory = mmap.mmap(memory, size)
        os.close(memory)

    def leave(self) -> None:
        for pipe in self._held, *self.lifelines:
            pipe.close()


def _serve(address: str, count: int, size: int, lifeline: int) -> list[int]:
    lifelines, clients = {0: os.dup(lifeline)}, []
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        listener.bind(address)
        listener.listen(count)
        while len(lifelines) < count:
            client = stack.enter_context(listener.accept()[0])
            if _is_same_user(client):
                local_rank, (descriptor,) = _receive(client, 1)
                lifelines[local_rank] = descriptor
                clients.append(client)
        memory = _anonymous_memory()
        os.ftruncate(memory, size)
        descriptors = [memory, *(lifelines[local_rank] for local_rank in range(count))]
        listener.close()
        for client in clients:
            socket.send_fds(client, [_LOCAL_RANK.pack(0)], descriptors)
    return descriptors


def _anonymous_memory() -> int:
    """Conda's builds of Python have no `os.memfd_create`."""
    close_on_exec = 1
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"core-cpu", close_on_exec)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _connect(address: str, local_rank: int, count: int, lifeline: int) -> list[int]:
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        while True:
            with contextlib.suppress(ConnectionRefusedError):  # Rank 0 is still starting.
                server.connect(address)
                break
            time.sleep(0.01)
        if not _is_same_user(server):
            raise PermissionError("Another user's process holds the ranks' socket; start again")
        socket.send_fds(server, [_LOCAL_RANK.pack(local_rank)], [lifeline])
        return _receive(server, 1 + count)[1]


def _is_same_user(peer: socket.socket) -> bool:
    """Whether the peer runs as this user. An abstract socket has no file permissions."""
    credentials = peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(credentials)[1] == os.geteuid())


def _receive(peer: socket.socket, count: int) -> tuple[int, list[int]]:
    message, descriptors, _, _ = socket.recv_fds(peer, _LOCAL_RANK.size, count)
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    if len(descriptors) != count:
        raise ConnectionError(
            "The ranks of this host could not meet: one has gone, or has too many open files"
        )
    return _LOCAL_RANK.unpack(message)[0], descriptors
