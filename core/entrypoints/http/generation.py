"""Serves a request that needs the engine: the queue limit, then JSON or server-sent events."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from core.entrypoints.http.auth import CACHE_SALT
from core.entrypoints.http.record import RequestRecord, record_of
from core.entrypoints.http.transport import (
    JSON,
    BodyReader,
    WhileConnected,
    error_response,
    events,
    named_events,
)
from core.entrypoints.serving.errors import ApiError, status_of
from core.entrypoints.serving.response import ResponseBuilder
from core.entrypoints.serving.served_model import ServedModel
from core.entrypoints.serving.service import Endpoint, Service
from core.errors import BackendError

EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx would hold tokens back.
]
DONE = b"data: [DONE]\n\n"


class GenerationHandler:
    def __init__(self, service: Service, bodies: BodyReader, max_open: int) -> None:
        self._service, self._bodies = service, bodies
        self._max_open = max_open
        self._open = 0
        """Sequences, counted from when their request is read until its response is written."""

    async def respond(self, request: Request, endpoint: Endpoint[ResponseBuilder]) -> Response:
        resources = contextlib.AsyncExitStack()
        data = await resources.enter_async_context(self._bodies.held(request))
        request_id, priority = map(request.headers.get, ("x-request-id", "x-vllm-priority"))

        def read(model: ServedModel, value: Any) -> ResponseBuilder:
            if priority and isinstance(value, dict):
                value["priority"] = priority
            builder = endpoint(model, value)
            logged_id = None if builder.has_own_id else record_of(request.scope).id
            builder.for_client(request_id or logged_id, request.scope.get(CACHE_SALT))
            return builder

        async def work(scope: Scope, receive: Receive, send: Send) -> None:
            response = await self._response(read, data, scope, send)
            if response is not None:
                await response(scope, receive, send)

        return WhileConnected(work, resources)

    async def _response(
        self, endpoint: Endpoint[ResponseBuilder], data: bytes, scope: Scope, send: Send
    ) -> Response | None:
        """Returns the response, or None after streaming it through `send`."""
        record = record_of(scope)
        try:
            self._service.client.router.check_awake()
            if self._open >= self._max_open:
                raise ApiError(
                    429,
                    f"The queue is full, with {self._open} sequences running or waiting; "
                    "try again shortly, or raise --max-num-queued-reqs",
                )
            with self._counting(1):
                builder = await self._service.prepare(endpoint, data)
            record.admitted(builder.requests)
            with self._counting(builder.choices):
                if not builder.streamed:
                    await self._service.finish(builder, record.add)
                    body = await self._service.serialize(builder, builder.encoded)
                    return Response(body, media_type=JSON)
                await self._stream(builder, record, send)
                return None
        except Exception as error:
            return error_response(self._with_status(error), scope)

    async def _stream(self, builder: ResponseBuilder, record: RequestRecord, send: Send) -> None:
        frame, end = (named_events, b"") if builder.names_events else (events, DONE)
        await send({"type": "http.response.start", "status": 200, "headers": EVENT_HEADERS})
        try:
            async with contextlib.aclosing(self._service.run(builder, record.add)) as updates:
                async for _ in updates:
                    data = await self._service.serialize(builder, lambda: frame(builder.chunks()))
                    if data:
                        await send({"type": "http.response.body", "body": data, "more_body": True})
            last = builder.closing_chunks()
        except Exception as error:
            told = self._with_status(error)
            record.failed(told, status_of(told))
            last = builder.error_chunks(told)
        await send({"type": "http.response.body", "body": frame(last) + end})

    def _with_status(self, error: Exception) -> Exception:
        router = self._service.client.router
        gone = isinstance(error, BackendError) and (router.error or router.refusal)
        return ApiError(503, str(error)) if gone else error

    @contextlib.contextmanager
    def _counting(self, choices: int) -> Iterator[None]:
        self._open += choices
        try:
            yield
        finally:
            self._open -= choices
