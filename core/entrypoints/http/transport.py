"""HTTP plumbing: reading bodies within limits, client disconnects and server-sent events."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable
from typing import Any

from pydantic_core import to_json
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from core.entrypoints import anthropic
from core.entrypoints.http.record import record_of
from core.entrypoints.serving.body import MAX_BODY_BYTES, too_large
from core.entrypoints.serving.errors import ApiError, describe

JSON = "application/json"
MESSAGES = "/v1/messages"
SMALL_BODY_BYTES = 64 << 10
MAX_HELD_BYTES = 256 << 20
BODY_SECONDS = 120
HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def route_path(scope: Scope) -> str:
    """The request's path, without the prefix under which a proxy shows the server."""
    path: str = scope["path"]
    root = scope.get("root_path", "")
    return path.removeprefix(root) if path.startswith(f"{root}/") else path


def speaks_messages(scope: Scope) -> bool:
    return route_path(scope).startswith(MESSAGES)


def json_response(value: Any, status: int = 200) -> Response:
    return Response(to_json(value), status, HEADERS.get(status), JSON)


def error_response(error: Exception, scope: Scope) -> Response:
    """An error in the protocol of the request's path."""
    status, body = (anthropic.describe if speaks_messages(scope) else describe)(error)
    record_of(scope).failed(error, status)
    return json_response(body, status)


def events(values: Iterable[Any]) -> bytes:
    return b"".join([b"data: %b\n\n" % to_json(value) for value in values])


def named_events(values: Iterable[Any]) -> bytes:
    return b"".join([b"event: %b\ndata: %b\n\n" % (v["type"].encode(), to_json(v)) for v in values])


class BodyReader:
    """Reads requests' bodies, and limits the memory that the large ones take together."""

    def __init__(self, max_bytes: int = MAX_BODY_BYTES) -> None:
        self._max_bytes, self._bytes = max_bytes, 0
        self._max_held = MAX_HELD_BYTES * max_bytes // MAX_BODY_BYTES

    @contextlib.asynccontextmanager
    async def held(self, request: Request) -> AsyncIterator[bytes]:
        """Read a body, which counts towards the memory limit until the context exits."""
        kind = request.headers.get("content-type", JSON).partition(";")[0].strip().lower()
        if kind != JSON:  # A web page can send other content types with no CORS preflight.
            raise ApiError(415, f'Send the header "Content-Type: {JSON}", not {kind!r:.100}')
        if int(request.headers.get("content-length", 0)) > self._max_bytes:
            raise too_large(self._max_bytes)
        counted = 0

        async def gather() -> bytes:
            nonlocal counted
            body = bytearray()
            async for piece in request.stream():
                body += piece
                if len(body) > self._max_bytes:
                    raise too_large(self._max_bytes)
                if len(body) > SMALL_BODY_BYTES:
                    self._bytes, counted = self._bytes + len(body) - counted, len(body)
                    if self._bytes > self._max_held:
                        raise ApiError(
                            429,
                            f"The open requests' bodies fill the limit of {self._max_held >> 20} "
                            "MiB; try again shortly",
                        )
            return bytes(body)

        try:
            try:
                data = await asyncio.wait_for(gather(), BODY_SECONDS)
            except (asyncio.TimeoutError, ClientDisconnect):
                message = f"The body did not all come within {BODY_SECONDS} seconds"
                raise ApiError(408, message) from None
            yield data
        finally:
            self._bytes -= counted


class WhileConnected(Response):
    """A response that is computed as it is sent, and cancelled if the client disconnects."""

    def __init__(self, respond: ASGIApp, resources: contextlib.AsyncExitStack) -> None:
        super().__init__()
        self._respond, self._resources = respond, resources

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def cancel_on_leaving() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            work.cancel()

        work = asyncio.ensure_future(self._respond(scope, receive, send))
        watch = asyncio.ensure_future(cancel_on_leaving())
        try:
            await asyncio.wait([work])
        finally:
            watch.cancel()
            work.cancel()
            await self._resources.aclose()
        if not work.cancelled():
            work.result()
