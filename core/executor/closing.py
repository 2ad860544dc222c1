"""Closing the parts that core made for a worker: after that worker, and once each."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable
from typing import Any, TypeVar, cast

from core.plugin import Worker

log = logging.getLogger(__name__)

T = TypeVar("T")


class OpenParts:
    """Those parts of one worker that have a `close`. The worker may close any of them first."""

    def __init__(self) -> None:
        self._closers: list[Callable[[], None]] = []

    def add(self, part: T) -> T:
        if callable(close := getattr(part, "close", None)):
            once = _once(close)
            if _replace_close(part, once):
                self._closers.append(once)
            else:  # Core could not tell if the worker had closed it, and twice may be fatal.
                log.info("%s is an immutable type, so its worker must close it", type(part))
        return part

    def close(self) -> None:
        with contextlib.ExitStack() as stack:  # Closes all, last first, even if one fails.
            for close in self._closers:
                stack.callback(close)

    def abandon(self) -> None:
        """Close them when no worker could be made. An error here must not hide that one's."""
        try:
            self.close()
        except Exception as error:
            log.warning("A part of a worker that did not start failed to close: %r", error)

    def closed_after(self, worker: Worker) -> Worker:
        """`worker`, with a `close` that goes on to close the parts."""
        return cast(Worker, _WorkerWithParts(worker, self)) if self._closers else worker


class _WorkerWithParts:
    """A proxy, since a worker may call its own `close` and then go on, as to load again."""

    def __init__(self, worker: Worker, parts: OpenParts) -> None:
        self.__wrapped__, self._open_parts = worker, parts

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def close(self) -> None:
        with contextlib.closing(self._open_parts):
            self.__wrapped__.close()


def _once(close: Callable[..., object]) -> Callable[..., None]:
    pending = [close]  # Emptying it also ends the part's reference to itself.

    def close_once(*arguments: Any, **options: Any) -> None:
        if pending:
            pending.pop()(*arguments, **options)

    return close_once


def _replace_close(part: object, close: Callable[..., None]) -> bool:
    """In place, since a proxy would fail the worker's type checks. False if the type forbids it."""
    with contextlib.suppress(AttributeError, TypeError):
        object.__setattr__(part, "close", close)
        return True
    with contextlib.suppress(AttributeError, TypeError):  # It has slots.
        members = {"__slots__": (), "close": staticmethod(close)}
        object.__setattr__(part, "__class__", type(type(part).__name__, (type(part),), members))
        return True
    return False
