"""The worker of one card."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from core.plugin import Footprint, Graph, Parts, Settings
from core.reference import SamplingWorker
from core_plugin_hpu.capabilities import capabilities
from core_plugin_hpu.runtime import bridge
from core_plugin_hpu.runtime.attention import HpuAttention
from core_plugin_hpu.runtime.capture import Forward, cached_width, capture
from core_plugin_hpu.runtime.kernels import KERNELS


class HpuWorker(SamplingWorker):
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
        self._rank, self._attention = parts.rank, parts.attention

    def load(self, graph: Graph, settings: Settings) -> Footprint:
        if isinstance(self._attention, HpuAttention):
            self._attention.select(graph)
        free = self.memory().free
        footprint = super().load(graph, settings)
        taken = free - self.memory().free

        itemsize, width = getattr(torch, settings.dtype).itemsize, graph.output.width
        rows = [shape.rows if graph.head else shape.tokens for shape in settings.shapes]
        # Only the card knows the allocator's rounding, and what the kernel checks left behind.
        extra = max(taken - self.loaded_weight_bytes, 0)
        if bridge.LAZY and not settings.enforce_eager:  # Each graph keeps its outputs.
            extra += sum(rows) * width * itemsize
            for node in graph.outputs.values():
                counts = (shape.rows if node.picked else shape.tokens for shape in settings.shapes)
                extra += sum(counts) * node.width * itemsize
            if self._rank.stages > 1:
                tokens = sum(shape.tokens for shape in settings.shapes)
                extra += tokens * cached_width(graph) * itemsize
        return replace(footprint, fixed=footprint.fixed + extra)

    def capture_stage(self, stage: Forward, inputs: tuple[Tensor, ...]) -> Forward:
        """In lazy mode a stage's ops become one graph anyway, which then keeps no memory."""
        return stage if bridge.LAZY else super().capture_stage(stage, inputs)

    def launch(self) -> None:
        bridge.flush()

    def download(self, value: Tensor) -> Tensor:
        return value.to("cpu", non_blocking=True)

    def fence(self) -> Callable[[], object]:
        return bridge.fence()

    def compilations(self) -> int:
        return bridge.compilations()
