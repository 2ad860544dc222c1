"""Child processes: fresh interpreters that never outlive their parent, and messages to them.

`multiprocessing` would run the user's script again in each child, and cannot start from a notebook.
"""

from __future__ import annotations

import fcntl
import os
import pickle
import pkgutil
import signal
import socket
import struct
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping
from typing import Any

HEADER = struct.Struct("<Q")
"""A message is its length, then its bytes."""

# The parent's import path comes first, so that both find the same core and the same plugins.
_BOOT = "import sys; sys.path[:] = sys.argv[4:]; from core.utils.processes import _main; _main()"


class Channel:
    """Whole messages over a stream socket. Pickles, so only for a peer that is trusted."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._sending = threading.RLock()  # Any thread may log, and records are messages too.

    def send(self, message: Any) -> None:
        self.send_bytes(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))

    def receive(self) -> Any:
        """Raises `EOFError` once the other end is closed."""
        return pickle.loads(self.receive_bytes())

    def send_bytes(self, data: bytes) -> None:
        with self._sending:
            self.socket.sendall(HEADER.pack(len(data)) + data)

    def receive_bytes(self) -> bytearray:
        return self._exactly(*HEADER.unpack(self._exactly(HEADER.size)))

    def _exactly(self, size: int) -> bytearray:
        data = bytearray(size)
        self.receive_into(memoryview(data))
        return data

    def receive_into(self, rest: memoryview) -> None:
        """Fill a buffer with bytes that have no header."""
        while rest:
            try:
                count = self.socket.recv_into(rest)
            except ConnectionResetError:
                count = 0
            if not count:
                raise EOFError("The other process has closed its end")
            rest = rest[count:]


class Child:
    """Calls `target`, a "module:function", with the other end of `channel`.

    The child runs in its own session, so Ctrl-C reaches only the parent.
    """

    def __init__(self, target: str, environment: Mapping[str, str] | None = None) -> None:
        ours, theirs = socket.socketpair()
        watched, held = os.pipe()
        self.channel = Channel(ours)
        self._lifeline = open(held, "wb", buffering=0)  # noqa: SIM115
        _CHILDREN.add(self)
        try:
            descriptors = theirs.fileno(), watched
            self.process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, target, *map(str, (*descriptors, *sys.path))],
                stdin=subprocess.DEVNULL,
                env={**os.environ, **(environment or {})},
                pass_fds=descriptors,
                start_new_session=True,
            )
        finally:
            theirs.close()
            os.close(watched)

    def stop(self, patience: float = 5) -> None:
        """Close the channel, which asks the child to end, and kill it after `patience` seconds."""
        self.channel.socket.close()
        try:
            self.process.wait(patience)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
        finally:
            self._lifeline.close()

    def exit_reason(self) -> str:
        """Wait for the child, and say how it ended, such as "exited with status 1"."""
        status = self.process.wait()
        if status >= 0:
            return f"exited with status {status}"
        hint = ", as happens when memory runs out" if status == -signal.SIGKILL else ""
        return f"was killed by {signal.Signals(-status).name}{hint}"


_CHILDREN: weakref.WeakSet[Child] = weakref.WeakSet()


def _disown() -> None:
    """A fork must neither talk to its parent's children nor keep them alive."""
    for child in _CHILDREN:
        child.channel.socket.close()
        child._lifeline.close()


os.register_at_fork(after_in_child=_disown)


def _end_with_parent(lifeline: int) -> None:
    """Kill this process's whole group once the parent's end of the pipe `lifeline` closes."""
    group = os.getpid()
    if sys.platform == "linux":
        # The kernel does the killing, so this holds even in a process that is frozen or hung.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -group)
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        os.read(lifeline, 1)  # Nothing is ever written, so this returns only at EOF.
        os.killpg(group, signal.SIGKILL)

    threading.Thread(target=watch, name="lifeline", daemon=True).start()


def _main() -> None:
    target, connection, lifeline = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    del sys.argv[1:]
    for descriptor in connection, lifeline:
        os.set_inheritable(descriptor, False)
    _end_with_parent(lifeline)
    pkgutil.resolve_name(target)(Channel(socket.socket(fileno=connection)))
