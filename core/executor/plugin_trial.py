"""Trying device plugins in a child process, so that one that crashes or hangs can be named."""

from __future__ import annotations

import contextlib
import faulthandler
import logging
import os
import re
import select
import signal
import socket
import tempfile
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import IO, Literal

from core.errors import BackendError
from core.executor.discovery import DeviceUnavailable, Plugin, installed_plugins
from core.utils.processes import Channel, Child

log = logging.getLogger(__name__)

STACK_SIGNAL = signal.SIGUSR1
NOTICE_SECONDS = 5.0
"""After this long, the user is told which plugin is being waited for."""
EXIT_SECONDS = 2.0
TAIL_BYTES, TAIL_LINES = 4096, 20


@dataclass
class PluginState:
    name: str
    distribution: str
    state: Literal["ready", "unavailable", "broken"] = "ready"
    reason: str | None = None
    traceback: str | None = None
    kernels: str | None = None
    dtypes: list[str] = field(default_factory=list)
    priority: int | None = None
    output: str | None = None
    """The end of what the plugin printed."""


def try_plugins(plugins: Iterable[Plugin], timeout: float) -> Iterator[PluginState]:
    """Start and close a worker of each plugin. Each action may take `timeout` seconds.

    Plugins whose devices are absent share a process, as starting one takes longer than they do.
    """
    waiting = list(plugins)
    while waiting:
        with contextlib.closing(_TrialProcess(timeout)) as process:
            while waiting:
                yield (found := process.examine(waiting.pop(0)))
                if found.state != "unavailable":
                    break


class _TrialProcess:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._output, self._stacks = tempfile.TemporaryFile(), tempfile.TemporaryFile()  # noqa: SIM115
        # Unbuffered, in C too, or a crash would take a plugin's last words with it.
        self._child = Child(f"{__name__}:main", {"PYTHONUNBUFFERED": "1"})
        descriptors = self._output.fileno(), self._stacks.fileno()
        socket.send_fds(self._child.channel.socket, [b"."], descriptors)

    def examine(self, plugin: Plugin) -> PluginState:
        printed, action = os.fstat(self._output.fileno()).st_size, "be imported"
        try:
            self._child.channel.send(plugin.name)
            while not isinstance(found := self._receive(plugin, action), PluginState):
                action = found
        except (EOFError, ConnectionError, TimeoutError) as error:
            found = self._lost(plugin, action, isinstance(error, TimeoutError))
        found.output = _tail(self._output, printed)
        return found

    def close(self) -> None:
        with self._output, self._stacks:
            self._child.stop(EXIT_SECONDS)
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._child.process.pid, signal.SIGKILL)  # Whatever a plugin started.

    def _receive(self, plugin: Plugin, action: str) -> PluginState | str:
        """The outcome, or else the next action that the plugin is asked for."""
        channel, first = self._child.channel, min(NOTICE_SECONDS, self._timeout)
        if not select.select([channel.socket], [], [], first)[0]:
            if rest := self._timeout - first:
                log.warning("Waiting up to %g s for %s to %s", self._timeout, plugin.name, action)
            if not select.select([channel.socket], [], [], rest)[0]:
                raise TimeoutError
        message: PluginState | str = channel.receive()
        return message

    def _lost(self, plugin: Plugin, action: str, timed_out: bool) -> PluginState:
        if hangs := timed_out and self._child.process.poll() is None:
            self._child.process.send_signal(STACK_SIGNAL)
        self._child.stop(EXIT_SECONDS)
        cause = (
            f"it hung for {self._timeout:g} s (if it is only slow, raise --timeout)"
            if hangs
            else f"its process {self._child.exit_reason()}"
        )
        reason = (
            f"{plugin} failed to {action}: {cause}. It can do the same to --device auto, so name "
            "another device until the plugin is fixed or uninstalled"
        )
        self._stacks.seek(0)
        stack = self._stacks.read().decode(errors="replace").partition("\nExtension modules")[0]
        return PluginState(plugin.name, plugin.distribution, "broken", reason, stack or None)


def _tail(file: IO[bytes], start: int) -> str | None:
    """The last lines after the offset `start`, without what would steer a terminal."""
    start = max(start, os.fstat(file.fileno()).st_size - TAIL_BYTES)
    text = os.pread(file.fileno(), TAIL_BYTES, start).decode(errors="replace")
    lines = text.strip().splitlines()[-TAIL_LINES:]
    return re.sub(r"\x1b\[[\d;]*[A-Za-z]|[^\t\n -~\xa0-\U0010ffff]", "", "\n".join(lines)) or None


def main(parent: Channel) -> None:
    """The child: examines the plugins that the parent names, until the parent disconnects."""
    _, (output, stacks), _, _ = socket.recv_fds(parent.socket, 1, 2)
    for stream in 1, 2:
        os.dup2(output, stream)
    faulthandler.enable(stacks, all_threads=False)
    faulthandler.register(STACK_SIGNAL, stacks, chain=True)  # The signal then ends the process.
    os.register_at_fork(after_in_child=parent.socket.close)  # A copy would hide a crash.

    class Announced(Plugin):
        def wrap_errors(self, action: str) -> contextlib.AbstractContextManager[None]:
            parent.send(action)
            return super().wrap_errors(action)

    plugins = installed_plugins()
    with contextlib.suppress(EOFError):
        while True:
            name = parent.receive()
            parent.send(_examine(Announced(name, plugins[name].entry_points)))


def _examine(plugin: Plugin) -> PluginState:
    found = PluginState(plugin.name, plugin.distribution)
    try:
        backend = plugin.load()
        found.priority = backend.priority
        worker = plugin.start(backend)
        try:
            with plugin.wrap_errors("state its capabilities"):
                capabilities = worker.capabilities()
                found.kernels = str(capabilities.description)
                found.dtypes = list(map(str, capabilities.dtypes))
        except BackendError:
            with contextlib.suppress(Exception):  # The first error is the one to report.
                worker.close()
            raise
        with plugin.wrap_errors("close"):
            worker.close()
    except DeviceUnavailable as error:
        found.state, found.reason = "unavailable", str(error)
    except BackendError as error:
        found.state, found.reason = "broken", str(error)
        if error.__cause__:
            found.traceback = "".join(traceback.format_exception(error.__cause__))
    return found
