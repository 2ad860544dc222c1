"""Starting, examining and stopping one rank's process, from its own host."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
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
from core.utils.processes import Child

EXIT_SECONDS = 2.0
"""From a process closing its link to its having an exit status, at most."""
STACK_REQUESTS, TICKS, TICK_SECONDS = 5, 50, 0.02
"""How often a rank is asked for its stack, and how long it has each time."""
STACK_SECONDS = STACK_REQUESTS * TICKS * TICK_SECONDS
MAX_STACK_BYTES = 1 << 20
OUTERMOST_FRAME = re.compile(r'rank\.py", line \d+ in main$|^  \.\.\.$', re.MULTILINE)
"""Or faulthandler's sign that it has cut a deep stack short."""
WAITING_NAME = "core-waiting"
"""What a rank calls its main thread while it waits for another in native code."""


@dataclass(frozen=True)
class RankStatus:
    """What can be seen of a rank from outside."""

    exit_reason: str | None = None
    """If it has died, is frozen or is out of reach: which, as the rest of a sentence."""
    stack: str = ""
    """Where its Python stands, or stood when it crashed. Innermost frame first."""
    waiting: bool = False
    """Whether it has `WAITING_NAME`."""


class RankProcess:
    """`link` is the rank's end of its link to the driver."""

    alarm: int | None = None
    """A descriptor that stirs if the keeper itself is lost."""

    def __init__(self, link: socket.socket) -> None:
        self._link = link
        self._files = contextlib.ExitStack()
        self._stacks = self._files.enter_context(_file_in_memory())
        self._child: Child | None = None

    def rendezvous(self, address: str | None) -> str:
        """Where the ranks can meet: a port at this host's `address`, or with none a file."""
        if address:
            with socket.create_server((address, 0), family=family_of(address)) as probe:
                host = f"[{address}]" if probe.family == socket.AF_INET6 else address
                return f"tcp://{host}:{probe.getsockname()[1]}"
        if sys.platform == "linux":  # A file with no name is not left behind, even by SIGKILL.
            descriptor = self._files.enter_context(tempfile.TemporaryFile()).fileno()  # noqa: SIM115
            return f"file:///proc/{os.getpid()}/fd/{descriptor}#{secrets.token_hex(8)}"
        folder = self._files.enter_context(tempfile.TemporaryDirectory(prefix="core-"))
        return f"file://{folder}/rendezvous"

    def launch(self) -> None:
        self._child = Child("core.executor.distributed.rank_main:main")
        with self._link:
            descriptors = self._link.fileno(), self._stacks.fileno()
            socket.send_fds(self._child.channel.socket, [b"."], descriptors)

    def examine(self, link_closed: bool) -> RankStatus:
        """Only for a rank that is about to be stopped: one that is still booting dies of it."""
        assert self._child is not None, "examine comes after launch"
        process = self._child.process
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(EXIT_SECONDS if link_closed else 0)
            return RankStatus(self._child.exit_reason(), self._written())
        seen = psutil.Process(process.pid).as_dict(["status", "name"])
        stack = self._ask_for_stack(process)
        if seen["status"] in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
            return RankStatus("is frozen, by a signal or a debugger", stack)
        exit_reason = "has lost its link" if link_closed else None
        return RankStatus(exit_reason, stack, seen["name"] == WAITING_NAME)

    def stop(self, patience: float) -> None:
        """Give a rank whose link is closed `patience` seconds to end, then kill it."""
        if self._child is not None:
            self._child.stop(patience)
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._child.process.pid, signal.SIGKILL)  # Whatever its plugin started.
            self._child = None
        self._link.close()
        self._files.close()

    def _ask_for_stack(self, process: subprocess.Popen[bytes]) -> str:
        """Counts ticks and not the clock, which runs on while the whole host is held up."""
        for _ in range(STACK_REQUESTS):  # A stack may break off if it changes as it is written.
            process.send_signal(STACK_SIGNAL)
            process.send_signal(signal.SIGCONT)  # The pending signal is the first thing it acts on.
            for _ in range(TICKS):
                time.sleep(TICK_SECONDS)
                stack = self._written().rpartition("\n\n")[2]  # The main thread comes last.
                if OUTERMOST_FRAME.search(stack):
                    return stack
        return stack

    def _written(self) -> str:
        return os.pread(self._stacks.fileno(), MAX_STACK_BYTES, 0).decode(errors="replace").strip()


def _file_in_memory() -> IO[bytes]:
    """A disk that is full or stalled may be the very reason that a rank has to be examined."""
    libc = ctypes.CDLL(None, use_errno=True)  # Conda's builds of Python have no `os.memfd_create`.
    if not hasattr(libc, "memfd_create"):
        return tempfile.TemporaryFile()
    close_on_exec = 1
    if (descriptor := libc.memfd_create(b"core-stacks", close_on_exec)) < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return open(descriptor, "r+b")


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET
