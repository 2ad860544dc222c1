"""Shared memory, with a check of each access against the others since the last barrier.

Each cell remembers its last writer and its last reader as a stamp: the count of its block's
barriers, and then the warp. Asynchronous work takes effect at once, but its cells stay taken until
it has been waited for.
"""

import numpy as np

from ptx_emulator.errors import Fault
from ptx_emulator.formats import WARP
from ptx_emulator.memory import Partitioned

WARP_BITS = 6
SEVERAL = (1 << WARP_BITS) - 1
"""In a stamp, in the place of a warp."""


def _by_another_warp(stamps, own):
    return (stamps ^ own) - 1 < SEVERAL  # Unsigned, so the same stamp is far off.


def _stamp(stamps, cells, own):
    several = _by_another_warp(stamps[cells], own)
    stamps[cells] = own
    several |= stamps[cells] != own
    stamps[cells[several]] |= SEVERAL


class Groups:
    """Asynchronous work, which each thread commits in groups."""

    def __init__(self, count):
        self.committed, self.work = np.zeros(count, int), []

    def start(self, threads, cells):
        self.work.append((threads, cells, self.committed[threads]))

    def commit(self, active):
        self.committed += active

    def wait(self, active, left):
        """Gives the threads and cells of all but the last `left` groups."""
        limits, work, self.work = np.where(active, self.committed - left, 0), self.work, []
        for threads, cells, groups in work:
            done = groups < limits[threads]
            if done.any():
                yield threads[done], cells[done]
            if not done.all():
                self.work.append((threads[~done], cells[~done], groups[~done]))


class SharedMemory(Partitioned):
    def __init__(self, threads, size, cell):
        """`cell` is the size of the kernel's narrowest access."""
        blocks = threads.count // threads.size
        super().__init__("shared", blocks, size)
        self.block, self.cell, cells = threads.block, cell, blocks * self.stride // cell
        self.warps = (threads.index % threads.size // WARP).astype(np.uint32)
        self.after(threads.barriers)
        self.fences = np.ones(threads.count, np.uint32)
        self.writers, self.readers, self.unfenced = np.zeros((3, cells), np.uint32)
        self.copying, self.multiplying = np.zeros((2, cells), np.uint8)
        self.copies, self.products = Groups(threads.count), Groups(threads.count)

    def after(self, barriers):
        self.stamps = barriers << WARP_BITS | self.warps

    def proxy_fence(self, threads):
        self.fences += threads.active

    def _locate(self, threads, addresses, size):
        offsets = self.offsets(self.block[threads], addresses, size)
        cells = (offsets // self.cell)[:, None] + np.arange(size // self.cell)
        if self.copies.work and self.copying[cells].any():
            raise Fault("an access to shared memory before the wait for its cp.async")
        return offsets, cells

    def _check_read(self, cells, own):
        if _by_another_warp(self.writers[cells], own).any():
            raise Fault("a read of shared memory races with another warp's write")

    def _check_write(self, cells, own):
        if _by_another_warp(self.readers[cells], own).any():
            raise Fault("a write to shared memory races with another warp's read")
        if self.products.work and self.multiplying[cells].any():
            raise Fault("a write to shared memory before the wait for the wgmma that reads it")

    def load(self, threads, addresses, size):
        offsets, cells = self._locate(threads, addresses, size)
        own = self.stamps[threads, None]
        self._check_read(cells, own)
        _stamp(self.readers, cells, own)
        return self.bytes.get(offsets, size)

    def _write(self, threads, addresses, rows):
        """Warps may write the same value, as they do where a layout repeats it."""
        size, own = rows.shape[1], self.stamps[threads, None]
        offsets, cells = self._locate(threads, addresses, size)
        self._check_write(cells, own)
        contested = _by_another_warp(self.writers[cells], own).repeat(self.cell, 1)
        differs = (contested & (self.bytes.get(offsets, size) != rows)).any()
        self.bytes.set(offsets, rows)
        if differs or (self.bytes.get(offsets, size) != rows).any():
            raise Fault("two threads write different values to the same shared memory")
        return cells

    def store(self, threads, addresses, rows):
        cells = self._write(threads, addresses, rows)
        _stamp(self.writers, cells, self.stamps[threads, None])
        self.unfenced[cells] = self.fences[threads, None]

    def get(self, threads, addresses, size):
        """For an atomic, which races with anything but its like."""
        offsets, cells = self._locate(threads, addresses, size)
        self._check_read(cells, self.stamps[threads, None])
        self._check_write(cells, self.stamps[threads, None])
        return self.bytes.get(offsets, size)

    def set(self, threads, addresses, rows):
        self.bytes.set(self._locate(threads, addresses, rows.shape[1])[0], rows)

    def start_copy(self, threads, addresses, rows):
        cells = self._write(threads, addresses, rows)
        self.copying[cells], self.unfenced[cells] = True, 0
        self.copies.start(threads, cells)

    def finish_copies(self, active, left):
        for threads, cells in self.copies.wait(active, left):
            self.copying[cells] = False
            _stamp(self.writers, cells, self.stamps[threads, None])

    def start_product(self, threads, addresses):
        """The threads stand for their warpgroups."""
        offsets, cells = self._locate(threads, addresses, 16)
        if (self.writers[cells] >> WARP_BITS == self.stamps[threads, None] >> WARP_BITS).any():
            raise Fault("wgmma's read of shared memory races with a write")
        if (self.unfenced[cells] == self.fences[threads, None]).any():
            raise Fault("wgmma reads a store to shared memory with no proxy fence between")
        self.multiplying[cells] += 1
        self.products.start(threads, cells)
        return self.bytes.get(offsets, 16)

    def finish_products(self, active, left):
        for threads, cells in self.products.wait(active, left):
            self.multiplying[cells] -= 1
            self.readers[cells] = self.stamps[threads, None] | SEVERAL
