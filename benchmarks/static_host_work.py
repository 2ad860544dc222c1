"""The host's work in a step on Gaudi or Neuron: the real engine and sampler, on an idle device.

128 sequences with prompts of 1,000 tokens sample as Qwen2.5 does by default. Each plugin gives its
own buckets and attention's index arrays. A copy on the host stands for each upload. Left out is the
time inside the vendor's software, for the model's graphs and the sampler's, which are counted.
The target is 5 ms a step. Exits 1 if it is missed.
"""

from __future__ import annotations

import argparse
import itertools
import json
import pkgutil
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from core import LLM, SamplingParams
from core.cli.workloads import Workload
from core.plugin import Parts, PhiloxGenerator, Rank, Shape, StepPlan, StepResult
from core.reference import SamplingWorker

TARGET = 5e-3
WORKLOAD = Workload(128, 1000, 200)
VOCABULARY, TOKEN = 151_936, 1000
SAMPLING: dict[str, Any] = {
    "temperature": 0.7,
    "top_k": 20,
    "top_p": 0.8,
    "repetition_penalty": 1.05,
}
CONFIG = {
    "architectures": ["Qwen2ForCausalLM"],
    "model_type": "qwen2",
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "num_hidden_layers": 1,
    "max_position_embeddings": 4096,
}
ATTENTION = {
    "hpu": "core_plugin_hpu.runtime.attention:HpuAttention",
    "neuron": "core_plugin_neuron.attention:NeuronAttention",
}
BRIDGE = ("", ".core", ".hpex.kernels", ".hpu.metrics", ".utils.internal")
"""The modules of Intel's that Gaudi's attention imports. Its index arrays need none of them."""

Values = tuple[Tensor, ...]


class Step(NamedTuple):
    start: float
    """The process's CPU time, so that other programs on the host do not count."""
    sequences: int
    stages: int


class IdleWorker(SamplingWorker):
    def __init__(self, plugin: str) -> None:
        absent = {f"habana_frameworks.torch{name}": mock.MagicMock() for name in BRIDGE}
        with mock.patch.dict(sys.modules, absent, habana_frameworks=mock.MagicMock()):
            attention = pkgutil.resolve_name(ATTENTION[plugin])()
        offered = pkgutil.resolve_name(f"core_plugin_{plugin}.capabilities:capabilities")()
        generator = PhiloxGenerator()
        parts = Parts(rank=Rank(), attention=attention, generator=generator, communicator=None)
        super().__init__(parts, replace(offered, device="cpu"))
        self.steps: list[Step] = []
        self._stages = 0

    def forward(self, inputs: Values, shape: Shape | None = None) -> Tensor:
        _upload(inputs)
        return torch.zeros(()).expand(len(inputs[2]), VOCABULARY)

    def capture_stage(self, stage: Callable[..., Values], inputs: Values) -> Callable[..., Values]:
        shaped = stage(*(x.to("meta") for x in inputs))
        outputs = tuple(torch.full((), TOKEN, dtype=x.dtype).expand(x.shape) for x in shaped)

        def idle(*given: Tensor) -> Values:
            _upload(given)
            self._stages += 1
            return outputs

        return idle

    def step(self, plan: StepPlan) -> Callable[[], StepResult]:
        self.steps.append(Step(time.process_time(), len(plan.draws), self._stages))
        return super().step(plan)


def _upload(inputs: Values) -> None:
    for x in inputs:
        if all(x.stride()):  # The others are the idle device's own.
            x.clone()


def measure(plugin: str, workload: Workload) -> tuple[float, float]:
    """The median time from one full step to the next, and the sampler's graphs in it."""
    worker = IdleWorker(plugin)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("core.engine.launch.open_worker", lambda *_: ("idle", worker)),
        mock.patch("core.reference.kernel_checks.check_attention"),
    ):
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        llm = LLM(
            folder, load_format="dummy", skip_tokenizer_init=True, max_num_seqs=workload.requests
        )
        params = SamplingParams(**SAMPLING, ignore_eos=True, max_tokens=workload.output_tokens)
        llm.generate(workload.prompts(VOCABULARY, random.Random(0)), params, use_tqdm=False)
        llm.close()
    full = [
        (later.start - step.start, later.stages - step.stages)
        for step, later in itertools.pairwise(worker.steps)
        if step.sequences == later.sequences == workload.requests
    ]
    seconds, stages = map(statistics.median, zip(*full, strict=True))
    return seconds, stages


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.set_num_threads(1)
    missed = False
    for plugin in ATTENTION:
        seconds, stages = measure(plugin, WORKLOAD)
        missed |= seconds >= TARGET
        print(
            f"{plugin}: {seconds * 1e3:.2f} ms/step, with {stages:.0f} graphs of the sampler;"
            f" the target is {TARGET * 1e3:.0f} ms"
        )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
