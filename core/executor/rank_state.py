"""What a rank is doing, published so that a hang can be pinned on the rank that causes it.

The state is one byte of shared memory, which the rank's parent can read even when the rank is
stopped, or is hung in native code with the GIL held.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import mmap
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

from core.plugin import Rank

BUSY, IDLE, WAITING = range(3)
"""Running a command, waiting for the driver's next one, and waiting for another rank."""

_state: bytearray | mmap.mmap = bytearray(1)


def publish_to(descriptor: int) -> None:
    global _state
    _state = mmap.mmap(descriptor, 1)


def get() -> int:
    return _state[0]


def put(state: int) -> None:
    _state[0] = state


def waiting(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `function` so that the rank is WAITING while it runs, and stays so if it raises."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        previous, _state[0] = _state[0], WAITING
        result = function(*args, **kwargs)
        _state[0] = previous
        return result

    return wrapper


def connect(factory: str, rank: Rank) -> Any:
    """Create a communicator and wrap its methods in place, since a proxy fails type checks."""
    communicator = waiting(pkgutil.resolve_name(factory))(rank)
    blocking = ["send", "receive", "all_reduce", "all_gather"]
    # Capturable collectives only enqueue work, and a compiler could not trace the wrapper.
    names = blocking[:2] if getattr(communicator, "capturable", False) else blocking
    if hasattr(communicator, "__dict__"):
        present = [name for name in names if hasattr(communicator, name)]
        vars(communicator).update({name: waiting(getattr(communicator, name)) for name in present})
    else:
        _track_class(type(communicator), names)
    # Another kind of communicator may hold a TorchCommunicator, and call it from native code.
    reference = sys.modules.get("core.reference")
    if reference and not isinstance(communicator, reference.TorchCommunicator):
        _track_class(reference.TorchCommunicator, names)
    return communicator


def _track_class(cls: type, names: list[str]) -> None:
    for name in names:
        if not isinstance(inspect.getattr_static(cls, name, None), staticmethod | classmethod):
            with contextlib.suppress(AttributeError, TypeError):  # A native type may be immutable.
                setattr(cls, name, waiting(getattr(cls, name)))
