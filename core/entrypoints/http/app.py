"""The FastAPI app: its routes, error handlers and middleware."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from core.entrypoints.http.auth import AccessMiddleware
from core.entrypoints.http.drain import DrainMiddleware, Traffic
from core.entrypoints.http.metrics import HttpMetrics
from core.entrypoints.http.monitor import MonitorMiddleware
from core.entrypoints.http.openapi import add_schemas
from core.entrypoints.http.routes import add_api_routes
from core.entrypoints.http.sleep import add_sleep_routes
from core.entrypoints.http.transport import error_response, json_response
from core.entrypoints.serving.errors import ApiError
from core.entrypoints.serving.options import ServerOptions
from core.entrypoints.serving.service import Service
from core.version import __version__

if TYPE_CHECKING:
    from core.entrypoints.http.traces import Tracer


@dataclass
class AppState:
    """What the app shares with the server that runs it."""

    traffic: Traffic = field(default_factory=Traffic)
    metrics: HttpMetrics = field(default_factory=HttpMetrics)
    tracer: Tracer | None = None


def create_app(service: Service, options: ServerOptions, state: AppState | None = None) -> FastAPI:
    state = state or AppState()
    # /docs and /redoc are off, since those pages load their scripts from a CDN.
    app = FastAPI(
        title="core",
        version=__version__,
        root_path=options.root_path,
        docs_url=None,
        redoc_url=None,
    )
    add_api_routes(app, service, options)
    _add_operator_routes(app, service, options, state)
    add_schemas(app)
    _add_error_handlers(app)

    # Each one goes around those before it.
    app.add_middleware(DrainMiddleware, traffic=state.traffic)
    app.add_middleware(AccessMiddleware, options=options)
    if options.allowed_origins:  # Around the key's check, since a preflight carries no key.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=options.allowed_origins,
            allow_methods=options.allowed_methods,
            allow_headers=options.allowed_headers,
            allow_credentials=options.allow_credentials,
            expose_headers=["X-Request-Id"],
        )
    app.add_middleware(
        MonitorMiddleware,
        options=options,
        routes=set(app.openapi()["paths"]),
        metrics=state.metrics,
        tracer=state.tracer,
    )
    return app


def _add_operator_routes(
    app: FastAPI, service: Service, options: ServerOptions, state: AppState
) -> None:
    @app.get("/health")
    @app.get("/ping")
    @app.post("/ping")
    async def health() -> Response:
        is_leaving = service.client.router.error or state.traffic.is_draining
        return Response(status_code=503 if is_leaving else 200)

    @app.get("/version")
    async def version() -> Response:
        return json_response({"version": __version__})

    @app.get("/metrics")
    async def metrics() -> Response:
        registries = service.client.metrics.registry, state.metrics.registry
        return Response(b"".join(map(generate_latest, registries)), media_type=CONTENT_TYPE_LATEST)

    if options.enable_tokenizer_info_endpoint:

        @app.get("/tokenizer_info")
        async def tokenizer_info() -> Response:
            return json_response(service.tokenizer_info())

    if options.enable_server_load_tracking:

        @app.get("/load")
        async def load() -> Response:
            return json_response({"server_load": state.traffic.load})

    if options.enable_admin_endpoints:
        add_sleep_routes(app, service.client)

        @app.post("/reset_prefix_cache")
        async def reset_prefix_cache() -> Response:
            """Each replica forgets its cached prefixes before it takes another request."""
            service.client.router.reset_prefix_cache()
            return json_response({"success": True})


def _add_error_handlers(app: FastAPI) -> None:
    async def refuse(request: Request, error: Any) -> Response:
        if not isinstance(error, HTTPException):
            return error_response(error, request.scope)
        detail = f"{error.detail}: {request.method} {request.scope['path']}; see /openapi.json"
        response = error_response(ApiError(error.status_code, detail), request.scope)
        response.headers.update(error.headers or {})
        return response

    for kind in HTTPException, ValueError:
        app.add_exception_handler(kind, refuse)
