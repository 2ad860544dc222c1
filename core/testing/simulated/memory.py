"""How much of a simulated device's memory its tensors take."""

from __future__ import annotations

import weakref
from collections import deque

from torch import Tensor

from core.testing.simulated.internals import OutOfMemoryError, StorageWeakRef


class DeviceMemory:
    """A device's capacity and usage, in bytes."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.peak = 0
        """The most that `used` has been. Set it to `used` to start afresh."""
        self._sizes: dict[StorageWeakRef, int] = {}
        self._orphans = deque[StorageWeakRef]()
        """Storages whose first tensor is gone. No other can have been freed."""
        self._upper_bound = 0

    @property
    def used(self) -> int:
        for _ in range(len(self._orphans)):
            if (ref := self._orphans.popleft()).expired():
                self._upper_bound -= self._sizes.pop(ref)
            else:
                self._orphans.append(ref)
        return self._upper_bound

    def take(self, host: Tensor) -> None:
        storage = host.untyped_storage()
        if (ref := StorageWeakRef(storage)) in self._sizes:
            return
        size = storage.nbytes()
        if self._upper_bound + size > min(self.peak, self.total):  # Recount only if it matters.
            if size > (free := self.total - self.used):
                raise OutOfMemoryError(f"Tried to allocate {size:,} bytes, with {free:,} free")
            self.peak = max(self.peak, self._upper_bound + size)
        self._sizes[ref] = size
        self._upper_bound += size
        weakref.finalize(host, self._orphans.append, ref)
