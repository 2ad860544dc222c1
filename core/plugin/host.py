"""The memory and cores that this process may really use, inside a container too."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

from core.plugin.capabilities import Memory

CGROUP_ROOT = Path("/sys/fs/cgroup")
MEMINFO = Path("/proc/meminfo")
OWN_CGROUPS = Path("/proc/self/cgroup")

# The files that hold the limit and the usage, in cgroups v2 and v1.
MEMORY_FILES = [
    ("memory.max", "memory.current"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes"),
]


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:  # Not Linux, or the other version of cgroups.
        return ""


def _numbers(*paths: Path) -> list[int]:
    """The numbers in these files, without "max" and -1, which mean no limit."""
    return [int(word) for path in paths for word in _read(path).split() if word.isdigit()]


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and its ancestors, any of which may set a limit."""
    own = [Path("/")]
    for line in _read(OWN_CGROUPS).splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if path.startswith("/") and (not controllers or controller in controllers.split(",")):
            own += [Path(path), *Path(path).parents]
    for group in dict.fromkeys(own):
        for root in CGROUP_ROOT, CGROUP_ROOT / controller:
            yield root / group.relative_to("/")


def _page_cache(group: Path) -> int:
    words = _read(group / "memory.stat").split()
    stat = dict(zip(words[::2], words[1::2], strict=False))
    kinds = ("active_file", "inactive_file")
    return sum(int(stat.get(f"total_{kind}", stat.get(kind, 0))) for kind in kinds)


def _machine_memory() -> tuple[int, int]:
    """The total and the available bytes. Importing psutil would add 8 ms to a start on Linux."""
    kib = dict(re.findall(r"^(MemTotal|MemAvailable): +(\d+) kB", _read(MEMINFO), re.MULTILINE))
    total, available = (int(kib.get(name, 0)) << 10 for name in ("MemTotal", "MemAvailable"))
    if 0 < available <= total:
        return total, available
    import psutil  # It also makes up for kernels and containers that give no sensible figure.

    machine = psutil.virtual_memory()
    return machine.total, machine.available


def host_memory() -> Memory:
    total, free = _machine_memory()
    for group in _cgroups("memory"):
        for limit_file, usage_file in MEMORY_FILES:
            for limit in _numbers(group / limit_file):
                used = max(0, sum(_numbers(group / usage_file)) - _page_cache(group))
                total, free = min(total, limit), min(free, limit - used)
    return Memory(total=total, free=max(free, 0), shared=True)


def host_cores() -> int:
    """Physical cores within the affinity mask and the CPU quota; at least 1."""
    if hasattr(os, "sched_getaffinity"):
        topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        allowed = os.sched_getaffinity(0)
        cores = len({_read(Path(topology.format(cpu))) or cpu for cpu in allowed})
    else:
        import psutil

        cores = psutil.cpu_count(logical=False) or 1
    for group in _cgroups("cpu"):
        for files in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
            match _numbers(*(group / name for name in files)):
                case [quota, period] if period:
                    cores = min(cores, math.ceil(quota / period))
    return max(cores, 1)
