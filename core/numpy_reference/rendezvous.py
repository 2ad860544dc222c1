"""Connects each rank of a model to every other, and to nobody else.

The ranks share a secret. With a `file://` rendezvous, rank 0 makes it and writes it there with its
port, for this user alone to read. With `tcp://`, it is the URL's fragment. Each end of a connection
shows a proof that is derived from the secret, and is good for only that pair and direction.
"""

from __future__ import annotations

import contextlib
import hmac
import os
import secrets
import selectors
import socket
import struct
import time
import urllib.parse
from typing import TypeVar

from core.executor.distributed.rank_process import family_of
from core.executor.distributed.tcp import MAX_PENDING, SECRET_BYTES, keep_alive
from core.plugin import BackendError, Rank

B = TypeVar("B", bytearray, memoryview)

LOOPBACK = "127.0.0.1"
POLL_SECONDS = 0.01
_NOTICE = struct.Struct(f"<H{SECRET_BYTES}s")  # Rank 0's port, and the secret.
_GREETING = struct.Struct("<IH32s")  # A rank, the port that it listens at, and its proof.


def connect_ranks(rank: Rank, seconds: float) -> dict[int, socket.socket]:
    """A blocking socket to each other rank, by its index. Nothing is left listening."""
    try:
        with contextlib.ExitStack() as on_failure:
            links = _Meeting(rank, time.monotonic() + seconds, on_failure).hold()
            for link in links.values():
                link.settimeout(None)
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                keep_alive(link)
            on_failure.pop_all()
            return links
    except TimeoutError:
        raise BackendError(
            f"Rank {rank.index} waited {seconds:g} s for the rest of {rank.size} ranks; see if "
            "one has failed to start, or a firewall lies between their hosts"
        ) from None
    except OSError as error:
        raise BackendError(f"Rank {rank.index} could not meet the other ranks: {error}") from error


def read_exactly(link: socket.socket, buffer: B) -> B:
    rest = memoryview(buffer)
    while rest:
        if not (count := link.recv_into(rest)):
            raise ConnectionError("the connection has closed")
        rest = rest[count:]
    return buffer


