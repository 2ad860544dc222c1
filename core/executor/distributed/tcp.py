"""Connections between hosts. Each end shows a one-time secret before a byte is unpickled."""

from __future__ import annotations

import contextlib
import hmac
import secrets
import selectors
import socket
import time
from dataclasses import dataclass, field

from core.executor.distributed.rank_process import family_of

SECRET_BYTES = 32
MAX_PENDING = 64
"""The most connections that may wait to authenticate. Beyond it, the oldest is dropped."""
KEEPALIVE = {"TCP_KEEPIDLE": 2, "TCP_KEEPINTVL": 1, "TCP_KEEPCNT": 6}
"""An idle connection breaks 8 seconds after its peer's kernel last answered."""


@dataclass(frozen=True)
class Endpoint:
    """The address and secrets for one connection. Send it only over a trusted channel."""

    address: str
    port: int
    client_secret: bytes = field(repr=False)
    server_secret: bytes = field(repr=False)


class Listener:
    """Listens only at `address`, until it has accepted one authenticated connection."""

    def __init__(self, address: str) -> None:
        self._socket = socket.create_server((address, 0), family=family_of(address))
        self._socket.setblocking(False)
        keys = secrets.token_bytes(SECRET_BYTES), secrets.token_bytes(SECRET_BYTES)
        self.endpoint = Endpoint(address, self._socket.getsockname()[1], *keys)

    def accept(self, seconds: float) -> socket.socket:
        """Wait for the client with the secret. Other clients, even silent ones, cannot delay it."""
        deadline = time.monotonic() + seconds
        pending: dict[socket.socket, bytes] = {}

        def drop(client: socket.socket) -> None:
            selector.unregister(client)
            del pending[client]
            client.close()

        with self._socket, selectors.DefaultSelector() as selector:
            selector.register(self._socket, selectors.EVENT_READ)
            try:
                while (left := deadline - time.monotonic()) > 0:
                    ready = {key.fileobj for key, _ in selector.select(left)}
                    for client in [client for client in pending if client in ready]:
                        more = _read_available(client, SECRET_BYTES - len(pending[client]))
                        pending[client] += more
                        if hmac.compare_digest(pending[client], self.endpoint.client_secret):
                            del pending[client]
                            client.sendall(self.endpoint.server_secret)
                            return _configure(client)
                        if not more or len(pending[client]) == SECRET_BYTES:
                            drop(client)
                    if self._socket in ready:
                        if len(pending) == MAX_PENDING:
                            drop(next(iter(pending)))
                        with contextlib.suppress(BlockingIOError, ConnectionError):
                            client = self._socket.accept()[0]
                            pending[client] = b""
                            selector.register(client, selectors.EVENT_READ)
            finally:
                for client in pending:
                    client.close()
        raise TimeoutError(f"Nobody with the secret connected within {seconds:g} s")


def connect(endpoint: Endpoint, seconds: float) -> socket.socket:
    connection = socket.create_connection((endpoint.address, endpoint.port), seconds)
    try:
        connection.sendall(endpoint.client_secret)
        answer = b""
        while len(answer) < SECRET_BYTES and (more := connection.recv(SECRET_BYTES - len(answer))):
            answer += more
        if not hmac.compare_digest(answer, endpoint.server_secret):
            raise ConnectionError("Another program answered")
    except BaseException:
        connection.close()
        raise
    return _configure(connection)


def keep_alive(connection: socket.socket) -> None:
    """Detects a lost peer only while idle: no probe is sent while data is unacknowledged."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in KEEPALIVE.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _read_available(client: socket.socket, size: int) -> bytes:
    try:
        return client.recv(size)
    except OSError:
        return b""


def _configure(connection: socket.socket) -> socket.socket:
    connection.setblocking(True)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection
