"""What a job has in its process: the GPU, its turn to time things, and a place for results."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import math
import os
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch

from benchmarks.first_contact.plan import Job, Setup
from benchmarks.first_contact.results import Result
from benchmarks.floors import Work
from benchmarks.gpu import TORCH_DEVICES
from benchmarks.gpu_timings import seconds_on, without_fallbacks
from core import LLM
from core.config import NO_SPECULATION
from core.plugin import DType
from core.testing.conformance.device import Device

T = TypeVar("T")

PATIENCE = 0.7
"""The share of its time for which a job waits for the others to load and compile."""


class Session:
    def __init__(self, job: Job, setup: Setup, deadline: float) -> None:
        self.job, self.setup, self.results = job, setup, setup.results
        self.folder = setup.scratch / job.name
        self.folder.mkdir(parents=True)
        self.device = TORCH_DEVICES[setup.device]
        """Torch's name for it."""
        self.api = getattr(torch, self.device)
        self._began, self._deadline, self._disturbed = time.monotonic(), deadline, False
        self._preparing = self._lock("preparing", fcntl.LOCK_SH)

    @functools.cached_property
    def plugin(self) -> Device:
        return Device(self.setup.device)

    @property
    def dtype_name(self) -> DType:
        return self.plugin.capabilities.dtypes[0]

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.dtype_name)
        return dtype

    @property
    def time_spent(self) -> float:
        """As a share of the job's limit."""
        return (time.monotonic() - self._began) / (self._deadline - self._began)

    def size(self, real: T, tiny: T) -> T:
        return tiny if self.setup.tiny else real

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """For torch's own work on the GPU."""
        assert self.plugin.count, "There is no GPU"
        with self.api.device(0), torch.no_grad():
            yield

    def random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=self.dtype, device=self.device)

    def llm(self, folder: Path, **options: Any) -> LLM:
        usual: dict[str, Any] = {
            "device": self.setup.device,
            "dtype": self.dtype_name,
            "skip_tokenizer_init": True,
        }
        usual |= {"enable_prefix_caching": False, "speculative_config": NO_SPECULATION}
        return LLM(folder, **usual | options)

    @contextlib.contextmanager
    def result(self, name: str) -> Iterator[Result]:
        """Adds a result, which fails if the block raises or core falls back. The job goes on."""
        result, began = Result(self.job.stage, f"{self.job.name}/{name}"), time.monotonic()
        print(f"{began - self._began:.1f} s: {name}", flush=True)
        try:
            with without_fallbacks():
                yield result
        except Exception as error:
            result.outcome, result.message = "fail", f"{type(error).__name__}: {error}"
            result.traceback = traceback.format_exc()
        if self._disturbed:
            result.figures["disturbed"] = True
            result.brief += " (disturbed)" * bool(result.brief)
        result.seconds = round(time.monotonic() - began, 3)
        self.results.add(result)

    def wait_for_turn(self) -> None:
        """From now until it ends, only this job uses the GPU, unless another is too slow."""
        os.close(self._preparing)
        while not self._disturbed and self._others_prepare():
            self._disturbed = self.time_spent > PATIENCE
            time.sleep(0.05)
        self._lock("timing", fcntl.LOCK_EX)
        self._disturbed = self._disturbed and self._others_prepare()

    def floor(self, work: Work) -> float:
        """Seconds, at the rates of the copy and the large product among the facts, if known."""
        bandwidth = self.results.figures("facts/copy").get("bytes_per_second", math.inf)
        rate = self.results.figures("facts/product").get("operations_per_second", math.inf)
        return float(max(work.bytes / bandwidth, work.operations / rate))

    def replayed(self, work: Callable[[], object], repeats: int = 8) -> float:
        """Seconds for `work` inside a graph, and so without the host's. Call this in `scope`."""
        graph = getattr(self.api, f"{self.device.upper()}Graph")()
        work()
        with self.api.graph(graph, pool=self.api.graph_pool_handle(), stream=self.api.Stream()):
            for _ in range(self.size(repeats, 1)):
                work()
        return seconds_on(self.device, graph.replay, self.size(3, 1)) / self.size(repeats, 1)

    def _others_prepare(self) -> bool:
        with (self.setup.scratch / "preparing").open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def _lock(self, name: str, kind: int) -> int:
        descriptor = os.open(self.setup.scratch / name, os.O_CREAT | os.O_RDWR)
        fcntl.flock(descriptor, kind)
        return descriptor
