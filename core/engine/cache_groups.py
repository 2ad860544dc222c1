"""The cache groups: the layers that keep every block, a window of blocks, or a recurrent state.

Each has its own pool. `hits` counts the blocks of a prefix, and `hashes` are a sequence's own.
"""

from __future__ import annotations

from array import array

from core.engine.block_pool import BlockPool
from core.engine.block_table import BlockTable, StateSlots, WindowTable
from core.plugin import SPARE_BLOCK, SPARE_SLOT

SNAPSHOT_SPACING = 1024
"""Away from a fork, a sequence keeps its latest snapshot and one in every so many tokens."""


class WindowGroup:
    """The layers of one sliding window. A sequence frees each block that its window has left."""

    def __init__(self, pool: BlockPool, window: int, block_size: int, step_tokens: int) -> None:
        self.pool, self.window, self._block_size = pool, window, block_size
        self._most_held = -(-(window - 1 + step_tokens) // block_size) + 1

    def longest_hit(self, hashes: list[bytes], hits: int) -> int:
        """The longest prefix, of at most `hits` blocks, whose last window is cached."""
        index = hits
        while index > self._first_read(hits * self._block_size):
            index -= 1
            if self.pool.find(hashes[index]) is None:
                hits = index
        return hits

    def has_room(self, hashes: list[bytes], hits: int, blocks: int) -> bool:
        first = self._first_read(hits * self._block_size)
        return self.pool.has_room(min(blocks - first, self._most_held), self._found(hashes, hits))

    def admit(self, table: BlockTable, hits: int, blocks: int) -> None:
        """Take the hits, and at once all the blocks that the prefill holds at any one time."""
        found = self._found(table.hashes, hits)
        for block in found:
            self.pool.hold(block)
        first = hits - len(found)
        table.windows[self.window] = WindowTable(array("i", [SPARE_BLOCK] * first + found), first)
        self.grow(table, min(blocks, first + self._most_held))

    def note_miss(self, hashes: list[bytes], wanted: int) -> None:
        self.pool.note_misses(hashes[self._first_read(wanted * self._block_size) : wanted])

    def grow(self, table: BlockTable, blocks: int) -> int:
        """Allocate up to `blocks` entries, as far as the pool goes. Returns how many there are."""
        ids = table.windows[self.window].ids
        while len(ids) < blocks and self.pool.free:
            ids.append(self.pool.allocate())
        return len(ids)

    def slide(self, table: BlockTable, computed: int) -> None:
        """Free the blocks that no token from position `computed` on reads."""
        own, size = table.windows[self.window], self._block_size
        while own.first < self._first_read(computed):
            useful = any(self._first_read(fork) <= own.first < fork // size for fork in table.forks)
            self.pool.release(own.ids[own.first], unlikely=not useful)
            own.ids[own.first] = SPARE_BLOCK
            own.first += 1

    def release(self, table: BlockTable) -> None:
        if own := table.windows.pop(self.window, None):
            for block in reversed(own.ids[own.first :]):
                self.pool.release(block)

    def _first_read(self, position: int) -> int:
        """The first block that the token at `position` reads."""
        return max(position - self.window + 1, 0) // self._block_size

    def _found(self, hashes: list[bytes], hits: int) -> list[int]:
        found = map(self.pool.find, hashes[self._first_read(hits * self._block_size) : hits])
        return [block for block in found if block is not None]


class StateGroup:
    """The recurrent layers. A step reads one slot and writes another, so it can be run again.

    That also makes snapshots free: when a step ends on a block's edge, the slot that it wrote is
    cached under that block's hash, and the next step writes elsewhere.
    """

    def __init__(self, pool: BlockPool, block_size: int) -> None:
        self.pool, self._block_size = pool, block_size
        self._sequences = 0

    def longest_hit(self, hashes: list[bytes], hits: int) -> int:
        while hits and self.pool.find(hashes[hits - 1]) is None:
            hits -= 1
        return hits

    def has_room(self, hashes: list[bytes], hits: int, blocks: int) -> bool:
        """Every running sequence is sure of two slots, so that none is preempted for one."""
        return 2 * (self._sequences + 1) <= self.pool.size

    def admit(self, table: BlockTable, hits: int, blocks: int) -> None:
        length = hits * self._block_size
        table.state = StateSlots(read_length=length, kept_length=length)
        if hits and (snapshot := self.pool.find(table.hashes[hits - 1])) is not None:
            self.pool.hold(snapshot)
            table.state.read = snapshot
        table.state.write = self.pool.allocate()
        self._sequences += 1

    def note_miss(self, hashes: list[bytes], wanted: int) -> None:
        self.pool.note_misses(hashes[:wanted])

    def can_keep(self, count: int, sequences: int) -> bool:
        """Whether `count` among so many sequences can have a third slot."""
        return 2 * sequences + count <= self.pool.size

    def swap(self, state: StateSlots, computed: int, keep: bool = False) -> int:
        """Make ready for the step after `computed` tokens. Returns where that step must start.

        If the last token is to be sampled again, the whole step that computed it is run again.
        If that is not yet known, `keep` holds on to the state that it read, until `settle`.
        """
        if not state.written_length:
            return computed
        if state.written_length == computed:
            if keep:
                state.earlier, state.read = (state.read, state.read_length), SPARE_SLOT
            state.read, state.write, state.read_length = state.write, state.read, computed
        if state.write != SPARE_SLOT:
            self.pool.release(state.write)
        state.write, state.written_length = self.pool.allocate(), 0
        return state.read_length

    def settle(self, state: StateSlots, computed: int) -> int:
        """Go back to the state that `swap` kept, or free it. Returns where the next step starts."""
        if state.earlier:
            (unused, length), state.earlier = state.earlier, None
            if computed < state.read_length:
                state.read, unused = unused, state.read
                state.read_length = computed = length
            if unused != SPARE_SLOT:
                self.pool.release(unused)
        return computed

    def snapshot(self, table: BlockTable, state: StateSlots) -> None:
        """Cache the state just written, which lies on a block's edge."""
        length = state.written_length
        digest = table.hashes[length // self._block_size - 1]
        if state.passing:
            self.pool.uncache(state.passing)
        stays = length in table.forks or length - state.kept_length >= SNAPSHOT_SPACING
        state.passing = b"" if stays or self.pool.find(digest) else digest
        self.pool.cache(state.write, digest)
        if stays:
            state.kept_length = length

    def release(self, table: BlockTable) -> None:
        if state := table.state:
            self.settle(state, state.read_length)
            for slot in {state.read, state.write} - {SPARE_SLOT}:
                self.pool.release(slot)
            table.state = None
            self._sequences -= 1
