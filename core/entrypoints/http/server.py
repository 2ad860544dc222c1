"""The server's life cycle: bind, load, serve, then drain or report a dead engine."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import logging
import math
import os
import signal
import socket
import ssl
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import uvicorn

from core.config import EngineConfig
from core.entrypoints.http.app import AppState, create_app
from core.entrypoints.http.connections import keep_queries_out_of_logs, limited_protocol
from core.entrypoints.http.listener import Listener, bind
from core.entrypoints.http.throughput import ThroughputLog
from core.entrypoints.serving.options import ServerOptions
from core.entrypoints.serving.service import Service
from core.errors import BackendError
from core.utils.logs import fields

if TYPE_CHECKING:
    from core.entrypoints.http.traces import Tracer

log = logging.getLogger("core.server")

UNHEALTHY_SECONDS = 2
"""Seconds for which /health shows a dead engine before the process ends."""
FLUSH_SECONDS = 2
"""Seconds that clients get to read the error that ends their requests."""
KEEP_ALIVE = 75
"""Seconds. Longer than clients' and load balancers' own, so they close first and lose nothing."""


def serve(config: EngineConfig, options: ServerOptions) -> None:
    """Serve until SIGINT or SIGTERM. Raises `BackendError` if the engine dies."""
    _check_certificate(options)
    label = _metrics_label(config, options)
    _set_log_levels(options)
    with (
        _tracing(options, label or [*options.served_model_name, config.model][0]) as tracer,
        contextlib.closing(bind(options)) as listener,
        contextlib.closing(Service(config, options, label)) as service,
    ):
        log.info("%s", service.startup_line())
        server = _Server(service, options, listener, tracer)
        server.run([listener.socket])
        if server.failure:
            raise BackendError(f"The server stops, since its engine is lost. {server.failure}")


def _set_log_levels(options: ServerOptions) -> None:
    """These three speak without --verbose."""
    level = uvicorn.config.LOG_LEVELS[options.uvicorn_log_level]
    silent = options.disable_uvicorn_access_log
    logging.getLogger("core.requests").setLevel(logging.CRITICAL if silent else level)
    logging.getLogger("core.stats").setLevel(logging.INFO)
    log.setLevel(logging.INFO)


def _metrics_label(config: EngineConfig, options: ServerOptions) -> str | None:
    """/metrics needs no key, so on a server with keys its label must not reveal a local path."""
    path = Path(config.model).expanduser()
    is_private = options.api_key and not options.served_model_name and path.exists()
    return Path(os.path.abspath(path)).name if is_private else None


def _check_certificate(options: ServerOptions) -> None:
    if options.ssl_certfile:
        try:
            context = ssl.create_default_context(
                ssl.Purpose.CLIENT_AUTH, cafile=options.ssl_ca_certs
            )
            context.load_cert_chain(options.ssl_certfile, options.ssl_keyfile)
            context.set_ciphers(options.ssl_ciphers or "DEFAULT")
        except OSError as error:
            raise ValueError(f"The --ssl flags cannot be used ({error}); check them") from None


@contextlib.contextmanager
def _tracing(options: ServerOptions, model_name: str) -> Iterator[Tracer | None]:
    if not options.otlp_traces_endpoint:
        yield None
        return
    try:
        from core.entrypoints.http.traces import Tracer
    except ImportError as error:
        raise ValueError(
            f"--otlp-traces-endpoint needs OpenTelemetry ({error}); run: "
            "pip install opentelemetry-sdk opentelemetry-exporter-otlp"
        ) from None
    with contextlib.closing(Tracer(options.otlp_traces_endpoint, model_name)) as tracer:
        yield tracer


class _Server(uvicorn.Server):
    def __init__(
        self, service: Service, options: ServerOptions, listener: Listener, tracer: Tracer | None
    ) -> None:
        state = AppState(tracer=tracer)
        config = uvicorn.Config(
            create_app(service, options, state),
            http=limited_protocol(options.max_num_queued_reqs, state.metrics.count_refusal),
            lifespan="off",
            ws="none",
            log_config=None,
            log_level=options.uvicorn_log_level,
            access_log=False,
            timeout_keep_alive=KEEP_ALIVE,
            ssl_certfile=options.ssl_certfile,
            ssl_keyfile=options.ssl_keyfile,
            ssl_ca_certs=options.ssl_ca_certs,
            ssl_cert_reqs=options.ssl_cert_reqs,
        )
        config.ssl_ciphers = options.ssl_ciphers or config.ssl_ciphers
        keep_queries_out_of_logs()
        super().__init__(config)
        self.failure: Exception | None = None
        self._service = service
        self._options = options
        self._listener, self._traffic = listener, state.traffic
        interval = math.inf if options.disable_log_stats else options.log_stats_interval
        self._throughput = ThroughputLog(service.client.metrics, interval, time.monotonic())
        self._deadline: float | None = None
        self._stop_now = False

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        gc.freeze()  # A full collection would pause to walk all of transformers.
        self._listener.listen()
        await super().startup(sockets)
        url = self._listener.url("https" if self.config.is_ssl else "http")
        log.info("Serving %s on %s at %s", self._service.names[0], self._service.client.device, url)

    async def on_tick(self, counter: int) -> bool:
        """Returns whether to close the port, which stays open for probes during a drain."""
        if error := self._service.client.router.error:
            self.failure = error
            await asyncio.sleep(UNHEALTHY_SECONDS)
            return True
        await super().on_tick(counter)
        now = time.monotonic()
        self._throughput.tick(now)
        if not self._traffic.is_draining:
            return False
        if self._deadline is None:
            self._deadline = now + self._options.shutdown_timeout
            self._begin_drain()
        return self._stop_now or now >= self._deadline or not self._is_answering()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """End the requests that are still open, and give their clients time to read why."""
        self._service.client.stop()
        closing = asyncio.ensure_future(super().shutdown(sockets))
        await asyncio.wait([closing], timeout=FLUSH_SECONDS)
        for connection in list(self.server_state.connections):  # These clients do not read.
            connection.transport.abort()
        await closing

    def _begin_drain(self) -> None:
        """Close the connections that are kept alive, so that their clients look elsewhere."""
        line = fields(open_requests=len(self._traffic.open), timeout=self._options.shutdown_timeout)
        log.info("Draining", extra=line)
        connections: set[Any] = self.server_state.connections
        for connection in list(connections):
            if connection.cycle:  # A new connection's first request is still to be answered.
                connection.shutdown()

    def _is_answering(self) -> bool:
        """Open connections do not count: closing a TLS connection waits for its idle client."""
        connections: set[Any] = self.server_state.connections
        return bool(self._traffic.open) or any(each.flow.write_paused for each in connections)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn's version raises the signal again, which turns a clean stop into a failure."""

        def note(*_: object) -> None:
            self._stop_now, self._traffic.is_draining = self._traffic.is_draining, True

        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, note)
        yield
