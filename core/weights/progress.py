"""The progress bar for weight loading. `Weight` reports its reads, so workers need not."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

DELAY = 2.0


class _Meter:
    def __init__(self, total: int) -> None:
        self._total, self._done, self._due = total, 0, time.monotonic() + DELAY
        self._bar: Any = None

    def add(self, elements: int) -> None:
        elements = min(elements, self._total - self._done)  # A worker may read a weight twice.
        if elements and self._bar is None and time.monotonic() >= self._due:
            from tqdm.auto import tqdm

            self._bar = tqdm(
                desc="Loading", total=self._total, initial=self._done, unit="w", unit_scale=True
            )
        self._done += elements
        if self._bar is not None:
            self._bar.update(elements)
        if self._done == self._total:
            self.close()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


_meter: ContextVar[_Meter | None] = ContextVar("meter", default=None)


@contextlib.contextmanager
def loading(elements: int) -> Iterator[None]:
    """Shows, once it has taken a while, how many of `elements` this thread has read."""
    with contextlib.closing(_Meter(elements)) as meter:
        token = _meter.set(meter)
        try:
            yield
        finally:
            _meter.reset(token)


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    """For reads on behalf of another weight, which counts itself."""
    token = _meter.set(None)
    try:
        yield
    finally:
        _meter.reset(token)


def count_read(elements: int) -> None:
    if (meter := _meter.get()) is not None:
        meter.add(elements)
