"""Keeping Python's garbage collector out of start-up, where it would only walk live objects."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import sys
import threading
from collections.abc import Iterator
from types import ModuleType

_pausers: set[int] = set()
"""The threads that have turned the collector off, and will turn it on again."""


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    if not gc.isenabled():  # Turning it off again could outlast another thread's pause.
        yield
        return
    thread = threading.get_ident()
    try:
        _pausers.add(thread)
        gc.disable()
        yield
    finally:
        gc.enable()
        _pausers.discard(thread)


@contextlib.contextmanager
def collector_resumed() -> Iterator[None]:
    """Lift this thread's pause for a long wait, in which other threads go on making garbage."""
    if threading.get_ident() not in _pausers:
        yield
        return
    try:
        gc.enable()
        yield
    finally:
        gc.disable()


def _after_fork() -> None:
    """A child lacks the threads that would end their pauses."""
    if _pausers:
        _pausers.clear()
        gc.enable()


os.register_at_fork(after_in_child=_after_fork)


def import_uncollected(name: str) -> ModuleType:
    """Import a module, and move the objects that it makes straight to the oldest generation."""
    if name in sys.modules:  # Moving objects at every call would keep garbage from being found.
        return importlib.import_module(name)
    with collector_paused():
        module = importlib.import_module(name)
        if not gc.get_freeze_count():  # What the program has frozen must stay so.
            gc.freeze()
            gc.unfreeze()
    return module
