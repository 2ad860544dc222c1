"""The KV cache manager: each sequence's blocks in every cache group, and the prefix cache."""

from __future__ import annotations

from array import array

from core.engine.block_pool import BlockPool
from core.engine.block_table import BlockTable
from core.engine.cache_groups import StateGroup, WindowGroup
from core.executor.cache_sizes import CacheSizes
from core.plugin import Settings

PROMPT_TAIL = 8
"""A chat's next turn may differ in so many last tokens of the prompt, which open the reply."""
MIN_SNAPSHOTS = 8
"""However large a state is, so many unused snapshots are kept if the pool has room."""
SLID_TOKENS = 512
"""Where unused blocks cost memory, so many tokens that windows have left behind are kept."""


class KvCacheManager:
    """A prefix hits only as far as every group can resume from it."""

    def __init__(self, sizes: CacheSizes, settings: Settings, prefix_caching: bool) -> None:
        size = self.block_size = settings.block_size
        self.prefix_caching = prefix_caching
        self._full = BlockPool(sizes.full.size, sizes.full.allowance)
        self._windows = [
            WindowGroup(
                BlockPool(blocks, allowance, SLID_TOKENS // size if sizes.lazy else blocks),
                window,
                size,
                settings.max_num_batched_tokens,
            )
            for window, (blocks, allowance) in sizes.windows.items()
        ]
        self._state: StateGroup | None = None
        self.groups: list[WindowGroup | StateGroup] = [*self._windows]
        """The groups beside that of the full layers."""
        if sizes.states:
            pool = BlockPool(sizes.states.size, max(sizes.states.allowance, MIN_SNAPSHOTS))
            self._state = StateGroup(pool, size)
            self.groups.append(self._state)
        self.pools = [self._full, *(group.pool for group in self.groups)]

    @property
    def usage(self) -> float:
        """The share of the fullest pool that sequences hold."""
        return max(1 - pool.free / pool.size for pool in self.pools)

    def look_up(
        self, table: BlockTable, tokens: array[int], reusable: int
    ) -> tuple[list[int], int]:
        """The full layers' cached blocks of a prefix, and from how many every group can resume."""
        shareable = self._shareable(table, reusable)
        hashes = table.hash_blocks(tokens, shareable, self.block_size)
        found: list[int] = []
        while len(found) < shareable and (block := self._full.find(hashes[len(found)])):
            found.append(block)
        hits = len(found)
        while (usable := min([hits, *(g.longest_hit(hashes, hits) for g in self.groups)])) < hits:
            hits = usable
        return found, hits

    def admit(self, table: BlockTable, tokens: array[int], reusable: int) -> int | None:
        """Allocate an empty table for `tokens`, of which the first `reusable` may be prefix hits.

        Returns how many tokens are already computed, or None if there is no room.
        """
        size, shareable = self.block_size, self._shareable(table, reusable)
        found, hits = self.look_up(table, tokens, reusable)
        hashes, matched, blocks = table.hashes, len(found), -(-len(tokens) // size)
        if not self._full.has_room(blocks, found[:hits]) or not all(
            group.has_room(hashes, hits, blocks) for group in self.groups
        ):
            return None

        for block in found[:hits]:
            self._full.hold(block)
        self._full.note_misses(hashes[matched:shareable])
        table.ids.extend(found[:hits])
        table.cached_blocks = hits
        for group in self.groups:
            if hits < shareable:
                group.note_miss(hashes, shareable)
            group.admit(table, hits, blocks)
        if self.groups:
            tail = self._shareable(table, len(tokens) - PROMPT_TAIL) or self._shareable(
                table, len(tokens) - 1
            )
            table.forks = tuple(sorted({matched * size, tail * size} - {0}))
        self.grow(table, len(tokens), 0)
        return hits * size

    def grow(self, table: BlockTable, length: int, computing: int | None = None) -> bool:
        """Allocate blocks until the table holds `length` tokens. False if the blocks run out.

        Windows need blocks only for the tokens that a step computes: the first `computing`.
        """
        size, ids = self.block_size, table.ids
        computing = length if computing is None else computing
        while len(ids) * size < length and self._full.free:
            ids.append(self._full.allocate())
        blocks = [group.grow(table, -(-computing // size)) for group in self._windows]
        table.capacity = size * min([len(ids), *blocks])
        return len(ids) * size >= length and table.capacity >= computing

    def shrink(self, table: BlockTable, length: int) -> None:
        """Free the blocks past the first `length` tokens, which draft tokens had borrowed."""
        blocks = -(-length // self.block_size)
        while len(table.ids) > blocks:
            self._full.release(table.ids.pop())
        for group in self._windows:
            own = table.windows.get(group.window)
            while own and len(own.ids) > blocks:
                group.pool.release(own.ids.pop())
        table.capacity = min(table.capacity, blocks * self.block_size)

    def begin_step(self, table: BlockTable, computed: int, undo_to: int | None = None) -> int:
        """Free what only earlier steps needed. Returns the position at which the next must start.

        This waits until now because a sequence may take back its last token, to sample it again.
        If it still may, `undo_to` is where its last step began, and `settle` must follow.
        """
        if self._state and table.state:
            computed = self._state.swap(table.state, computed, keep=undo_to is not None)
        for group in self._windows:
            group.slide(table, computed if undo_to is None else undo_to)
        return computed

    def can_undo(self, count: int, sequences: int) -> bool:
        """Whether `count` among so many running sequences can keep what their last step read."""
        return self._state is None or self._state.can_keep(count, sequences)

    def settle(self, table: BlockTable, computed: int) -> int:
        """Follow a sequence that may have gone back. Returns where its next step must start."""
        if self._state and table.state:
            return self._state.settle(table.state, computed)
        return computed

    def fit_chunk(self, table: BlockTable, start: int, stop: int, length: int) -> int:
        """Where a prefill's chunk should end, at `stop` at the latest. Allocates its blocks."""
        if self._state and self._shareable(table, stop):  # Only a chunk's end has a snapshot.
            edge = stop - stop % self.block_size if stop < length else stop
            stop = next((end for end in (*table.forks, edge) if start < end <= stop), stop)
        self.grow(table, length, stop)
        return min(stop, table.capacity)

    def advance(self, table: BlockTable, tokens: array[int], computed: int) -> None:
        """Record that the first `computed` tokens are computed, and cache the prefix they form."""
        shareable = self._shareable(table, computed)
        hashes = table.hash_blocks(tokens, shareable, self.block_size)
        for index in range(table.cached_blocks, shareable):
            self._full.cache(table.ids[index], hashes[index])
            for group in self._windows:
                group.pool.cache(table.windows[group.window].ids[index], hashes[index])
            table.cached_blocks += 1
        if self._state and table.state:
            table.state.written_length = computed
            if shareable * self.block_size == computed:
                self._state.snapshot(table, table.state)

    def uncache(self, table: BlockTable) -> None:
        """Remove a table's prefixes from the cache. Sequences that use their blocks keep them."""
        for pool in self.pools:
            for digest in table.hashes:
                pool.uncache(digest)

    def release(self, table: BlockTable) -> None:
        while table.ids:  # From the end, so that a prefix is evicted after what follows it.
            self._full.release(table.ids.pop())
        for group in self.groups:
            group.release(table)
        table.cached_blocks = table.capacity = 0

    def reset_prefix_cache(self) -> None:
        for pool in self.pools:
            pool.reset_prefix_cache()

    def _shareable(self, table: BlockTable, tokens: int) -> int:
        full = max(tokens, 0) // self.block_size
        return full if self.prefix_caching else min(full, table.shared)
