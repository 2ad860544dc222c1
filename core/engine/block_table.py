"""What one sequence holds in each cache group."""

from __future__ import annotations

import hashlib
from array import array
from dataclasses import dataclass, field

from core.plugin import SPARE_SLOT


@dataclass(slots=True)
class WindowTable:
    """A sequence's blocks in the pool of one window, by position as in the full layers' table."""

    ids: array[int]
    first: int
    """The entries before this one have been freed, and are SPARE_BLOCK."""


@dataclass(slots=True)
class StateSlots:
    """A sequence's slots of recurrent state. Its next step reads one and writes the other."""

    read: int = SPARE_SLOT
    write: int = SPARE_SLOT
    read_length: int = 0
    """How many tokens the state in `read` has seen."""
    written_length: int = 0
    """The same for `write`, or 0 until a step has written it."""
    earlier: tuple[int, int] | None = None
    """The last step's `read` and `read_length`, while the sequence may have to run it again."""
    kept_length: int = 0
    """The length of the latest snapshot that is meant to stay in the prefix cache."""
    passing: bytes = b""
    """The hash of a later snapshot, which the sequence's next one replaces."""


@dataclass(slots=True)
class BlockTable:
    """One sequence's blocks."""

    salt: bytes = b""
    """Begins the chain of hashes, so that only sequences with the same salt share blocks."""
    marks: tuple[tuple[int, bytes], ...] = ()
    """Positions from which on the cache depends on more than tokens, each with a digest of that."""
    ids: array[int] = field(default_factory=lambda: array("i"))
    """The blocks of the full layers."""
    windows: dict[int, WindowTable] = field(default_factory=dict)
    state: StateSlots | None = None
    capacity: int = 0
    """How many tokens every group has blocks for."""
    hashes: list[bytes] = field(default_factory=list)
    """One hash for each full block, which covers every token up to that block's end."""
    cached_blocks: int = 0
    """How many of its blocks have been added to the prefix cache."""
    shared: int = 0
    """How many blocks it shares with its request's other choices, even without prefix caching."""
    forks: tuple[int, ...] = ()
    """The lengths, in order, after which another prompt is likely to differ from this one. A group
    that cannot keep every prefix keeps these.
    """

    def hash_blocks(self, tokens: array[int], count: int, block_size: int) -> list[bytes]:
        """The hashes of the first `count` blocks, and perhaps of more."""
        # The hash is cryptographic, since a collision would show one user what another wrote.
        while (known := len(self.hashes)) < count:
            block = tokens[known * block_size : (known + 1) * block_size].tobytes()
            for position, digest in self.marks:
                if position // block_size == known:
                    block += position.to_bytes(4, "little") + digest
            parent = self.hashes[-1] if known else self.salt
            self.hashes.append(hashlib.sha256(parent + block).digest())
        return self.hashes
