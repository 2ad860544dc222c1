"""Measures the memory that workers take, without relying on their footprints."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

import psutil

from core.executor.memory import return_to_system
from core.plugin import Memory, Worker, host_memory
from core.testing.conformance.device import Device


def _is_the_hosts(memory: Memory) -> bool:
    return memory.shared or memory.total == host_memory().total


class Meter:
    """Counts from when it is made.

    A device with memory of its own is asked what is free. The host's free memory changes with
    every other program, so there the process is measured.
    """

    def __init__(self, device: Device) -> None:
        self._device, self._process = device, psutil.Process()
        return_to_system()
        self._memory, self._host = self._ask(), self._process.memory_info()

    def _ask(self) -> Memory:
        with contextlib.closing(self._device.worker()) as worker:
            return worker.memory()

    def peak(self, worker: Worker, work: Callable[[], None]) -> int:
        """The most that is seen in use while `work` runs. It may miss a brief peak."""
        if not _is_the_hosts(self._memory):
            work()  # A device's allocator usually keeps what the step needed.
            return self._memory.free - worker.memory().free
        return_to_system()  # What loading and compiling left is not the worker's.
        most = 0
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(work)
            while wait([running], 0.001).not_done:
                most = max(most, self._process.memory_info().rss)
            running.result()
        return int(max(most, self._process.memory_info().rss) - self._host.rss)

    def kept(self) -> int:
        """What is in use now, on the host or the device.

        Where the cache is on the host, zeros that were never written count. Elsewhere they do not,
        since the holes that staging weights leaves in the heap would look the same.
        """
        return_to_system()
        now = self._process.memory_info()
        if _is_the_hosts(self._memory):
            other = getattr(now, "data", 0) - getattr(self._host, "data", 0)
        else:
            other = self._memory.free - self._ask().free
        return int(max(now.rss - self._host.rss, other))
