"""The plugin's environment variables."""

from __future__ import annotations

import os

from core.plugin import host_cores
from core_plugin_cpu import native

MAX_THREADS = 1024


def instruction_set() -> str:
    usable = native.instruction_sets()
    wanted = os.environ.get("CORE_CPU_ISA", "").strip().lower() or usable[0]
    if wanted not in usable:
        raise ValueError(f"CORE_CPU_ISA={wanted} cannot run here; use one of {', '.join(usable)}")
    return wanted


def thread_count(ranks: int = 1, cores: int | None = None) -> int:
    """Threads per rank, when `ranks` ranks share `cores`, by default this host's."""
    if given := os.environ.get("CORE_CPU_THREADS", "").strip():
        if not (given.isdecimal() and 1 <= int(given) <= MAX_THREADS):
            raise ValueError(f"CORE_CPU_THREADS={given} must be a number from 1 to {MAX_THREADS}")
        return int(given)
    # Job schedulers set this to a program's share of the machine.
    share = os.environ.get("OMP_NUM_THREADS", "").strip()
    limit = int(share) if share.isdecimal() and int(share) else MAX_THREADS
    return min(max((cores or host_cores()) // ranks, 1), limit)


def cache_bytes() -> int:
    """The size limit of the on-disk cache of packed weights."""
    given = os.environ.get("CORE_CPU_CACHE_GIB", "").strip() or "16"
    if not given.isdecimal():
        raise ValueError(f"CORE_CPU_CACHE_GIB={given} must be a whole number; 0 keeps nothing")
    return int(given) << 30
