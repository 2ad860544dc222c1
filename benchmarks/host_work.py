"""The host's work in a GPU's step: the real engine and worker, on an idle device.

Left out are the kernels, which a graph replays, and the time inside the driver: the copies, one
replay, and four calls on events. The targets are 150 microseconds per step for one request, and
1 ms for 256, or for 200 beside a chunk of a long prompt. Exits 1 if one is missed.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import random
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from benchmarks.peers import MODEL
from core import LLM, SamplingParams
from core.cli.workloads import Workload
from core.plugin import Parts, Rank, Shape, StepPlan, StepResult
from core_gpu_kernels.attention import PagedAttention
from core_gpu_kernels.generator import GpuGenerator
from core_gpu_kernels.gpu import Gpu
from core_gpu_kernels.tuning import nvidia
from core_gpu_kernels.worker import GpuWorker


class Case(NamedTuple):
    decodes: int
    prompts: int = 0
    """Long ones, which are computed a chunk at a time beside the decodes."""


TARGETS = {Case(1): 150e-6, Case(256): 1e-3, Case(200, prompts=8): 1e-3}
"""Seconds a step."""
PROMPT_TOKENS, OUTPUT_TOKENS, LONG_PROMPT, CHUNK = 256, 256, 8000, 2048
TOKEN = 1000


def nothing(*arguments: Any, **options: Any) -> int:
    return 0


def no_context(*arguments: Any, **options: Any) -> contextlib.nullcontext[None]:
    return contextlib.nullcontext()


IDLE_API = SimpleNamespace(
    **dict.fromkeys(("synchronize", "empty_cache", "graph_pool_handle", "Stream"), nothing),
    **dict.fromkeys(("memory_allocated", "memory_reserved", "max_memory_reserved"), nothing),
    reset_peak_memory_stats=nothing,
    mem_get_info=lambda: (80 << 30, 80 << 30),
    device=no_context,
    graph=no_context,
    Event=lambda: SimpleNamespace(
        record=nothing, wait=nothing, synchronize=nothing, query=lambda: True
    ),
)


class IdleGpu(Gpu):
    """Its tensors are the host's, so copies take longer here than the calls that queue them."""

    @property
    def api(self) -> Any:
        return IDLE_API

    @property
    def device(self) -> str:
        return "cpu"

    def pinned(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype)


class TimedWorker(GpuWorker):
    def __init__(self) -> None:
        gpu = IdleGpu(
            type="idle",
            index=0,
            description="no device",
            tuning=nvidia((9, 0), processors=132),
            has_bfloat16=True,
            integrated=False,
            graph=lambda: SimpleNamespace(replay=nothing),
        )
        attention, generator = PagedAttention(gpu.tuning), GpuGenerator(lambda: gpu)
        super().__init__(
            Parts(rank=Rank(), attention=attention, generator=generator, communicator=None), gpu
        )
        self.steps: list[tuple[float, int, int]] = []
        """Each step's start time, and its numbers of sequences and of tokens."""

    def forward(self, inputs: tuple[Tensor, ...], shape: Shape | None = None) -> Tensor:
        return torch.zeros(1, 1).expand(len(inputs[2]), self._vocabulary)

    def step(self, plan: StepPlan) -> Callable[[], StepResult]:
        self.steps.append((time.perf_counter(), len(plan.batch.cached), len(plan.batch.tokens)))
        return super().step(plan)


def sample(tuning: Any, logits: Tensor, draws: Tensor, *rest: Any) -> Tensor:
    return draws.new_full((len(draws),), TOKEN)


def score(tuning: Any, logits: Tensor, draws: Tensor, tokens: Tensor, count: int) -> Tensor:
    """Only loading asks for logprobs."""
    return tokens[None]


def measure(model: str, output_tokens: int) -> dict[Case, float]:
    """The median time from one step to the next."""
    worker, rng, medians = TimedWorker(), random.Random(0), {}
    with (
        mock.patch("core.engine.launch.open_worker", lambda *_: ("idle", worker)),
        mock.patch("core.reference.kernel_checks.KernelChecker.verdict", nothing),
        mock.patch("core.reference.kernel_checks.check_attention", nothing),
        mock.patch.multiple(
            "core_gpu_kernels.sampler", sample=sample, score=score, resolve=nothing
        ),
    ):
        overrides = {"num_hidden_layers": 1}
        llm = LLM(model, load_format="dummy", hf_overrides=overrides, max_num_batched_tokens=CHUNK)
        for case in TARGETS:
            params = SamplingParams(
                temperature=0.8, top_p=0.95, ignore_eos=True, max_tokens=output_tokens
            )
            prompts = Workload(case.decodes, PROMPT_TOKENS, output_tokens).prompts(TOKEN, rng)
            prompts += Workload(case.prompts, LONG_PROMPT, 1).prompts(TOKEN, rng)
            worker.steps.clear()
            each = [params] * case.decodes + [SamplingParams(max_tokens=1)] * case.prompts
            llm.generate(prompts, each, use_tqdm=False)
            medians[case] = statistics.median(
                later - earlier
                for (earlier, sequences, tokens), (later, *_) in itertools.pairwise(worker.steps)
                if sequences >= case.decodes and (tokens > sequences) == bool(case.prompts)
            )
        llm.close()
    return medians


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=MODEL, help="for its config and tokenizer")
    torch.set_num_threads(1)
    medians = measure(parser.parse_args().model, OUTPUT_TOKENS)
    for case, seconds in medians.items():
        beside = " beside a chunk" if case.prompts else ""
        print(
            f"{case.decodes} decodes{beside}: {seconds * 1e6:.0f} us/step;"
            f" the target is {TARGETS[case] * 1e6:.0f} us"
        )
    return int(any(seconds >= TARGETS[case] for case, seconds in medians.items()))


if __name__ == "__main__":
    sys.exit(main())
