"""The parent's end of one engine process."""

from __future__ import annotations

import contextlib
import logging
import queue
import socket
import threading
from typing import Any

from core.config import EngineConfig
from core.engine.client.messages import HEARTBEAT, Failed, Ready, Start
from core.errors import BackendError
from core.utils.processes import Child

GRACE = 10 * HEARTBEAT
"""Seconds added to the ranks' timeout, so that the engine can report which rank hung."""
RESTART_FACTOR = 40
"""The timeout for a restart, as a multiple of the timeout for a step."""


class Replica:
    """Any thread may `send` or `interrupt`; only one calls `ready`, `receive`, then `stop`."""

    def __init__(self, config: EngineConfig, index: int, verified: bool) -> None:
        self.name = f"Replica {index}" if config.data_parallel_size > 1 else "The engine"
        self._timeout = config.distributed_timeout_seconds + GRACE
        self._child = Child(
            "core.engine.client.engine_process:main", {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        )
        self._outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=self._write, name="core-commands", daemon=True).start()
        # The other replicas would only repeat the first one's log.
        level = logging.ERROR if index else logging.getLogger("core").getEffectiveLevel()
        self.send(Start(config, index, level, verified))

    def send(self, command: Any) -> None:
        """Queue a command, without blocking."""
        self._outbox.put(command)

    def ready(self, again: bool = False) -> Ready:
        """Wait for the model to load. The first load may download, so it has no timeout."""
        self._child.channel.socket.settimeout(RESTART_FACTOR * self._timeout if again else None)
        ready: Ready = self.receive()
        self._child.channel.socket.settimeout(self._timeout)
        return ready

    def interrupt(self) -> None:
        """Ask the process to end, and wake the thread that listens to it."""
        with contextlib.suppress(OSError):  # It has been stopped already.
            self._child.channel.socket.shutdown(socket.SHUT_RDWR)

    def stop(self, timeout: float = 5) -> None:
        self.send(None)
        self.interrupt()
        self._child.stop(timeout)

    def receive(self) -> Any:
        """Wait for the engine's next message. If the process fails or exits, raise the cause."""
        try:
            while isinstance(message := self._child.channel.receive(), logging.LogRecord):
                logging.getLogger(message.name).handle(message)
        except EOFError:
            self.stop()
            raise BackendError(f"{self.name} {self._child.exit_reason()}") from None
        except TimeoutError:
            seconds = self._child.channel.socket.gettimeout()
            self.stop(0)
            raise BackendError(
                f"{self.name} did not respond for {seconds:g} seconds, and was killed; "
                "if a step can take that long, raise distributed_timeout_seconds"
            ) from None
        if isinstance(message, Failed):
            raise message.error from BackendError(f"in the engine's process:\n{message.traceback}")
        return message

    def _write(self) -> None:
        with contextlib.suppress(OSError):  # The thread that reads reports raises the cause.
            while (command := self._outbox.get()) is not None:
                self._child.channel.send(command)
