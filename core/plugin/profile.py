"""What a worker's optional `profile()` returns, for `core bench`."""

from __future__ import annotations

from typing import NamedTuple


class Usage(NamedTuple):
    """The time and work of one op. `core bench` adds up the entries that have the same name."""

    name: str
    seconds: float
    bytes: float
    """The bytes of weights and KV cache that the op had to read."""
    operations: float
    """Arithmetic operations. A multiply-add counts as two."""
    multiply_rate: float
    """Peak operations per second, in a loop of nothing but the op's multiply instructions."""


class Profile(NamedTuple):
    bandwidth: float
    """Peak bytes per second, in a loop that does nothing but read memory."""
    ops: tuple[Usage, ...]
    """The usage since the previous `profile()`. A worker may start counting at the first call."""
