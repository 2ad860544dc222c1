"""Locks that a forked child finds free, whichever thread held them in its parent."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator

from core.utils.optional_torch import hide_advice_of_transformers


class ProcessLock:
    """Re-entrant. `with lock.held():`, or `@lock.held()` on a function."""

    def __init__(self) -> None:
        self._by_process: dict[int, threading.RLock] = {}

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with self._by_process.setdefault(os.getpid(), threading.RLock()):
            yield


class _TransformersLock(ProcessLock):
    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        hide_advice_of_transformers()
        with super().held():
            yield


TRANSFORMERS = _TransformersLock()
"""Held while importing transformers or loading with it: both change process-wide state."""
