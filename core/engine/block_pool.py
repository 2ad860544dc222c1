"""A pool of KV blocks or state slots: allocation, reference counts and eviction."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable

from core.plugin import SPARE_BLOCK


class BlockPool:
    """Each block is in use by sequences, evictable with a cached prefix in it, or empty.

    A block is cached under the hash of its prefix. It is never written again, so none is copied.

    Where memory is committed only as it is touched, cached prefixes that never hit would slowly
    commit the whole pool. So beyond `allowance` evictable blocks, one is evicted before an
    untouched block is used. A miss on an evicted prefix raises the allowance enough to keep it.
    Blocks that are unlikely to hit are evicted first, and have `unlikely_allowance` instead.
    """

    def __init__(self, size: int, allowance: int, unlikely_allowance: int = 0) -> None:
        self.size = size
        self._allowance, self._unlikely_allowance = allowance, unlikely_allowance
        self._ref_counts: dict[int, int] = {}
        self._evictable: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._unlikely: OrderedDict[int, None] = OrderedDict()
        self._empty: list[int] = []
        self._untouched = size
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._evictions = 0
        self._evicted: OrderedDict[bytes, int] = OrderedDict()  # `_evictions` at each eviction.

    @property
    def free(self) -> int:
        return self.size - len(self._ref_counts)

    def find(self, digest: bytes) -> int | None:
        return self._block_of.get(digest)

    def has_room(self, count: int, hits: Iterable[int]) -> bool:
        """Whether a sequence can hold `count` blocks, of which `hits` are cached ones."""
        return count - sum(block in self._ref_counts for block in hits) <= self.free

    def hold(self, block: int) -> None:
        """Take a reference to a cached block."""
        self._evictable.pop(block, None)
        self._unlikely.pop(block, None)
        self._ref_counts[block] = self._ref_counts.get(block, 0) + 1

    def allocate(self) -> int:
        """Take a block to write to. There must be a free one."""
        if self._empty:
            block = self._empty.pop()
        elif len(self._unlikely) > (self._unlikely_allowance if self._untouched else 0):
            block, _ = self._unlikely.popitem(last=False)
            del self._block_of[self._hash_of.pop(block)]
        elif self._untouched and len(self._evictable) <= self._allowance:
            self._untouched -= 1
            block = SPARE_BLOCK + self.size - self._untouched
        else:
            block = self._evict()
        self._ref_counts[block] = 1
        return block

    def release(self, block: int, *, unlikely: bool = False) -> None:
        self._ref_counts[block] -= 1
        if not self._ref_counts[block]:
            del self._ref_counts[block]
            if block in self._hash_of:
                (self._unlikely if unlikely else self._evictable)[block] = None
            else:
                self._empty.append(block)

    def cache(self, block: int, digest: bytes) -> None:
        """Add a block to the prefix cache, unless another that is in use has this prefix.

        An unused one gives way, since it would be evicted before the blocks that follow this one.
        """
        if self._block_of.get(digest) not in self._ref_counts:
            self.uncache(digest)
            self._block_of[digest], self._hash_of[block] = block, digest

    def uncache(self, digest: bytes) -> None:
        """Remove a prefix's block, if any, from the cache. Sequences that use it keep it."""
        if (block := self._block_of.pop(digest, None)) is not None:
            del self._hash_of[block]
            if block not in self._ref_counts:
                self.hold(block)
                self.release(block)

    def note_misses(self, digests: Iterable[bytes]) -> None:
        """Raise the allowance, if these prefixes were evicted only because of it."""
        for digest in digests if self._evicted else ():
            if (then := self._evicted.pop(digest, None)) is not None:
                wanted = len(self._evictable) + 2 * (self._evictions - then)
                self._allowance = max(self._allowance, wanted)

    def reset_prefix_cache(self) -> None:
        self._empty.extend(sorted([*self._evictable, *self._unlikely], reverse=True))
        for each in self._evictable, self._unlikely, self._block_of, self._hash_of:
            each.clear()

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
