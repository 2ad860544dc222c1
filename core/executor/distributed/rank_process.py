"""Starting, examining and stopping one rank's process, from its own host."""

from __future__ import annotations

import contextlib
import ctypes
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from typing import IO

import psutil

from core.executor.distributed.rank_main import STACK_SIGNAL
from core.executor.rank_state import BUSY, WAITING
from core.utils.processes import Child

EXIT_SECONDS = 2.0
"""The longest that a process takes to get an exit status once its connection has closed."""
STACK_POLLS, POLL_SECONDS = 50, 0.1
STACK_SECONDS = STACK_POLLS * POLL_SECONDS
MAX_STACK_BYTES = 1 << 20
WAITING_NAME = "core-waiting"
"""Native code publishes the state WAITING by giving the rank's main thread this name."""


@dataclass(frozen=True)
class RankStatus:
    """What can be seen of a rank from outside."""

    exit_reason: str | None = None
    """Set if the rank is dead, frozen or unreachable. It follows the rank's name in a sentence."""
    stack: str = ""
    """The Python stack, now or at the crash, innermost frame first."""
    state: int = BUSY


class RankProcess:
    """One rank's process. `link` is the rank's end of its connection to the driver."""

    alarm: int | None = None
    """See `RankController.alarm`. A local process needs none."""

    def __init__(self, link: socket.socket) -> None:
        self._link = link
        self._files = contextlib.ExitStack()
        self._stacks = self._files.enter_context(_file_in_memory())
        self._state = self._files.enter_context(_file_in_memory())
        self._state.truncate(1)
        self._child: Child | None = None

    def rendezvous(self, address: str | None) -> str:
        """A URL for `Rank.rendezvous`: a free port at this host's `address`, or else a file.

        A port comes with a secret as its fragment, which torch ignores.
        """
        if address:
            with socket.create_server((address, 0), family=family_of(address)) as probe:
                host = f"[{address}]" if probe.family == socket.AF_INET6 else address
                return f"tcp://{host}:{probe.getsockname()[1]}#{secrets.token_hex(32)}"
        if sys.platform == "linux":  # A file with no name is not left behind, even by SIGKILL.
            descriptor = self._files.enter_context(tempfile.TemporaryFile()).fileno()  # noqa: SIM115
            return f"file:///proc/{os.getpid()}/fd/{descriptor}#{secrets.token_hex(8)}"
        folder = self._files.enter_context(tempfile.TemporaryDirectory(prefix="core-"))
        return f"file://{folder}/rendezvous"

    def launch(self) -> None:
        self._child = Child("core.executor.distributed.rank_main:main")
        with self._link:
            descriptors = self._link.fileno(), self._stacks.fileno(), self._state.fileno()
            socket.send_fds(self._child.channel.socket, [b"."], descriptors)

    def examine(self, link_closed: bool) -> RankStatus:
        """Only for a rank that is about to be stopped: the signal kills one that is booting."""
        assert self._child is not None, "examine comes after launch"
        process = self._child.process
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(EXIT_SECONDS if link_closed else 0)
            return RankStatus(self._child.exit_reason(), self._written())
        seen = psutil.Process(process.pid).as_dict(["status", "name"])
        state = WAITING if seen["name"] == WAITING_NAME else os.pread(self._state.fileno(), 1, 0)[0]
        stack = self._ask_for_stack(process)
        if seen["status"] in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
            return RankStatus("is frozen, by a signal or a debugger", stack)
        exit_reason = "has lost its connection" if link_closed else None
        return RankStatus(exit_reason, stack, state)

    def stop(self, timeout: float) -> None:
        """Give a disconnected rank `timeout` seconds to exit, then kill it."""
        if self._child is not None:
            self._child.stop(timeout)
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._child.process.pid, signal.SIGKILL)  # Whatever its plugin started.
            self._child = None
        self._link.close()
        self._files.close()

    def _ask_for_stack(self, process: subprocess.Popen[bytes]) -> str:
        """The main thread's stack, once the dump has stopped growing. It is only for display."""
        process.send_signal(STACK_SIGNAL)
        process.send_signal(signal.SIGCONT)  # A stopped process handles the pending signal first.
        dump = ""
        for _ in range(STACK_POLLS):  # Not a deadline, which would pass while the host is paused.
            time.sleep(POLL_SECONDS)
            previous, dump = dump, self._written()
            if dump and dump == previous:
                break
        return dump.rpartition("\n\n")[2]  # The main thread comes last.

    def _written(self) -> str:
        return os.pread(self._stacks.fileno(), MAX_STACK_BYTES, 0).decode(errors="replace").strip()


def _file_in_memory() -> IO[bytes]:
    """A disk that is full or stalled may be the very reason that a rank has to be examined."""
    libc = ctypes.CDLL(None, use_errno=True)  # Conda's builds of Python have no `os.memfd_create`.
    if not hasattr(libc, "memfd_create"):
        return tempfile.TemporaryFile()
    close_on_exec = 1
    if (descriptor := libc.memfd_create(b"core-rank", close_on_exec)) < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return open(descriptor, "r+b")


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET
