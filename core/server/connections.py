"""Limits on connections and their headers, which uvicorn lacks, and a log without query strings."""

from __future__ import annotations

import asyncio
import json
import logging
import resource
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from core.server.errors import Refusal, describe

SPARE_CONNECTIONS = 1024
"""Beyond one for each request that may be queued."""
SPARE_FILES = 128
MAX_HEAD_BYTES = 64 << 10


def limited_protocol(queued: int) -> type[asyncio.Protocol]:
    """At the limit, a new connection takes the place of the one that has been idle longest."""
    most = _open_files(queued + SPARE_CONNECTIONS + SPARE_FILES) - SPARE_FILES
    idle: dict[HttpToolsProtocol, None] = {}

    class Limited(HttpToolsProtocol):
        _head_bytes = 0

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            if len(self.connections) > most:
                if not idle:
                    self._refuse(503, f"All {most} connections are busy; try again shortly")
                    return
                del idle[oldest := next(iter(idle))]
                oldest.transport.close()
            idle[self] = None

        def connection_lost(self, exc: Exception | None) -> None:
            idle.pop(self, None)
            super().connection_lost(exc)

        def data_received(self, data: bytes) -> None:
            self._head_bytes += len(data)
            super().data_received(data)
            if self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
                self._refuse(431, f"The headers run past {MAX_HEAD_BYTES >> 10} KiB; send fewer")

        def on_headers_complete(self) -> None:
            idle.pop(self, None)
            super().on_headers_complete()

        def on_body(self, body: bytes) -> None:
            self._head_bytes = 0
            super().on_body(body)

        def on_message_complete(self) -> None:
            self._head_bytes = 0
            super().on_message_complete()

        def on_response_complete(self) -> None:
            if not (self.pipeline or self.transport.is_closing()):
                idle[self] = None
            super().on_response_complete()

        def _refuse(self, status: int, message: str) -> None:
            body = json.dumps(describe(Refusal(status, message))[1])
            head = f"content-type: application/json\r\ncontent-length: {len(body)}"
            self.transport.write(
                f"HTTP/1.1 {status} \r\n{head}\r\nconnection: close\r\n\r\n{body}".encode()
            )
            self.transport.close()

    return Limited


def _open_files(wanted: int) -> int:
    """Raise the process's limit towards `wanted`. Returns how many of those it may have."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    if soft != resource.RLIM_INFINITY and soft < allowed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
    return allowed


def keep_queries_out_of_logs() -> None:
    """No route reads a query string, but some clients put their key or their prompt there."""

    def without_query(value: Any) -> Any:
        if isinstance(value, dict):  # A request's scope, at the level "trace".
            return value | {"query_string": b""} if "query_string" in value else value
        return value.partition("?")[0] if isinstance(value, str) else value

    def clean(record: logging.LogRecord) -> bool:
        if isinstance(record.args, tuple):
            record.args = tuple(map(without_query, record.args))
        return True

    for name in "uvicorn.access", "uvicorn.asgi":
        logging.getLogger(name).addFilter(clean)
