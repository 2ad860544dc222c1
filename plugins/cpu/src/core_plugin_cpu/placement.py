"""Pins each of a host's ranks to its own cores. Memory then follows by NUMA first touch."""

from __future__ import annotations

import contextlib
import os
from collections import defaultdict
from pathlib import Path
from typing import ClassVar

from core.plugin import Rank, host_cores

TOPOLOGY = Path("/sys/devices/system/cpu")

Core = list[int]
"""The CPU numbers of a physical core's hardware threads."""


def _nodes(allowed: set[int]) -> list[list[Core]]:
    """The cores of each NUMA node."""
    nodes: dict[str, dict[str, Core]] = defaultdict(lambda: defaultdict(list))
    for cpu in sorted(allowed):
        folder = TOPOLOGY / f"cpu{cpu}"
        siblings = folder / "topology/thread_siblings_list"
        node = next((path.name for path in folder.glob("node[0-9]*")), "")
        nodes[node][siblings.read_text() if siblings.exists() else str(cpu)].append(cpu)
    return [list(cores.values()) for cores in nodes.values()]


def share_of(allowed: set[int], rank: Rank) -> set[int]:
    """This rank's equal share of whole cores, within one NUMA node if every rank's can be."""
    nodes = _nodes(allowed)
    cores = [core for node in nodes for core in node]
    each = len(cores) // rank.local_size
    if not each:  # More ranks than cores: leave placement to the OS scheduler.
        return allowed

    def runs(cores: list[Core]) -> list[list[Core]]:
        return [cores[start : start + each] for start in range(0, len(cores) - each + 1, each)]

    shares = [run for node in nodes for run in runs(node)]
    if len(shares) < rank.local_size:
        shares = runs(cores)
    return {cpu for core in shares[rank.local_index] for cpu in core}


class Pinning:
    """Keeps this process on its rank's cores, until all the workers of the rank release it."""

    _holders: ClassVar[set[Pinning]] = set()
    _before: ClassVar[set[int]] = set()
    _cores_before = 0

    def __init__(self, rank: Rank) -> None:
        if rank.local_size > 1 and hasattr(os, "sched_setaffinity"):
            if not self._holders:
                Pinning._before, Pinning._cores_before = os.sched_getaffinity(0), host_cores()
                _confine(share_of(self._before, rank))
            self._holders.add(self)

    @classmethod
    def cores_to_share(cls, rank: Rank) -> int:
        """Those of all of the host's ranks, even if this one is pinned already."""
        return cls._cores_before if cls._holders and rank.local_size > 1 else host_cores()

    def release(self) -> None:
        if self._holders == {self}:
            _confine(self._before)
        self._holders.discard(self)


def _confine(cpus: set[int]) -> None:
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):  # It has just ended.
            os.sched_setaffinity(int(thread), cpus)
