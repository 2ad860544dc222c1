"""Runs each job in a process of its own, since a fault on a GPU poisons its process."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import multiprocessing
import os
import pkgutil
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.first_contact.plan import Job, Setup
from benchmarks.first_contact.results import Result

PRELOADED = [
    "torch", "triton", "transformers.modeling_utils", "transformers.models.auto.modeling_auto",
    "transformers.models.llama.modeling_llama", "core.entrypoints.llm", "core.reference",
    "core.cli.conformance",
]  # fmt: skip
ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "OMP_NUM_THREADS": "2",
    "OMP_WAIT_POLICY": "PASSIVE",
    "OPENBLAS_NUM_THREADS": "1",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # Otherwise a library's `is_available` starts the driver.
}
"""Defaults, for jobs that run side by side."""


class Runner:
    """Jobs are forked from a server that has done the imports, which take longer than many do."""

    def __init__(self, setup: Setup) -> None:
        self._setup, self._log = setup, setup.results.path.with_suffix(".log")
        os.environ.update(
            ENVIRONMENT | dict(os.environ), CORE_CACHE_DIR=str(setup.scratch / "core")
        )
        self._context: Any = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(PRELOADED)

    def start(self, first: Job, deadline: float) -> bool:
        """Run the first job, and return whether it could use the device."""
        results = self._setup.results
        with _output_to(self._log):  # The server inherits it.
            probe = self._context.Process(target=_probe, args=(self._setup,))
            try:
                probe.start()
                probe.join(deadline - time.monotonic())
            except (EOFError, ConnectionError):  # An import has ended the server.
                pass
            finally:
                if probe.is_alive():
                    probe.kill()
            if probe.exitcode != 0:  # No fork can use a driver that an import has started.
                self._context = multiprocessing.get_context("spawn")
        self.run([first], deadline)
        return bool(results.figures("facts/device"))

    def run(self, jobs: Sequence[Job], deadline: float) -> None:
        began, started = time.monotonic(), []
        try:
            for job in jobs:
                process = self._context.Process(None, _work, job.name, (job, self._setup, deadline))
                process.start()
                started.append((job, process))
            for _, process in started:
                process.join(deadline - time.monotonic())
        finally:
            codes = [process.exitcode for _, process in started]
            for _, process in started:
                _kill(process)
            for (job, process), code in zip(started, codes, strict=True):
                process.join(0.2)
                self._report(job, code, time.monotonic() - began)

    def _report(self, job: Job, code: int | None, seconds: float) -> None:
        path = _log_of(job, self._setup)
        printed = path.read_text(errors="replace") if path.exists() else ""
        with self._log.open("a") as log:
            log.write(f"==== {job.name}, in a wave of {seconds:.0f} s\n{printed}\n")
        if code == 0:
            return
        printed = printed.partition("\nExtension modules:")[0].strip()  # A crash lists them.
        if code is None:
            message = f"stopped after {seconds:.0f} s"
        elif code < 0:
            message = f"ended by {signal.strsignal(-code)}"
        else:
            message = printed.rpartition("\n")[2] or f"exit code {code}"
        self._setup.results.add(
            Result(job.stage, job.name, "fail", message, seconds, printed[-4000:])
        )


def _kill(process: Any) -> None:
    """With any compilers and ranks that it has started."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    if process.is_alive():  # It has no group of its own yet.
        process.kill()


def _log_of(job: Job, setup: Setup) -> Path:
    return setup.scratch / f"{job.name.replace('/', '-')}.log"


@contextlib.contextmanager
def _output_to(path: Path) -> Iterator[None]:
    saved = {number: os.dup(number) for number in (1, 2)}
    with path.open("ab") as file:
        for number in saved:
            os.dup2(file.fileno(), number)
    try:
        yield
    finally:
        sys.stdout.flush()
        for number, copy in saved.items():
            os.dup2(copy, number)
            os.close(copy)


def _probe(setup: Setup) -> None:
    pkgutil.resolve_name(f"{__package__}.facts:probe")(setup.device)


def _work(job: Job, setup: Setup, deadline: float) -> None:
    os.setsid()
    gc.freeze()  # Or each collection walks all of torch and transformers.
    with _log_of(job, setup).open("ab") as file:
        for number in 1, 2:
            os.dup2(file.fileno(), number)
    faulthandler.enable()
    faulthandler.dump_traceback_later(max(deadline - time.monotonic() - 0.5, 0.1))
    session = pkgutil.resolve_name(f"{__package__}.session:Session")(job, setup, deadline)
    pkgutil.resolve_name(f"{__package__}.{job.function}")(session, *job.arguments)
    print(f"It took {time.process_time():.1f} s of CPU time")
