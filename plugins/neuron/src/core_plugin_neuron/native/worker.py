"""The worker that compiles each kind of layer, and each stage of sampling, with `torch.compile`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from core.plugin import Parts, Shape
from core.reference import compile_static
from core_plugin_neuron.base import CoreWorker
from core_plugin_neuron.capabilities import capabilities
from core_plugin_neuron.native.runtime import DEVICE, Runtime


class NativeWorker(CoreWorker):
    """A graph that fails leaves its outputs unwritten, and only a wait for all work raises its
    error: an event does not. So the wait for a step comes just before the next step's first layer.
    Scheduling, uploads and the reading of results still overlap the device's work.
    """

    def __init__(self, parts: Parts) -> None:
        self._runtime = runtime = Runtime()
        self._waits = 0
        super().__init__(
            parts,
            replace(capabilities(runtime.description), device=DEVICE),
            capture=lambda forward, inputs: compile_static(forward, DEVICE),
            by_layer=True,
            scope=runtime.scope,
        )

    def forward(self, inputs: tuple[Tensor, ...], shape: Shape | None = None) -> Tensor:
        self._wait()
        return super().forward(inputs, shape)

    def download(self, value: Tensor) -> Tensor:
        """A copy to memory that is not pinned would wait."""
        pinned = torch.empty(value.shape, dtype=value.dtype, pin_memory=True)
        return pinned.copy_(value, non_blocking=True)

    def fence(self) -> Callable[[], object]:
        waits = self._waits
        return lambda: self._wait() if self._waits == waits else None

    def compilations(self) -> int:
        return self._runtime.compilations()

    def _wait(self) -> None:
        self._runtime.synchronize()
        self._waits += 1
