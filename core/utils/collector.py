"""Keeping Python's garbage collector out of start-up, where it would only walk live objects."""

from __future__ import annotations

import contextlib
import gc
import importlib
import sys
from collections.abc import Iterator
from types import ModuleType


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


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
