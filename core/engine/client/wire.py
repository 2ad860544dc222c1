"""Sends commands to an engine. Their large arrays go beside the pickle, and are never copied.

A copy would hold the GIL, and so stall the event loop at one end and the step at the other.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from core.utils import pages
from core.utils.processes import Channel

LARGE = 1 << 16
PIECE = 1 << 26
"""The most bytes sent at once, since the socket's timeout applies to each call as a whole."""


class _Envelope(NamedTuple):
    pickled: bytes
    sizes: list[int]


def setting_aside(buffers: list[pickle.PickleBuffer]) -> Callable[[pickle.PickleBuffer], bool]:
    """A pickler's `buffer_callback`, which leaves large arrays out and lists them in `buffers`."""

    def is_inline(buffer: pickle.PickleBuffer) -> bool:
        if is_large := buffer.raw().nbytes >= LARGE:
            buffers.append(buffer)
        return not is_large

    return is_inline


def send(channel: Channel, command: Any) -> None:
    """Only one thread may send on a channel in this way."""
    buffers: list[pickle.PickleBuffer] = []
    pickled = pickle.dumps(command, 5, buffer_callback=setting_aside(buffers))
    if not buffers:
        channel.send_bytes(pickled)
        return
    views = [buffer.raw() for buffer in buffers]
    channel.send(_Envelope(pickled, [view.nbytes for view in views]))
    for view in views:
        for start in range(0, view.nbytes, PIECE):
            channel.socket.sendall(view[start : start + PIECE])


def receive(channel: Channel) -> Any:
    """Raises `EOFError` once the other end is closed."""
    message = channel.receive()
    if not isinstance(message, _Envelope):
        return message
    buffers = [pages.empty((size,), np.dtype("u1")).data for size in message.sizes]
    for buffer in buffers:
        channel.receive_into(buffer)
    return pickle.loads(message.pickled, buffers=buffers)
