"""The parent's end of one engine process."""

from __future__ import annotations

import contextlib
import logging
import queue
import socket
import threading
from collections.abc import Iterator
from typing import Any

from core.config import EngineConfig
from core.engine.client.messages import HEARTBEAT, Failed, Ready, Report, Start
from core.errors import BackendError
from core.utils.processes import Child

GRACE = 10 * HEARTBEAT
"""An engine gets this much longer than its ranks, so that it can say which of them hung."""
RELOADING = 40
"""How many times as long as a step it may take to start again."""


class Replica:
    """Any thread may `send` or `interrupt`. One calls `ready`, then `reports`, then `stop`."""

    def __init__(self, config: EngineConfig, index: int, verified: bool) -> None:
        self.name = f"Replica {index}" if config.data_parallel_size > 1 else "The engine"
        self._patience = config.distributed_timeout_seconds + GRACE
        self._child = Child(
            "core.engine.client.engine_process:main", {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        )
        self._outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=self._write, name="core-commands", daemon=True).start()
        # The others would only repeat the first.
        level = logging.ERROR if index else logging.getLogger("core").getEffectiveLevel()
        self.send(Start(config, index, level, verified))

    def send(self, command: Any) -> None:
        """Never waits."""
        self._outbox.put(command)

    def ready(self, again: bool = False) -> Ready:
        """Wait for the model to load. The first time it may be downloaded, which has no limit."""
        self._child.channel.socket.settimeout(RELOADING * self._patience if again else None)
        ready: Ready = self._receive()
        self._child.channel.socket.settimeout(self._patience)
        return ready

    def reports(self) -> Iterator[Report]:
        """Ends only by raising what became of the process."""
        while True:
            yield self._receive()

    def interrupt(self) -> None:
        """Ask the process to end, and wake the thread that listens to it."""
        with contextlib.suppress(OSError):  # It has been stopped already.
            self._child.channel.socket.shutdown(socket.SHUT_RDWR)

    def stop(self, patience: float = 5) -> None:
        self.send(None)
        self.interrupt()
        self._child.stop(patience)

    def _receive(self) -> Any:
        try:
            message = self._child.channel.receive()
        except EOFError:
            self.stop()
            raise BackendError(f"{self.name} {self._child.exit_reason()}") from None
        except TimeoutError:
            seconds = self._child.channel.socket.gettimeout()
            self.stop(0)
            raise BackendError(
                f"{self.name} said nothing for {seconds:g} seconds, and was killed; "
                "if a step can take that long, raise distributed_timeout_seconds"
            ) from None
        if isinstance(message, Failed):
            raise message.error from BackendError(f"in the engine's process:\n{message.traceback}")
        return message

    def _write(self) -> None:
        with contextlib.suppress(OSError):  # The listening thread finds out why, and says so.
            while (command := self._outbox.get()) is not None:
                self._child.channel.send(command)
