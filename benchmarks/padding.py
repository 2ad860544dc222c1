"""How much of what a static-shape device computes is padding, with its plugin's default buckets.

    python -m benchmarks.padding

The real scheduler drives a worker that only counts, so no device is needed and nothing is timed.
`tokens` are the rows of every matrix product; `keys` are the cache slots that decode steps read.
"""

from __future__ import annotations

import contextlib
import json
import pkgutil
import random
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np

from core import LLM, SamplingParams
from core.cli.workloads import WORKLOADS
from core.plugin import Capabilities, Footprint, Graph, Memory, Settings, StepPlan, StepResult

PLUGINS = {
    "hpu": "core_plugin_hpu.capabilities:capabilities",
    "neuron": "core_plugin_neuron.capabilities:capabilities",
}
MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "torch_dtype": "bfloat16",
    "max_position_embeddings": 131072,
}
"""Only the context length matters, which is Llama 3.1's."""

Lengths = list[tuple[int, int]]
"""Each request's prompt length and output length."""


@dataclass
class Tally:
    useful: int = 0
    computed: int = 0

    @property
    def waste(self) -> float:
        return 1 - self.useful / self.computed


class CountingWorker:
    def __init__(self, capabilities: Capabilities) -> None:
        self._capabilities = capabilities
        self.shapes = 0
        self.tokens, self.keys = Tally(), Tally()

    def capabilities(self) -> Capabilities:
        return self._capabilities

    def memory(self) -> Memory:
        return Memory(total=1 << 40, free=1 << 40)

    def load(self, graph: Graph, settings: Settings) -> Footprint:
        self.shapes = len(settings.shapes)
        return Footprint(fixed=0, per_block=1 << 26)

    def start(self, blocks: int) -> None:
        pass

    def step(self, plan: StepPlan) -> Callable[[], StepResult]:
        batch, shape = plan.batch, plan.batch.shape
        assert shape is not None, "The plugin does not pad every step"
        tokens = int(batch.starts[-1])
        self.tokens.useful += tokens
        self.tokens.computed += shape.tokens
        if shape.tokens == shape.sequences:
            blocks = shape.total_blocks or shape.sequences * shape.blocks
            self.keys.useful += int(batch.cached.sum()) + tokens
            self.keys.computed += blocks * batch.block_size
        return lambda: StepResult(np.zeros(len(plan.draws), np.int32))

    def close(self) -> None:
        pass


def workloads() -> dict[str, Lengths]:
    """`batch` happens to fill its buckets, so `uneven` has any length up to twice its own."""
    batch, rng = WORKLOADS["batch"], random.Random(0)
    prompt, output = batch.prompt_tokens, batch.output_tokens
    uneven = [
        (rng.randint(1, 2 * prompt), rng.randint(1, 2 * output)) for _ in range(batch.requests)
    ]
    return {"batch": [(prompt, output)] * batch.requests, "uneven": uneven}


def count(plugin: str, lengths: Lengths) -> CountingWorker:
    worker, rng = CountingWorker(pkgutil.resolve_name(PLUGINS[plugin])()), random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(MODEL))
        with mock.patch("core.engine.launch.open_worker", return_value=(plugin, worker)):
            llm = LLM(folder, skip_tokenizer_init=True, load_format="dummy")
    worker.tokens, worker.keys = Tally(), Tally()  # Warm-up does not count.
    with contextlib.closing(llm):
        prompts = [rng.choices(range(100, 1000), k=prompt) for prompt, _ in lengths]
        params = [SamplingParams(max_tokens=output, ignore_eos=True) for _, output in lengths]
        llm.generate(prompts, params, use_tqdm=False)
    return worker


def main() -> None:
    print(f"{'plugin':8}{'workload':10}{'shapes':>8}{'tokens':>8}{'keys':>8}")
    for plugin in PLUGINS:
        for name, lengths in workloads().items():
            worker = count(plugin, lengths)
            wastes = f"{worker.tokens.waste:8.1%}{worker.keys.waste:8.1%}"
            print(f"{plugin:8}{name:10}{worker.shapes:8}{wastes}")


if __name__ == "__main__":
    main()
