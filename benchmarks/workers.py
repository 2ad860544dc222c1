"""Workers for the benchmarks that run a graph without the engine."""

from __future__ import annotations

from core.executor.discovery import create_parts, open_device
from core.plugin import API_VERSION, Backend, Capabilities, Rank, Worker
from core.reference import TorchWorker


def new_worker(device: str) -> Worker:
    """The device "torch" is the worker that torch backends are built on, running on the host."""
    if device != "torch":
        return open_device(device)[1]
    parts = create_parts(Backend(name=device, api=API_VERSION), Rank())
    return TorchWorker(parts, Capabilities(kv_cache_dtypes=("fp8",)))
