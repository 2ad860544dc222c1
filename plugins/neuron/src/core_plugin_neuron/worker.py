"""One NeuronCore's worker: compiled graphs for each shape, and for each stage of sampling."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from core.plugin import (
    SPARE_BLOCK,
    Batch,
    Footprint,
    Graph,
    Parts,
    Settings,
    Shape,
    StepPlan,
    Weight,
)
from core_plugin_neuron import compiler
from core_plugin_neuron.base import Collect, CoreWorker
from core_plugin_neuron.capabilities import capabilities
from core_plugin_neuron.communicator import NeuronCommunicator
from core_plugin_neuron.graphs import Graphs
from core_plugin_neuron.replay import Forward, Values
from core_plugin_neuron.runtime import Xla

SHAPES_AT_ONCE = 8
"""The same on every rank, since they trace in step. It also bounds the time of one call."""


class NeuronWorker(CoreWorker):
    def __init__(self, parts: Parts) -> None:
        self._xla = xla = Xla()
        self._rank, self._communicator = parts.rank, parts.communicator
        self._graphs = Graphs(xla, compiler.jobs(parts.rank.local_size), self._meet)
        self._replays = self._graphs.replays
        self._cold: list[Shape] = []
        """The shapes that are yet to be compiled, in the order of core's warm-up."""
        super().__init__(
            parts,
            capabilities(xla.description + self._graphs.description),
            capture=self._captured_piece if self._replays else None,
            by_layer=self._graphs.pieces,
        )

    def load(self, graph: Graph, settings: Settings) -> Footprint:
        self._shapes = settings.shapes
        self._replays &= not settings.enforce_eager
        if self._rank.index == 0 and graph.caches and not settings.enforce_eager:
            self._graphs.warn_of_tracing()
        return super().load(graph, settings)

    def start(self, blocks: int) -> None:
        with compiler.explained():
            with self._graphs.together():  # The sampler's stages.
                super().start(blocks)
            self._xla.launch()  # Or the zeros would be part of the first graph, and not its input.
        self._cold = list(reversed(self._shapes))

    def step(self, plan: StepPlan) -> Collect:
        if (shape := plan.batch.shape) not in self._cold:
            return super().step(plan)
        # Smaller shapes of the same kind come next, so they are compiled beside this one.
        later = self._cold[self._cold.index(shape) :] if self._replays else [shape]
        shapes = [each for each in later if _decodes(each) == _decodes(shape)][:SHAPES_AT_ONCE]
        with compiler.optimised_for(plan.batch):
            if self._replays:
                self._compile(plan, shapes)
            collect = super().step(plan)
        self._cold = [each for each in self._cold if each not in shapes]
        return collect

    def capture_stage(self, stage: Forward, inputs: Values) -> Forward:
        return self._graphs.capture(stage, inputs) if self._replays else stage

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

    def _captured_piece(self, forward: Forward, example: Values) -> Forward:
        return self._graphs.capture(forward, example, self.cache_tensors)

    def _compile(self, plan: StepPlan, shapes: list[Shape]) -> None:
        with torch.no_grad(), self.scope(), self._graphs.together():
            for shape in shapes:
                blank = _blank(plan, shape)
                with self._graphs.of(blank.batch):
                    self.forward(self.upload(blank), shape)

    def _meet(self) -> None:
        """Other ranks may compile for longer than a collective waits."""
        if isinstance(self._communicator, NeuronCommunicator):
            self._communicator.barrier()


def _decodes(shape: Shape) -> bool:
    return shape.tokens == shape.sequences


def _blank(plan: StepPlan, shape: Shape) -> StepPlan:
    """A step of one token, which touches only the spare block."""
    tokens, cached, rows = (
        np.zeros(n, np.int32) for n in (shape.tokens, shape.sequences, shape.rows)
    )
    starts = np.arange(shape.sequences + 1, dtype=np.int32).clip(max=1)
    table = np.full((shape.sequences, shape.blocks), SPARE_BLOCK, np.int32)
    batch = Batch(tokens, starts, cached, table, plan.batch.block_size, shape)
    return replace(plan, batch=batch, rows=rows, inputs=None)
