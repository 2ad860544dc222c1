"""The KV cache's block manager: allocation, reference counts and the prefix cache."""

from __future__ import annotations

import hashlib
from array import array
from collections import OrderedDict
from dataclasses import dataclass, field

from core.plugin import SPARE_BLOCK


@dataclass(slots=True)
class BlockTable:
    """One sequence's blocks."""

    salt: bytes = b""
    """Begins the chain of hashes, so that only sequences with the same salt share blocks."""
    ids: array[int] = field(default_factory=lambda: array("i"))
    hashes: list[bytes] = field(default_factory=list)
    """One hash for each full block, which covers every token up to that block's end."""
    cached_blocks: int = 0
    """How many of its blocks have been added to the prefix cache."""
    shared: int = 0
    """How many blocks it shares with its request's other choices, even without prefix caching."""


class BlockPool:
    """Each block is in use by sequences, evictable with a cached prefix in it, or empty.

    Only full blocks are shared, and those are never written again, so none is ever copied.

    Where memory is committed only as it is touched, cached prefixes that never hit would slowly
    commit the whole cache. So beyond `allowance` evictable blocks, one is evicted before an
    untouched block is used. A miss on an evicted prefix raises the allowance enough to keep it.
    """

    def __init__(self, blocks: int, block_size: int, prefix_caching: bool, allowance: int) -> None:
        self.size = blocks
        self.block_size = block_size
        self.prefix_caching = prefix_caching
        self._allowance = allowance
        self._ref_counts: dict[int, int] = {}
        self._evictable: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._empty: list[int] = []
        self._untouched = blocks
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._evictions = 0
        self._evicted: OrderedDict[bytes, int] = OrderedDict()  # `_evictions` at each eviction.

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._evictable) + self._untouched

    def admit(self, table: BlockTable, tokens: array[int], reusable: int) -> int | None:
        """Allocate an empty table for `tokens`, of which the first `reusable` may be prefix hits.

        Returns how many tokens are already computed, or None if there is no room.
        """
        hits = []
        for index in range(self._shareable(table, reusable)):
            block = self._block_of.get(self._hash(table, tokens, index))
            if block is None:
                break
            hits.append(block)
        already_held = sum(block in self._ref_counts for block in hits)
        if -(-len(tokens) // self.block_size) - already_held > self.free:
            return None
        for block in hits:
            self._evictable.pop(block, None)
            self._ref_counts[block] = self._ref_counts.get(block, 0) + 1
        for index in range(len(hits), reusable // self.block_size if self._evicted else 0):
            if (then := self._evicted.pop(self._hash(table, tokens, index), None)) is None:
                break
            self._allowance = max(
                self._allowance, len(self._evictable) + 2 * (self._evictions - then)
            )
        table.ids.extend(hits)
        table.cached_blocks = len(hits)
        self.grow(table, len(tokens))
        return len(hits) * self.block_size

    def grow(self, table: BlockTable, length: int) -> bool:
        """Allocate blocks until the table holds `length` tokens. False if the blocks run out."""
        while len(table.ids) * self.block_size < length:
            if self._empty:
                block = self._empty.pop()
            elif self._untouched and len(self._evictable) <= self._allowance:
                self._untouched -= 1
                block = SPARE_BLOCK + self.size - self._untouched
            elif self._evictable:
                block = self._evict()
            else:
                return False
            self._ref_counts[block] = 1
            table.ids.append(block)
        return True

    def cache_full_blocks(self, table: BlockTable, tokens: array[int], computed: int) -> None:
        """Add the blocks that the first `computed` tokens fill to the prefix cache."""
        while table.cached_blocks < self._shareable(table, computed):
            digest = self._hash(table, tokens, table.cached_blocks)
            block = table.ids[table.cached_blocks]
            if self._block_of.setdefault(digest, block) == block:
                self._hash_of[block] = digest
            table.cached_blocks += 1

    def uncache(self, table: BlockTable) -> None:
        """Remove a table's blocks from the prefix cache. Sequences that use them keep them."""
        for block in table.ids:
            if digest := self._hash_of.pop(block, None):
                del self._block_of[digest]

    def release(self, table: BlockTable) -> None:
        while table.ids:  # From the end, so that a prefix is evicted after what follows it.
            block = table.ids.pop()
            self._ref_counts[block] -= 1
            if not self._ref_counts[block]:
                del self._ref_counts[block]
                if block in self._hash_of:
                    self._evictable[block] = None
                else:
                    self._empty.append(block)
        table.cached_blocks = 0

    def reset_prefix_cache(self) -> None:
        self._empty.extend(sorted(self._evictable, reverse=True))
        self._evictable.clear()
        self._block_of.clear()
        self._hash_of.clear()

    def _shareable(self, table: BlockTable, tokens: int) -> int:
        full = tokens // self.block_size
        return full if self.prefix_caching else min(full, table.shared)

    def _evict(self) -> int:
        block, _ = self._evictable.popitem(last=False)
        digest = self._hash_of.pop(block)
        del self._block_of[digest]
        if self._untouched:
            self._evicted[digest] = self._evictions
            self._evictions += 1
            if len(self._evicted) > self.size:
                self._evicted.popitem(last=False)
        return block

    def _hash(self, table: BlockTable, tokens: array[int], index: int) -> bytes:
        # The hash is cryptographic, since a collision would show one user what another wrote.
        while (known := len(table.hashes)) <= index:
            block = tokens[known * self.block_size : (known + 1) * self.block_size]
            parent = table.hashes[-1] if known else table.salt
            table.hashes.append(hashlib.sha256(parent + block.tobytes()).digest())
        return table.hashes[index]
