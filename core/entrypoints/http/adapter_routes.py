"""The routes that add and remove adapters while the server runs."""

from __future__ import annotations

import asyncio

from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse

from core.entrypoints.http.openapi import takes
from core.entrypoints.http.transport import BodyReader
from core.entrypoints.serving.adapters import LoadAdapter, UnloadAdapter
from core.entrypoints.serving.service import Service
from core.lora_request import LoRARequest


def add_adapter_routes(app: FastAPI, service: Service, bodies: BodyReader) -> None:
    adapters = service.model.adapters

    @app.post("/v1/load_lora_adapter", openapi_extra=takes(LoadAdapter))
    async def load_lora_adapter(request: Request) -> Response:
        async with bodies.held(request) as data:
            body = await service.prepare(lambda _, value: LoadAdapter.read(value), data)
        wanted = LoRARequest(body.lora_name, 1, body.lora_path, load_inplace=body.load_inplace)
        await asyncio.to_thread(adapters.load, wanted)  # A download must not hold up a pool.
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")

    @app.post("/v1/unload_lora_adapter", openapi_extra=takes(UnloadAdapter))
    async def unload_lora_adapter(request: Request) -> Response:
        async with bodies.held(request) as data:
            body = await service.prepare(lambda _, value: UnloadAdapter.read(value), data)
        adapters.unload(body.lora_name)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")
