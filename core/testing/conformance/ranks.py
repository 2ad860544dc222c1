"""Runs multi-rank trials in a fresh interpreter for each rank. No process outlives the run."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from core.plugin import Graph
from core.plugin.step import Floats

DEADLINE = 120.0
"""The seconds that each trial may take; starting a device can take most of a minute."""

Outputs = dict[tuple[int, int], Floats]
"""Logits, by sequence and position."""


class Trial(NamedTuple):
    """One sharded graph and the token sequences to run through it."""

    graphs: list[Graph]  # One for each rank.
    stages: int
    sequences: list[list[int]]
    mixed: bool
    options: dict[str, Any]  # Arguments of `Harness`.


def outputs_file(folder: Path, trial: int, rank: int) -> Path:
    return folder / f"{trial}.{rank}.outputs"


def run_ranks(device: str, trials: list[Trial]) -> list[Outputs | str]:
    """Each trial's logits, or why it did not finish. All trials need the same number of ranks."""
    ranks = range(len(trials[0].graphs))
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "trials").write_bytes(pickle.dumps(trials))
        with contextlib.ExitStack() as stack:
            ending = _wait([stack.enter_context(_rank(device, i, folder)) for i in ranks], folder)
        fault = ending or "a rank exited early"
        for index in ranks:
            if log := (folder / f"{index}.log").read_text(errors="replace").strip():
                fault += f"\nRank {index} ended with:\n{log[-1500:]}"
        results: list[Outputs | str] = []
        for number in range(len(trials)):
            files = [outputs_file(folder, number, index) for index in ranks]
            if all(map(Path.exists, files)):
                each = [pickle.loads(file.read_bytes()) for file in files]
                results.append({key: row for outputs in each for key, row in outputs.items()})
            else:
                results.append(fault)
    if ending and fault not in results:
        results[-1] = f"after close, {fault}"
    return results


@contextlib.contextmanager
def _rank(device: str, index: int, folder: Path) -> Iterator[subprocess.Popen[bytes]]:
    module = "core.testing.conformance.rank_main"
    command = [sys.executable, "-m", module, device, str(index), str(folder)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    with (folder / f"{index}.log").open("wb") as log:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd=folder,
            env=environment,
            start_new_session=True,  # So that whatever the plugin starts can be ended with it.
        )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _wait(processes: list[subprocess.Popen[bytes]], folder: Path) -> str | None:
    """Wait for all ranks, or for one to fail, which would block the rest. Returns any failure."""
    stop, finished = time.monotonic() + DEADLINE, 0
    while time.monotonic() < stop:
        if (count := len(list(folder.glob("*.outputs")))) > finished:
            stop, finished = time.monotonic() + DEADLINE, count
        codes = [process.poll() for process in processes]
        failed = [f"rank {i} exited with status {code}" for i, code in enumerate(codes) if code]
        if failed:
            return " and ".join(failed)
        if None not in codes:
            return None
        time.sleep(0.05)
    return f"the ranks were still running after {DEADLINE:g} s; they may be deadlocked"
