"""What it costs to send a step to local ranks, and to get its result.

    python -m benchmarks.dispatch [--ranks 2]

The ranks belong to a plugin that computes nothing: each notes when a plan reaches it, and keeps its
core busy for a set time, as a model would. Times are medians, in microseconds.

The target is a dispatch in under 100 microseconds. Exits 1 if that is missed for 1 or 32 sequences;
a miss for 256 is only reported.
"""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from core.config import EngineConfig
from core.executor.factory import open_worker
from core.plugin import Backend, Batch, Parts, Rank, StepPlan, StepResult, Worker, hookimpl
from core.plugin.step import greedy_plan

TARGET = 100
"""Dispatch must take fewer microseconds."""
REQUIRED = 1, 32
"""The numbers of sequences for which a miss is a failure."""
STEPS = 300
BLOCKS = 32
"""Blocks in each sequence: a context of 1,024 tokens on the CPU."""
FOLDER = "CORE_DISPATCH_FOLDER"


@hookimpl
def core_backend() -> Backend:
    module = "benchmarks.dispatch"
    return Backend(
        name="idle",
        api=1,
        worker=f"{module}:IdleWorker",
        attention="builtins:object",
        communicator=f"{module}:no_communicator",
    )


def no_communicator(rank: Rank) -> None:
    return None


def arrivals(ranks: int) -> NDArray[np.float64]:
    """[steps, ranks], shared by all the processes, as their clock is."""
    path = Path(os.environ[FOLDER], "arrivals")
    return np.asarray(np.memmap(path, np.float64, "r+", shape=(STEPS, ranks)))


class IdleWorker:
    """A plan's first token is its number, and its first `cached` the microseconds to work."""

    def __init__(self, parts: Parts) -> None:
        self._arrivals, self._index = arrivals(parts.rank.size), parts.rank.index
        if hasattr(os, "sched_setaffinity"):  # As the CPU plugin does.
            cores = sorted(os.sched_getaffinity(0))
            os.sched_setaffinity(0, [cores[parts.rank.index % len(cores)]])

    def step(self, plan: StepPlan) -> Callable[[], StepResult]:
        now, step = time.perf_counter(), plan.batch.tokens.item(0)
        self._arrivals[step, self._index] = now
        while not all(times := self._arrivals[step].tolist()):  # As in a collective.
            os.sched_yield()
        stop, result = max(times) + plan.batch.cached.item(0) / 1e6, StepResult(plan.rows)
        while time.perf_counter() < stop:
            pass
        return lambda: result

    def close(self) -> None:
        pass


def measure(worker: Worker, ranks: int, sequences: int, work: int) -> tuple[float, float]:
    """Microseconds until the last rank has the plan, and for the round trip less the work."""
    rows = np.arange(sequences + 1, dtype=np.int32)
    table = np.ones((sequences, BLOCKS), np.int32)
    batch = Batch(rows[:-1].copy(), rows, np.full(sequences, work, np.int32), table, 32)
    plan, times = greedy_plan(batch, rows[:-1]), np.zeros((2, STEPS))
    time.sleep(0.01)  # For every rank to leave the last step.
    seen = arrivals(ranks)
    seen[:] = 0
    for step in range(STEPS):
        batch.tokens[0], began = step, time.perf_counter()
        worker.step(plan)()
        times[:, step] = began, time.perf_counter()
    dispatch = np.median(seen.max(1) - times[0])
    return 1e6 * float(dispatch), 1e6 * float(np.median(times[1] - times[0])) - work


def judge(slowest: dict[int, float]) -> int:
    """Prints a verdict on the dispatch time of each number of sequences. Gives the exit status."""
    for sequences, dispatch in slowest.items():
        verdict = "meets" if dispatch < TARGET else "MISSES"
        print(f"Dispatch of {sequences}: {dispatch:.1f} {verdict} the target of under {TARGET}")
    return int(any(slowest[sequences] >= TARGET for sequences in REQUIRED))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    ranks = parser.parse_args().ranks
    slowest = dict.fromkeys((*REQUIRED, 256), 0.0)
    with tempfile.TemporaryDirectory() as folder:
        info = Path(folder, "idle-1.dist-info")
        info.mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: idle\nVersion: 1\n")
        (info / "entry_points.txt").write_text("[core.backends]\nidle = benchmarks.dispatch\n")
        Path(folder, "arrivals").write_bytes(bytes(8 * ranks * STEPS))
        sys.path.append(folder)
        os.environ[FOLDER] = folder
        options = {"tensor_parallel_size": ranks, "distributed_executor_backend": "mp"}
        _, worker = open_worker(EngineConfig(**{"model": "none", "device": "idle", **options}))
        try:
            print("| Sequences | Step | Dispatch | Round trip, less the step |\n|---|---|---|---|")
            for work in 0, 5000:
                for sequences in slowest:
                    dispatch, trip = measure(worker, ranks, sequences, work)
                    print(f"| {sequences} | {work} | {dispatch:.0f} | {trip:.0f} |")
                    slowest[sequences] = max(slowest[sequences], dispatch)
        finally:
            worker.close()
    return judge(slowest)


if __name__ == "__main__":
    sys.exit(main())
