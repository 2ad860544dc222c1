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
MAX_CALLERS = 64
"""That have connected and not yet shown a secret. The oldest makes way."""
KEEPALIVE = {"TCP_KEEPIDLE": 2, "TCP_KEEPINTVL": 1, "TCP_KEEPCNT": 6}
"""An idle connection breaks 8 seconds after its peer's kernel last answered."""


@dataclass(frozen=True)
class Invitation:
    """Admits one connection. It must reach the guest by a way that is trusted."""

    address: str
    port: int
    password: bytes = field(repr=False)
    countersign: bytes = field(repr=False)


class Door:
    """Listens at `address` alone, until it has let one connection in."""

    def __init__(self, address: str) -> None:
        self._listener = socket.create_server((address, 0), family=family_of(address))
        self._listener.setblocking(False)
        words = secrets.token_bytes(SECRET_BYTES), secrets.token_bytes(SECRET_BYTES)
        self.invitation = Invitation(address, self._listener.getsockname()[1], *words)

    def admit(self, seconds: float) -> socket.socket:
        """Strangers, silent ones too, neither get in nor hold up the guest."""
        deadline = time.monotonic() + seconds
        callers: dict[socket.socket, bytes] = {}

        def dismiss(caller: socket.socket) -> None:
            selector.unregister(caller)
            del callers[caller]
            caller.close()

        with self._listener, selectors.DefaultSelector() as selector:
            selector.register(self._listener, selectors.EVENT_READ)
            try:
                while (left := deadline - time.monotonic()) > 0:
                    ready = {key.fileobj for key, _ in selector.select(left)}
                    for caller in [caller for caller in callers if caller in ready]:
                        more = _some(caller, SECRET_BYTES - len(callers[caller]))
                        callers[caller] += more
                        if hmac.compare_digest(callers[caller], self.invitation.password):
                            del callers[caller]
                            caller.sendall(self.invitation.countersign)
                            return _tuned(caller)
                        if not more or len(callers[caller]) == SECRET_BYTES:
                            dismiss(caller)
                    if self._listener in ready:
                        if len(callers) == MAX_CALLERS:
                            dismiss(next(iter(callers)))
                        with contextlib.suppress(BlockingIOError, ConnectionError):
                            caller = self._listener.accept()[0]
                            callers[caller] = b""
                            selector.register(caller, selectors.EVENT_READ)
            finally:
                for caller in callers:
                    caller.close()
        raise TimeoutError(f"Nobody with the secret connected within {seconds:g} s")


def connect(invitation: Invitation, seconds: float) -> socket.socket:
    connection = socket.create_connection((invitation.address, invitation.port), seconds)
    try:
        connection.sendall(invitation.password)
        answer = b""
        while len(answer) < SECRET_BYTES and (more := connection.recv(SECRET_BYTES - len(answer))):
            answer += more
        if not hmac.compare_digest(answer, invitation.countersign):
            raise ConnectionError("Another program answered")
    except BaseException:
        connection.close()
        raise
    return _tuned(connection)


def keep_alive(connection: socket.socket) -> None:
    """Only for a connection that is idle: no probe is sent while data waits to be acknowledged."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in KEEPALIVE.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def _some(caller: socket.socket, size: int) -> bytes:
    try:
        return caller.recv(size)
    except OSError:
        return b""


def _tuned(connection: socket.socket) -> socket.socket:
    connection.setblocking(True)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection
