"""One NeuronCore's worker: a compiled graph for each shape, and for each stage of sampling."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from weakref import WeakKeyDictionary

from torch import Tensor

from core.plugin import (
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
from core_plugin_neuron.capabilities import capabilities
from core_plugin_neuron.communicator import NeuronCommunicator
from core_plugin_neuron.replay import Forward, Replay, Values, can_replay
from core_plugin_neuron.runtime import Xla

CACHE_SHARE = 0.27
"""AWS allows 30% of a budget of 90%: with more, the compiler finds some graphs too large."""

_held: WeakKeyDictionary[NeuronWorker, int] = WeakKeyDictionary()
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
    return Memory(total=size, free=free, cache_limit=int(CACHE_SHARE * size))


class NeuronWorker(SamplingWorker):
    def __init__(self, parts: Parts) -> None:
        xla, communicator = Xla(), parts.communicator

        def capture(forward: Forward, example: Values) -> Forward:
            replay = Replay(xla, self.cache_tensors, forward, example, self.weight_tensors)
            if isinstance(communicator, NeuronCommunicator):  # Others may compile for longer.
                communicator.barrier()
            return replay

        self._xla, self._replays = xla, can_replay(xla)
        description = xla.description + ("" if self._replays else ", tracing every step")
        super().__init__(
            parts,
            capabilities(description),
            memory=core_memory,
            capture=capture if self._replays else None,
        )

    def load(self, graph: Graph, settings: Settings) -> Footprint:
        self._replays &= not settings.enforce_eager
        with compiler.explained():
            self._cost = super().load(graph, settings)
        return self._cost

    def start(self, blocks: int) -> None:
        with compiler.explained():
            super().start(blocks)
            self._xla.launch()  # Or the zeros would be part of the first graph, and not its input.
        _held[self] = self._cost.fixed + sum(
            x.numel() * x.element_size() for x in self.cache_tensors
        )

    def step(self, plan: StepPlan) -> Callable[[], StepResult]:
        return _explained(super().step, plan)

    def redraw(self, plan: StepPlan) -> Callable[[], StepResult]:
        return _explained(super().redraw, plan)

    def capture_stage(self, stage: Forward, inputs: Values) -> Forward:
        return Replay(self._xla, [], stage, inputs) if self._replays else stage

    def launch(self) -> None:
        if not self._replays:
            self._xla.launch()

    def download(self, value: Tensor) -> Tensor:
        """No graph overwrites another's outputs, and a copy waits only for its own."""
        return value

    def compilations(self) -> int:
        return self._xla.compilations()

    def update_weights(self, changes: Mapping[Weight, Weight]) -> None:
        with compiler.explained():
            super().update_weights(changes)
            self._xla.launch()  # Or the copies would be part of the next step's graph.

    def close(self) -> None:
        _held.pop(self, None)
        super().close()


def _explained(
    begin: Callable[[StepPlan], Callable[[], StepResult]], plan: StepPlan
) -> Callable[[], StepResult]:
    with compiler.explained(plan.batch):
        wait = begin(plan)

    def collect() -> StepResult:
        with compiler.explained(plan.batch):
            return wait()

    return collect
