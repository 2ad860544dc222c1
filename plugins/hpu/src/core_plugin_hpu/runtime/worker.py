"""The worker of one card."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace

import torch

from core.plugin import Footprint, Graph, Parts, Settings, StepPlan, StepResult
from core.reference import TorchWorker
from core_plugin_hpu.capabilities import capabilities
from core_plugin_hpu.runtime import bridge, sampler
from core_plugin_hpu.runtime.attention import HpuAttention
from core_plugin_hpu.runtime.capture import cached_width, capture, leave_eager
from core_plugin_hpu.runtime.kernels import KERNELS


class HpuWorker(TorchWorker):
    def __init__(self, parts: Parts) -> None:
        super().__init__(
            parts,
            capabilities(bridge.describe()),
            memory=bridge.memory,
            kernels=KERNELS,
            capture=functools.partial(capture, pipelined=parts.rank.stages > 1),
            by_layer=not bridge.LAZY,
            scope=bridge.scope,
        )
        self._rank, self._generator, self._attention = parts.rank, parts.generator, parts.attention
        self._sampler: sampler.Sampler | None = None
        self._counted = 0

    def load(self, graph: Graph, settings: Settings) -> Footprint:
        if isinstance(self._attention, HpuAttention):
            self._attention.select(graph)
        free = self.memory().free
        footprint = super().load(graph, settings)
        taken = free - self.memory().free
        if self._rank.samples and graph.head:
            # In lazy mode the sampler's few ops become one graph anyway, while the card is busy.
            way = leave_eager if bridge.LAZY or settings.enforce_eager else capture
            self._sampler = sampler.Sampler(self._generator, way)

        itemsize, width = getattr(torch, settings.dtype).itemsize, graph.output.width
        rows = [shape.rows if graph.head else shape.tokens for shape in settings.shapes]
        # Only the card knows the allocator's rounding, and what the kernel checks left behind.
        extra = max(taken - self.loaded_weight_bytes, 0)
        if self._sampler:
            extra += max(rows) * width * sampler.WORKING_BYTES
        if bridge.LAZY and not settings.enforce_eager:  # Each graph keeps its outputs.
            extra += sum(rows) * width * itemsize
            for node in graph.outputs.values():
                counts = (shape.rows if node.picked else shape.tokens for shape in settings.shapes)
                extra += sum(counts) * node.width * itemsize
            if self._rank.stages > 1:
                tokens = sum(shape.tokens for shape in settings.shapes)
                extra += tokens * cached_width(graph) * itemsize
        return replace(footprint, fixed=footprint.fixed + extra)

    def step(self, plan: StepPlan) -> Callable[[], StepResult]:
        self._counted = bridge.compilations()
        if self._sampler and sampler.drawn_on_card(plan.draws).any():
            with torch.no_grad(), self.scope():
                logits = self.forward(self.upload(plan), plan.batch.shape)
                bridge.flush()  # The card works while the host makes the noise.
                drawn, named = self._sampler.begin(logits, plan), self.named_outputs(plan)

            def collect() -> StepResult:
                return replace(drawn(), outputs=named())
        else:
            collect = super().step(plan)

        def collect_and_count() -> StepResult:
            with self.scope():
                result = collect()
            # The bridge compiles in the background, so its count is complete only after the wait.
            before, self._counted = self._counted, bridge.compilations()
            return replace(result, compilations=self._counted - before)

        return collect_and_count

    def close(self) -> None:
        self._sampler = None
        super().close()
