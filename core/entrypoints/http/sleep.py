"""vLLM's routes that put the engines to sleep and wake them."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response

from core.engine.client.engine_client import EngineClient
from core.entrypoints.http.transport import json_response
from core.entrypoints.serving.errors import ApiError
from core.errors import BackendError

T = TypeVar("T")

LEVELS = {"1": 1, "2": 2}


def add_sleep_routes(app: FastAPI, client: EngineClient) -> None:
    @app.post("/sleep")
    async def sleep(level: str = "1", mode: str = "abort") -> Response:
        """Every replica gives its device's memory back. Requests get 503 until /wake_up."""
        await _on_a_thread(client.fleet.sleep, LEVELS.get(level, level), mode)
        return json_response({"status": "sleeping", "level": LEVELS[level]})

    @app.post("/wake_up")
    async def wake_up(request: Request) -> Response:
        """With `tags`, the replicas resume once both "weights" and "kv_cache" have been named."""
        tags = request.query_params.getlist("tags") or None
        is_awake = await _on_a_thread(client.fleet.wake_up, tags)
        return json_response({"status": "awake" if is_awake else "sleeping", "tags": tags})

    @app.get("/is_sleeping")
    async def is_sleeping() -> Response:
        return json_response({"is_sleeping": client.fleet.is_sleeping})


async def _on_a_thread(action: Callable[..., T], *arguments: Any) -> T:
    try:
        return await asyncio.to_thread(action, *arguments)
    except BackendError as error:
        raise ApiError(503, str(error)) from None
