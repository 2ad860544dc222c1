"""Streaming clients that cost little, since they share the cores with the server that they time."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import re
import selectors
import socket
import statistics
import time
from collections.abc import Iterator
from typing import NamedTuple


class Figures(NamedTuple):
    throughput: float
    """Output tokens a second."""
    ttft: float
    """The median time to first token, in seconds."""
    p99_itl: float
    """The 99th percentile of inter-token latency, in seconds."""
    max_itl: float


def stream_all(port: int, prompts: list[list[int]], tokens: int) -> Figures:
    """A client for each prompt, all at once. What they receive is only parsed afterwards."""
    arrivals: dict[socket.socket, list[tuple[float, bytes]]] = {}
    requests = [_request(prompt, tokens) for prompt in prompts]
    with selectors.DefaultSelector() as waiting, _without_preempting():
        began = time.perf_counter()
        for request in requests:
            client = socket.create_connection(("127.0.0.1", port))
            client.sendall(request)
            waiting.register(client, selectors.EVENT_READ)
            arrivals[client] = []
        while waiting.get_map():
            for key, _ in waiting.select():
                assert isinstance(key.fileobj, socket.socket)
                data = key.fileobj.recv(1 << 16)
                arrivals[key.fileobj].append((time.perf_counter() - began, data))
                if not data or b"data: [DONE]" in data:
                    waiting.unregister(key.fileobj)
                    key.fileobj.close()
    moments = [_token_times(each, tokens) for each in arrivals.values()]
    gaps = [later - earlier for each in moments for earlier, later in itertools.pairwise(each)]
    return Figures(
        throughput=len(prompts) * tokens / max(each[-1][0] for each in arrivals.values()),
        ttft=statistics.median(each[0] for each in moments),
        p99_itl=statistics.quantiles(gaps, n=100)[-1],
        max_itl=max(gaps),
    )


@contextlib.contextmanager
def _without_preempting() -> Iterator[None]:
    """Run as a batch process, or each arriving token would preempt the server on its core."""
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        yield
    finally:
        os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def _request(prompt: list[int], tokens: int) -> bytes:
    fields = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    body = json.dumps(fields | {"stream": True, "stream_options": {"include_usage": True}})
    head = "POST /v1/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: application/json"
    return f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()


def _token_times(arrivals: list[tuple[float, bytes]], tokens: int) -> list[float]:
    moments, counted, rest = [], None, b""
    for moment, data in arrivals:
        *events, rest = (rest + data).split(b"\n\n")
        for match in filter(None, (re.search(rb"data: (\{.*)", event) for event in events)):
            chunk = json.loads(match[1])
            counted = (chunk.get("usage") or {}).get("completion_tokens", counted)
            if chunk.get("choices"):
                moments.append(moment)
    if counted != tokens:
        raise RuntimeError(f"The server gave {counted} tokens, not {tokens}: {arrivals[-1][1]!r}")
    return moments
