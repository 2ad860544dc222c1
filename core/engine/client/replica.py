"""The parent's end of one engine process."""

from __future__ import annotations

import contextlib
import logging
import queue
import socket
import threading
from concurrent.futures import Future
from typing import Any

from core.config import EngineConfig
from core.engine.client import wire
from core.engine.client.messages import HEARTBEAT, Busy, Done, Failed, Order, Ready, Start
from core.errors import BackendError
from core.utils.processes import Child

GRACE = 10 * HEARTBEAT
"""Seconds added to the ranks' timeout, so that the engine can report which rank hung."""
RESTART_FACTOR = 40
"""The timeout for a restart, as a multiple of the timeout for a step."""


class Replica:
    """Any thread may `send`, `order` or `interrupt`. Only one calls the other methods."""

    def __init__(self, config: EngineConfig, index: int, verified: bool) -> None:
        self.name = f"Replica {index}" if config.data_parallel_size > 1 else "The engine"
        self._timeout = config.distributed_timeout_seconds + GRACE
        self._child = Child(
            "core.engine.client.engine_process:main", {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        )
        self._outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._answer: Future[None] | None = None
        self._is_stopped, self._answering = False, threading.Lock()
        threading.Thread(target=self._write, name="core-commands", daemon=True).start()
        # The other replicas would only repeat the first one's log.
        level = logging.ERROR if index else logging.getLogger("core").getEffectiveLevel()
        self.send(Start(config, index, level, verified))

    def send(self, command: Any) -> None:
        """Queue a command, without blocking."""
        self._outbox.put(command)

    def order(self, order: Order) -> Future[None]:
        """Give one order at a time. Its answer is an error if the process ends first."""
        answer: Future[None] = Future()
        self._answer = answer
        self.send(order)
        if self._is_stopped:
            self._answered(BackendError(f"{self.name} has stopped"))
        return answer

    def follow(self, order: Order) -> None:
        """Give an order and wait, before it has any request to report on."""
        answer = self.order(order)
        while not answer.done():
            self._receive_any()
        answer.result()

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
        self._is_stopped = True
        self.send(None)
        self.interrupt()
        self._child.stop(timeout)
        self._answered(BackendError(f"{self.name} {self._child.exit_reason()}"))

    def receive(self) -> Any:
        """Wait for the engine's next message. If the process fails or exits, raise the cause."""
        while isinstance(message := self._receive_any(), Busy | Done):
            pass
        return message

    def _receive_any(self) -> Any:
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
        if isinstance(message, Busy):
            self._child.channel.socket.settimeout(RESTART_FACTOR * self._timeout)
        elif isinstance(message, Done):
            self._child.channel.socket.settimeout(self._timeout)
            self._answered(message.error)
        return message

    def _answered(self, error: Exception | None) -> None:
        with self._answering:
            answer, self._answer = self._answer, None
        if answer and error:
            answer.set_exception(error)
        elif answer:
            answer.set_result(None)

    def _write(self) -> None:
        with contextlib.suppress(OSError):  # The thread that reads reports raises the cause.
            while (command := self._outbox.get()) is not None:
                wire.send(self._child.channel, command)
                del command  # It may hold weights, which must go once they are replaced.
