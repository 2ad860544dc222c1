"""The routes that clients call."""

from __future__ import annotations

import functools
from typing import Any

from fastapi import FastAPI, Request, Response

from core.entrypoints import anthropic
from core.entrypoints.http.adapter_routes import add_adapter_routes
from core.entrypoints.http.generation import GenerationHandler
from core.entrypoints.http.openapi import takes
from core.entrypoints.http.transport import MESSAGES, BodyReader, json_response
from core.entrypoints.openai import pooling, protocol, responses, tokenizing
from core.entrypoints.openai.chat import ChatResponseBuilder
from core.entrypoints.openai.completions import CompletionResponseBuilder
from core.entrypoints.serving.body import Body
from core.entrypoints.serving.errors import ApiError
from core.entrypoints.serving.options import ServerOptions
from core.entrypoints.serving.response import Json, ResponseBuilder
from core.entrypoints.serving.served_model import ServedModel
from core.entrypoints.serving.service import Endpoint, Service

INVOKED: dict[str, Endpoint[ResponseBuilder]] = {
    "messages": ChatResponseBuilder,
    "prompt": CompletionResponseBuilder,
    "input": pooling.for_own_task,
    "query": pooling.RerankBuilder,
    **dict.fromkeys(["queries", "data_1", "text_1"], pooling.ScoreBuilder),
}
"""SageMaker posts every request to /invocations. The first of these fields in it picks a route."""
INVOKED_TO_POOL = INVOKED | {"messages": pooling.for_own_task}


def add_api_routes(app: FastAPI, service: Service, options: ServerOptions) -> None:
    bodies = BodyReader(service.images.max_body_bytes)
    handler = GenerationHandler(service, bodies, options.max_num_queued_reqs)

    def with_engine(path: str, endpoint: Endpoint[ResponseBuilder], *kinds: type[Body]) -> None:
        @app.post(path, name=path, openapi_extra=takes(*kinds))
        async def route(request: Request) -> Response:
            return await handler.respond(request, endpoint)

    def without_engine(path: str, endpoint: Endpoint[Json], *kinds: type[Body]) -> None:
        @app.post(path, name=path, openapi_extra=takes(*kinds))
        async def route(request: Request) -> Response:
            async with bodies.held(request) as data:
                return json_response(await service.prepare(endpoint, data))

    chat_batch = functools.partial(ChatResponseBuilder, batch=True)
    with_engine("/v1/completions", CompletionResponseBuilder, protocol.Completion)
    with_engine("/v1/chat/completions", ChatResponseBuilder, protocol.Chat)
    with_engine("/v1/chat/completions/batch", chat_batch, protocol.ChatBatch)
    with_engine("/v1/responses", responses.ResponsesBuilder, responses.Responses)
    with_engine(MESSAGES, anthropic.MessageBuilder, anthropic.Messages)
    for path, endpoint, kind in pooling.ROUTES:
        with_engine(path, endpoint, kind)
    invoked = protocol.Chat, protocol.Completion, pooling.Pooling, pooling.Rerank, pooling.Score
    with_engine("/invocations", _invoke, *invoked)
    without_engine("/v1/responses/input_tokens", responses.count_tokens, responses.Responses)
    without_engine(f"{MESSAGES}/count_tokens", anthropic.count_tokens, anthropic.CountTokens)
    without_engine("/tokenize", tokenizing.tokenize, protocol.Tokenize, protocol.Conversation)
    without_engine("/detokenize", tokenizing.detokenize, protocol.Detokenize)
    is_admin = options.enable_admin_endpoints and service.client.config.enable_lora
    if is_admin or options.allow_runtime_lora_updating:
        add_adapter_routes(app, service, bodies)

    @app.api_route(
        "/v1/responses/{rest:path}", methods=["GET", "POST", "DELETE"], include_in_schema=False
    )
    async def stored_response() -> Response:
        raise ApiError(404, "This server stores no responses; keep the conversation in the client")

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": service.model_cards()})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return json_response(service.model_card(name))


def _invoke(model: ServedModel, value: Any) -> ResponseBuilder:
    for field, endpoint in (INVOKED_TO_POOL if model.pooling_processor else INVOKED).items():
        if isinstance(value, dict) and value.get(field) is not None:
            return endpoint(model, value)
    raise ValueError(f"The body must be a JSON object with one of {', '.join(INVOKED)}")
