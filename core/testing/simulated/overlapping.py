"""A worker on a simulated device whose steps overlap."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from core.plugin import Capabilities, Parts, StepPlan, StepResult, sample
from core.plugin.step import Ints
from core.reference import TorchWorker
from core.testing.simulated.device import SimulatedDevice


class OverlappingWorker(TorchWorker):
    """The host's sampler stands in for a kernel. The host waits only as it collects a result."""

    def __init__(self, parts: Parts, device: SimulatedDevice) -> None:
        capabilities = Capabilities(
            description="simulated, overlapping steps",
            device=device.name,
            overlaps=True,
            live_weights=True,
        )
        super().__init__(parts, capabilities, scope=device.scope)
        self._device, self._generator = device, parts.generator
        self._has_logits = parts.rank.group.stop == parts.rank.size
        self._logits: Tensor | None = None
        self._drawn = np.zeros(0, np.int32)

    def step(self, plan: StepPlan) -> Callable[[], StepResult]:
        batch = replace(plan.batch, tokens=self._resolve(plan.batch.tokens))
        plan = replace(plan, batch=batch, history=self._resolve(plan.history))
        with torch.no_grad(), self.scope():
            self._logits = self.forward(self.upload(plan))
        named, collect = self.named_outputs(plan), self._draw(plan)
        return lambda: replace(collect(), outputs=named())

    def redraw(self, plan: StepPlan) -> Callable[[], StepResult]:
        return self._draw(plan)

    def close(self) -> None:
        self._logits = None
        super().close()

    def _resolve(self, tokens: Ints) -> Ints:
        tokens = tokens.copy()
        tokens[tokens < 0] = self._drawn[-1 - tokens[tokens < 0]]
        return tokens

    def _draw(self, plan: StepPlan) -> Callable[[], StepResult]:
        result, done = StepResult(np.zeros(0, np.int32)), self._device.event()

        def kernel(logits: Tensor) -> None:
            nonlocal result
            result = sample(logits.numpy().copy(), plan, self._generator)

        if self._has_logits:
            with self.scope():
                self._device.launch(kernel, self._logits)
        self._drawn = result.tokens.clip(0)
        done.record()

        def collect() -> StepResult:
            done.synchronize()
            return result

        return collect
