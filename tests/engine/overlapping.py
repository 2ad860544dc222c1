"""A worker that poses as a device whose steps overlap."""

from dataclasses import replace

import numpy as np

from core.plugin import Rank
from core_plugin_cpu.worker import CpuWorker


class Drawing(Rank):
    @property
    def samples(self):
        return self.stages == 1 or super().samples


class Overlapping:
    def __init__(self, worker):
        self.inner = worker
        self.memory, self.load = worker.memory, worker.load
        self.start, self.close = worker.start, worker.close
        self.size_groups = worker.size_groups
        self.drawn = np.zeros(0, np.int32)
        self.events = []

    def capabilities(self):
        return replace(self.inner.capabilities(), overlaps=True)

    def step(self, plan):
        batch = replace(plan.batch, tokens=self.resolve(plan.batch.tokens))
        result = self.inner.step(replace(plan, batch=batch, history=self.resolve(plan.history)))()
        self.drawn = result.tokens.clip(0)
        self.events.append("begin")
        return lambda: self.events.append("collect") or result

    def resolve(self, tokens):
        tokens = tokens.copy()
        tokens[tokens < 0] = self.drawn[-1 - tokens[tokens < 0]]
        return tokens


def on_torch(parts):
    from core.reference import TorchWorker

    return Overlapping(TorchWorker(replace(parts, rank=Drawing(**vars(parts.rank)))))


def install(monkeypatch):
    """For every LLM that is made on the CPU from now on."""
    monkeypatch.setattr("core_plugin_cpu.worker.CpuWorker", lambda p: Overlapping(CpuWorker(p)))
