"""Global and local memory, with their bounds. Data comes and goes as a row of bytes a thread."""

import bisect
import ctypes

import numpy as np

from ptx_emulator.errors import Fault


class Bytes:
    """Memory that is read and written in aligned pieces."""

    def __init__(self, data):
        self.pieces = {size: data.view(f"V{size}") for size in (1, 2, 4, 8, 16)}

    def get(self, offsets, size):
        return self.pieces[size].take(offsets // size).view(np.uint8).reshape(-1, size)

    def set(self, offsets, rows):
        size = rows.shape[1]
        self.pieces[size][offsets // size] = rows.view(f"V{size}")[:, 0]


def check_alignment(space, addresses, size):
    if np.bitwise_or.reduce(addresses) % size:
        raise Fault(f"a misaligned access of {size} bytes to {space} memory")


class Partitioned:
    """So many bytes for each of some owners, who all count their addresses from zero."""

    def __init__(self, space, owners, size):
        self.space, self.size, self.stride = space, size, -(-size // 16) * 16
        self.bytes = Bytes(np.full(owners * self.stride, 0xFF, np.uint8))  # NaN, as any float.

    def offsets(self, owners, addresses, size):
        check_alignment(self.space, addresses, size)
        if addresses.min() < 0 or addresses.max() > self.size - size:
            raise Fault(f"an access outside the {self.size} bytes of {self.space} memory")
        return owners * self.stride + addresses


class LocalMemory(Partitioned):
    def load(self, threads, addresses, size):
        return self.bytes.get(self.offsets(threads, addresses, size), size)

    def store(self, threads, addresses, rows):
        self.bytes.set(self.offsets(threads, addresses, rows.shape[1]), rows)


class GlobalMemory:
    """The host's own memory, within some spans. Those that overlap count as one."""

    def __init__(self, spans):
        self.starts, self.stops = [], []
        for start, stop in sorted(spans):
            if self.stops and start < self.stops[-1]:
                self.stops[-1] = max(self.stops[-1], stop)
            else:
                self.starts.append(start)
                self.stops.append(stop)
        self.regions = list(map(self._region, self.starts, self.stops))

    @staticmethod
    def _region(start, stop):
        start, stop = start & -16, stop + 15 & -16
        array = (ctypes.c_uint8 * (stop - start)).from_address(start)
        return start, Bytes(np.frombuffer(array, np.uint8))

    def _parts(self, addresses, size):
        """For each region in turn, which of the accesses go there, and their offsets."""
        check_alignment("global", addresses, size)
        low, high = int(addresses.min()), int(addresses.max())
        first, last = (bisect.bisect(self.starts, each) - 1 for each in (low, high))
        for index in range(first, last + 1):
            some = slice(None)
            if first != last:
                some = np.flatnonzero(np.searchsorted(self.starts, addresses, "right") == index + 1)
                high = int(addresses[some].max(initial=0))
            if index < 0:
                raise Fault("a global access before every tensor")
            if (excess := high + size - self.stops[index]) > 0:
                raise Fault(f"a global access that ends {excess} bytes beyond a tensor")
            base, region = self.regions[index]
            yield region, some, addresses[some] - base

    def get(self, threads, addresses, size):
        rows = np.empty((len(addresses), size), np.uint8)
        for region, some, offsets in self._parts(addresses, size):
            rows[some] = region.get(offsets, size)
        return rows

    def set(self, threads, addresses, rows):
        for region, some, offsets in self._parts(addresses, rows.shape[1]):
            region.set(offsets, rows[some])

    load, store = get, set
