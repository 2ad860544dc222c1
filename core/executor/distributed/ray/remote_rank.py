"""A `RankProcess` on another host.

The driver has two connections for each rank. Steps go over one, straight to the rank's process. The
other leads to its Ray actor and is nearly always idle, so each end soon notices a lost peer.
"""

from __future__ import annotations

import contextlib
import socket
from typing import Any

from core.errors import BackendError
from core.executor.distributed import tcp
from core.executor.distributed.rank_process import (
    EXIT_SECONDS,
    STACK_SECONDS,
    RankProcess,
    RankStatus,
)
from core.utils.processes import Channel

CONNECT_SECONDS = 30.0
ANSWER_SECONDS = 2.0
"""Added to the time that the actor itself may spend on a command."""


def serve(control_listener: tcp.Listener, link_listener: tcp.Listener) -> None:
    """Control a rank for the driver, and stop it once the driver disconnects or is unreachable."""
    with control_listener.accept(2 * CONNECT_SECONDS) as control:
        tcp.keep_alive(control)
        rank_process, driver = RankProcess(link_listener.accept(CONNECT_SECONDS)), Channel(control)
        try:
            while True:
                try:
                    method, *arguments = driver.receive()
                except (EOFError, OSError):
                    return
                try:
                    answer = getattr(rank_process, method)(*arguments)
                except OSError as error:
                    answer = error
                driver.send(answer)
        finally:
            rank_process.stop(0)


class RemoteRankProcess:
    """The driver's side of `serve`."""

    def __init__(self, control: tcp.Endpoint, link: tcp.Endpoint) -> None:
        self._address = control.address
        with contextlib.ExitStack() as undo:
            try:
                connection = undo.enter_context(tcp.connect(control, CONNECT_SECONDS))
                self.link = tcp.connect(link, CONNECT_SECONDS)
            except OSError as error:
                raise BackendError(
                    f"Could not connect to the node {self._address} ({error}); the driver must be "
                    "able to reach any TCP port of every node"
                ) from error
            undo.pop_all()
        tcp.keep_alive(connection)
        self._channel = Channel(connection)
        self.alarm: int | None = connection.fileno()

    def rendezvous(self, address: str | None) -> str:
        return str(self._call_or_fail("rendezvous", address))

    def launch(self) -> None:
        self._call_or_fail("launch")

    def examine(self, link_closed: bool) -> RankStatus:
        seconds = EXIT_SECONDS * link_closed + STACK_SECONDS + ANSWER_SECONDS
        try:
            status: RankStatus = self._call(seconds, "examine", link_closed)
        except EOFError:
            return RankStatus("was lost with its Ray actor, which was killed or whose node stopped")
        except OSError:
            return RankStatus("is out of reach: its link is cut, or its node is down or frozen")
        return status

    def stop(self, timeout: float) -> None:
        with contextlib.suppress(EOFError, OSError):
            self._call(timeout + EXIT_SECONDS + ANSWER_SECONDS, "stop", timeout)
        self._channel.socket.close()
        self.link.close()

    def _call_or_fail(self, method: str, *arguments: Any) -> Any:
        try:
            return self._call(CONNECT_SECONDS, method, *arguments)
        except (EOFError, OSError) as error:
            raise BackendError(
                f"The node {self._address} could not start a rank: {error}"
            ) from error

    def _call(self, seconds: float, *command: Any) -> Any:
        connection = self._channel.socket
        try:
            connection.settimeout(seconds)
            self._channel.send(command)
            answer = self._channel.receive()
        except BaseException:
            # A late answer would be taken for the next one. Disconnecting also stops the rank.
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            connection.close()
            raise
        if isinstance(answer, OSError):
            raise answer
        return answer
