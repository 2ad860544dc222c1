"""Assigning a host's devices to ranks, for resources that Ray counts but gives no ids for."""

from __future__ import annotations

import errno
import hashlib
import socket
import sys
import time

from core.errors import BackendError

CLAIM_SECONDS = 10.0
"""Ray may give a resource away a moment before its last holder has ended."""


def claim(resource: str, count: int) -> tuple[int, socket.socket]:
    """Claim the lowest free slot of this host's `count`. It is held until the socket is closed.

    The lock is the socket's abstract name, which the kernel frees however the process ends.
    """
    if sys.platform != "linux":
        raise BackendError(
            f"Ray gives no ids for the resource {resource!r}, and core can share it out only on "
            'Linux; use distributed_executor_backend="mp"'
        )
    name = hashlib.sha256(resource.encode()).hexdigest()
    holder, deadline = socket.socket(socket.AF_UNIX), time.monotonic() + CLAIM_SECONDS
    while time.monotonic() < deadline:
        for slot in range(count):
            try:
                holder.bind(f"\0core-slot-{name}-{slot}")
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
            else:
                return slot, holder
        time.sleep(0.05)
    holder.close()
    raise BackendError(
        f"Ray has allotted one of the resource {resource!r}, but other ranks hold all {count} of "
        "this host's; stop them, or declare each device to only one cluster"
    )
