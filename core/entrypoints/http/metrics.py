"""Prometheus metrics of the HTTP server and its process, under the names that vLLM exposes."""

from __future__ import annotations

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector

from core.metrics import SECONDS

METHODS = {"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"}
STATUS_ROUTES = {"/health", "/ping", "/metrics", "/load", "/version"}
"""Routes that only report on the server. They are not counted, and answer during a drain."""
FEW_SECONDS = (0.1, 0.5, 1, 5, 10, 30, 60, 300)


class HttpMetrics:
    """No label takes a client's text, so a client cannot add series without end."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._requests = Counter(
            "http_requests",
            "Requests, by the class of their status",
            ["method", "status", "handler"],
            registry=registry,
        )
        self._outcomes = Counter(
            "core:http_responses",
            "Requests, by their exact status, or that of the error that ended their stream",
            ["code", "handler"],
            registry=registry,
        )
        self._durations = Histogram(
            "http_request_duration_seconds",
            "From a request's headers to the end of its response",
            ["method", "handler"],
            buckets=FEW_SECONDS,
            registry=registry,
        )
        self._fine_durations = Histogram(
            "http_request_duration_highr_seconds",
            "The same for all routes together, in finer buckets",
            buckets=SECONDS,
            registry=registry,
        )

    def count_refusal(self, status: int) -> None:
        """For a connection that is refused before its request has been read."""
        self._requests.labels("other", f"{status // 100}xx", "none").inc()
        self._outcomes.labels(status, "none").inc()

    def observe(self, method: str, route: str, status: int, outcome: int, seconds: float) -> None:
        """`status` is the one in the response's head, and `outcome` how the request ended."""
        if route in STATUS_ROUTES:
            return
        method = method if method in METHODS else "other"
        self._requests.labels(method, f"{status // 100}xx", route).inc()
        self._outcomes.labels(outcome, route).inc()
        self._durations.labels(method, route).observe(seconds)
        self._fine_durations.observe(seconds)
