"""What a NeuronCore's worker does on either path: it counts memory, and explains the compiler."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

from core.plugin import (
    Capabilities,
    Footprint,
    Graph,
    Memory,
    Parts,
    Settings,
    StepPlan,
    StepResult,
    Weight,
    host_memory,
)
from core.reference import SamplingWorker
from core_plugin_neuron import compiler, host

Collect = Callable[[], StepResult]

_held: WeakKeyDictionary[CoreWorker, int] = WeakKeyDictionary()
"""The bytes that each worker of this process has taken. They all share one core."""


def core_memory() -> Memory:
    """No other process can use the core. The figures must not vary from start to start, since the
    size of the KV cache is compiled into every graph.
    """
    if host.dry_run():
        return host_memory()
    chip = host.chip()
    size = chip.memory // chip.logical_cores
    free = max(size - sum(_held.values()), 0)
    return Memory(total=size, free=free, cache_limit=int(host.CACHE_SHARE * size))


class CoreWorker(SamplingWorker):
    def __init__(self, parts: Parts, capabilities: Capabilities, **options: Any) -> None:
        super().__init__(parts, capabilities, memory=core_memory, **options)

    def load(self, graph: Graph, settings: Settings) -> Footprint:
        with compiler.explained():
            self._cost = super().load(graph, settings)
        return self._cost

    def start(self, blocks: int) -> None:
        with compiler.explained():
            super().start(blocks)
        _held[self] = self._cost.fixed + sum(
            x.numel() * x.element_size() for x in self.cache_tensors
        )

    def step(self, plan: StepPlan) -> Collect:
        return _explained(super().step, plan)

    def redraw(self, plan: StepPlan) -> Collect:
        return _explained(super().redraw, plan)

    def update_weights(self, changes: Mapping[Weight, Weight]) -> None:
        with compiler.explained():
            super().update_weights(changes)

    def close(self) -> None:
        _held.pop(self, None)
        super().close()


def _explained(begin: Callable[[StepPlan], Collect], plan: StepPlan) -> Collect:
    with compiler.explained(plan.batch):
        wait = begin(plan)

    def collect() -> StepResult:
        with compiler.explained(plan.batch):
            return wait()

    return collect
