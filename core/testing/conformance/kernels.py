"""Detects when the torch worker falls back from a plugin's kernel to the reference."""

from __future__ import annotations

import contextlib
import logging
import os
import tempfile
from collections.abc import Iterator
from typing import NamedTuple, cast

CACHE_VARIABLE = "CORE_CACHE_DIR"
LOAD_LOGS = (
    "core.executor.cache_sizes",
    "core.executor.lowering",
    "core.executor.model_runner",
    "core.executor.quantization",
    "core.reference.quantized_kernels",
)


class Rejection(NamedTuple):
    op: str
    kernel: str
    reason: str

    @property
    def refused(self) -> bool:
        """Whether the kernel deliberately declined a shape, which is allowed."""
        return self.reason.startswith("raised NotImplementedError ")

    def __str__(self) -> str:
        return f"The {self.op} kernel {self.kernel} {self.reason}"


@contextlib.contextmanager
def _empty_cache() -> Iterator[None]:
    """Use an empty disk cache, since a kernel's native code can change under a cached result."""
    before = os.environ.get(CACHE_VARIABLE)
    with tempfile.TemporaryDirectory() as folder:
        os.environ[CACHE_VARIABLE] = folder
        try:
            yield
        finally:
            del os.environ[CACHE_VARIABLE]
            if before is not None:
                os.environ[CACHE_VARIABLE] = before


@contextlib.contextmanager
def quiet_loads() -> Iterator[None]:
    """Hide what core says of each graph that it loads, such as which ops take a slow path."""
    with contextlib.ExitStack() as stack:
        for log in map(logging.getLogger, LOAD_LOGS):
            stack.callback(log.setLevel, log.level)
            log.setLevel(logging.ERROR)
        yield


@contextlib.contextmanager
def rejected_kernels() -> Iterator[list[Rejection]]:
    """Collect rejections from the log, which also covers a `TorchWorker` that is wrapped."""
    rejections: list[Rejection] = []

    def intercept(record: logging.LogRecord) -> bool:
        if not str(record.msg).startswith("Using the reference for"):
            return True
        rejections.append(Rejection(*cast(tuple[str, str, str], record.args)))
        return False

    log = logging.getLogger("core.reference.kernel_checks")
    level = log.level
    log.setLevel(logging.WARNING)
    log.filters.insert(0, intercept)  # When these contexts nest, the innermost one collects.
    try:
        with _empty_cache():
            yield rejections
    finally:
        log.removeFilter(intercept)
        log.setLevel(level)