class _Meeting:
    """Each rank calls those below it. Rank 0 is called first, and tells the others' ports."""

    def __init__(self, rank: Rank, deadline: float, on_failure: contextlib.ExitStack) -> None:
        self._rank, self._deadline, self._on_failure = rank, deadline, on_failure
        self._hosts = rank.hosts or (LOOPBACK,) * rank.size
        self._ports = [0] * rank.size
        url = urllib.parse.urlsplit(rank.rendezvous)
        self._file = url.path if url.scheme == "file" else None
        self._secret = secrets.token_bytes(SECRET_BYTES) if self._file else url.fragment.encode()
        if not self._file:
            if url.scheme != "tcp" or not url.port or not url.fragment:
                raise ValueError(
                    "Rank.rendezvous must be file://PATH, or tcp://HOST:PORT#SECRET, whose secret "
                    "keeps strangers out"
                )
            if url.hostname != self._hosts[0]:
                raise ValueError(
                    f"Rank.rendezvous is at {url.hostname}, but rank 0 is at {self._hosts[0]}; "
                    "give each rank's address in Rank.hosts"
                )
            self._ports[0] = url.port

    def hold(self) -> dict[int, socket.socket]:
        own, directory = self._rank.index, struct.Struct(f"<{self._rank.size}H")
        address = self._hosts[own], self._ports[own]
        with socket.create_server(address, family=family_of(address[0])) as listener:
            self._ports[own] = listener.getsockname()[1]
            if own == 0:
                self._write_notice(_NOTICE.pack(self._ports[0], self._secret))
                try:
                    links = self._accept(listener)
                finally:
                    self._write_notice(b"")
                for link in links.values():
                    link.sendall(directory.pack(*self._ports))
                return links
            links = {0: self._call_first()}
            self._ports[:] = directory.unpack(read_exactly(links[0], bytearray(directory.size)))
            return (
                links | {peer: self._call(peer) for peer in range(1, own)} | self._accept(listener)
            )

    def _seconds_left(self) -> float:
        if (left := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        return left

    def _write_notice(self, notice: bytes) -> None:
        if self._file:
            with open(self._file, "wb", opener=_open_private) as file:
                file.write(notice)

    def _call_first(self) -> socket.socket:
        """Rank 0 may still be starting."""
        while True:
            if self._file:
                with open(self._file, "rb", opener=_open_private) as file:
                    if len(notice := file.read(_NOTICE.size)) == _NOTICE.size:
                        self._ports[0], self._secret = _NOTICE.unpack(notice)
                        return self._call(0)
            else:
                with contextlib.suppress(ConnectionRefusedError):
                    return self._call(0)
            time.sleep(min(POLL_SECONDS, self._seconds_left()))

    def _greeting(self, sender: int, port: int, receiver: int) -> bytes:
        proof = hmac.digest(self._secret, f"{sender} {port} {receiver}".encode(), "sha256")
        return _GREETING.pack(sender, port, proof)

    def _call(self, peer: int) -> socket.socket:
        own, address = self._rank.index, (self._hosts[peer], self._ports[peer])
        link = self._on_failure.enter_context(
            socket.create_connection(address, self._seconds_left())
        )
        link.sendall(self._greeting(own, self._ports[own], peer))
        answer = read_exactly(link, bytearray(_GREETING.size))
        if not hmac.compare_digest(answer, self._greeting(peer, address[1], own)):
            raise ConnectionError(f"another program answered in place of rank {peer}")
        return link

    def _accept(self, listener: socket.socket) -> dict[int, socket.socket]:
        """Wait for the higher ranks. Other callers, even silent ones, cannot delay them."""
        own, links = self._rank.index, {}
        wanted = set(range(own + 1, self._rank.size))
        pending: dict[socket.socket, bytes] = {}

        def stop_waiting_for(caller: socket.socket) -> socket.socket:
            selector.unregister(caller)
            del pending[caller]
            return caller

        def close_pending() -> None:
            for caller in pending:
                caller.close()

        listener.setblocking(False)
        with selectors.DefaultSelector() as selector, contextlib.ExitStack() as cleanup:
            cleanup.callback(close_pending)
            selector.register(listener, selectors.EVENT_READ)
            while wanted:
                ready = {key.fileobj for key, _ in selector.select(self._seconds_left())}
                for caller in ready.intersection(pending):
                    assert isinstance(caller, socket.socket)
                    more = b""
                    with contextlib.suppress(OSError):
                        more = caller.recv(_GREETING.size - len(pending[caller]))
                    said = pending[caller] = pending[caller] + more
                    if more and len(said) < _GREETING.size:
                        continue
                    stop_waiting_for(caller)
                    peer, port, _ = _GREETING.unpack(said.ljust(_GREETING.size))
                    if peer in wanted and hmac.compare_digest(
                        said, self._greeting(peer, port, own)
                    ):
                        wanted.remove(peer)
                        links[peer], self._ports[peer] = (
                            self._on_failure.enter_context(caller),
                            port,
                        )
                        caller.sendall(self._greeting(own, self._ports[own], peer))
                    else:
                        caller.close()
                if listener in ready:
                    if len(pending) == MAX_PENDING + self._rank.size:
                        stop_waiting_for(next(iter(pending))).close()
                    with contextlib.suppress(BlockingIOError, ConnectionError):
                        caller = listener.accept()[0]
                        caller.setblocking(True)
                        pending[caller] = b""
                        selector.register(caller, selectors.EVENT_READ)
        return links


def _open_private(path: str, flags: int) -> int:
    """Whichever rank comes first creates the file."""
    descriptor = os.open(path, flags | os.O_CREAT, 0o600)
    status = os.fstat(descriptor)
    if status.st_uid != os.geteuid() or status.st_mode & 0o077:
        os.close(descriptor)
        raise PermissionError(f"other users have access to {path}; name a file that is yours alone")
    return descriptor
