"""The jobs of each stage, and which of them run side by side."""

from __future__ import annotations

import fnmatch
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.first_contact.cases import CASES
from benchmarks.first_contact.results import Result, Results

STAGES = {
    "facts": "",
    "conformance": "",
    "models": "Error over rounding's; floor over kernels' time for 1 and 32 decodes and a prompt",
    "speed": "Milliseconds, and the floor's share of them",
    "memory": "",
    "tiles": "The best (rows x columns/warps/stages), its gain, and the floor's share",
}
"""In order, with the legends of their figures."""
ALONE = math.inf
START = 0.25
"""The most of the time that imports from a cold disk and the facts may take."""
MOST_SHARDS, JOBS_FOR_A_CORE = 14, 2


class Setup(NamedTuple):
    device: str
    tiny: bool
    results: Results
    scratch: Path


class Job(NamedTuple):
    """What one process does."""

    name: str
    function: str
    """Of a `Session` and the arguments, as "module:name" in this package."""
    arguments: tuple[Any, ...] = ()
    share: float = 0
    """Its weight when the time that is left is divided. In a whole run, about its seconds."""
    gib: float = ALONE
    """The GPU memory that it needs."""

    @property
    def stage(self) -> str:
        return self.name.partition("/")[0]


FACTS = Job("facts", "facts:gather")


def cores() -> int:
    return len(os.sched_getaffinity(0))


def _jobs(tiny: bool) -> Iterator[Job]:
    shards = 2 if tiny else min(cores(), MOST_SHARDS)
    for shard in range(1, shards + 1):
        yield Job(f"conformance/{shard}", "conformance:shard", (shard, shards), 100, 4)
    yield Job("conformance/large_cache", "conformance:large_cache", (), 100, 10)
    for name, case in CASES.items():
        yield Job(f"models/{name}", "models:check", (name,), 110, case.gib)
    for shape, gib in ("8b", 28), ("1b", 8):
        yield Job(f"speed/{shape}", "speed:measure", (shape, False), 120, gib)
        yield Job(f"speed/{shape}-invariant", "speed:measure", (shape, True), 120, gib)
    yield Job("memory/default", "memory:default_cache", (), 30)
    yield Job("memory/checks", "conformance:of_memory", (), 30)
    yield Job("tiles/bits", "tiles:equal_bits", (), 50, 2)
    for problem in "decode", "prefill", "few_experts", "many_experts", "few_int4", "many_int4":
        for warps in 4, 8:
            yield Job(f"tiles/{problem}-{warps}", "tiles:sweep", (problem, warps), 50, 4)


def select(patterns: Sequence[str], tiny: bool) -> list[Job]:
    jobs, chosen = list(_jobs(tiny)), set()
    for pattern in patterns:
        names = {job.name for job in jobs if job.stage == pattern}
        names.update(fnmatch.filter([job.name for job in jobs], pattern))
        if not names and pattern != FACTS.stage:
            raise ValueError(f"{pattern!r} is none of {', '.join(job.name for job in jobs)}")
        chosen |= names
    return [
        job._replace(gib=0) if tiny and job.gib < ALONE else job
        for job in jobs
        if job.name in chosen
    ]


def waves(jobs: Sequence[Job], free_gib: float, results: Results) -> list[list[Job]]:
    """Jobs of one stage share a wave while the memory and the cores last."""
    found: list[list[Job]] = []
    for job in jobs:
        if free_gib < job.gib < ALONE:
            reason = f"it needs {job.gib} GiB, and the GPU has {free_gib:.0f} free"
            results.add(Result(job.stage, job.name, "skip", reason, brief=reason))
            continue
        for wave in found:
            has_room = sum(each.gib for each in wave) + job.gib <= free_gib
            if wave[0].stage == job.stage and has_room and len(wave) < JOBS_FOR_A_CORE * cores():
                wave.append(job)
                break
        else:
            found.append([job])
    return found
