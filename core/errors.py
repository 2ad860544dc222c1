"""Bad input raises `ValueError`. This module holds the other errors, and shared wording."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class BackendError(RuntimeError):
    """A device plugin is broken, cannot run here, or gave an unusable result."""


class TooLittleMemory(ValueError):
    """The model and its KV cache do not fit the device."""


def suggestion(name: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A "did you mean" clause for a mistyped name; empty if no known name is close."""
    close = difflib.get_close_matches(name, list(known), n=1, cutoff=cutoff)
    return f" (did you mean {close[0]!r}?)" if close else ""
