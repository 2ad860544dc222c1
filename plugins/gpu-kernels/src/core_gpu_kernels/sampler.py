"""Sampling on the GPU. The sampled tokens stay there for the next step to read."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from core.plugin import GeneratorFactory, Shape, StepPlan, noise_count
from core_gpu_kernels.generator import GpuGenerator
from core_gpu_kernels.gpu import Gpu
from core_gpu_kernels.graphs import Graphs
from core_gpu_kernels.kernels.sampling import resolve, sample, score
from core_gpu_kernels.staging import as_words


class Sampler:
    def __init__(self, gpu: Gpu, generator: GeneratorFactory, rows: int, vocabulary: int) -> None:
        self._tuning, self._noise_count = gpu.tuning, noise_count(vocabulary)
        self._on_host = None if isinstance(generator, GpuGenerator) else generator
        self._drawn = torch.zeros(rows, dtype=torch.int32, device=gpu.device)

    def resolve(self, tokens: Tensor) -> None:
        """Replace each placeholder by the token that the previous step sampled."""
        resolve(tokens, self._drawn)

    def inputs(self, plan: StepPlan) -> list[NDArray[Any]]:
        """What `draw` needs on the device. Only the draws have a size that a shape fixes."""
        draws = plan.draws
        if (rows := len(plan.rows)) > len(draws):
            draws = np.zeros(rows, draws.dtype)
            as_words(draws)[: len(plan.draws)] = as_words(plan.draws)
        arrays: list[NDArray[Any]] = [as_words(draws)]
        if _has_edits(plan):
            arrays += [plan.history, as_words(plan.biases), plan.masks.view(np.int32)]
        if self._on_host:
            arrays.append(self._on_host.noise(draws["seed"], draws["position"], self._noise_count))
        return arrays

    def draw(
        self,
        plan: StepPlan,
        logits: Tensor,
        inputs: tuple[Tensor, ...],
        graphs: Graphs | None,
        shape: Shape | None,
    ) -> Tensor:
        """The fields for `unpack`. Give `graphs` if `shape` fixes the tensors' addresses."""
        if graphs is None or _has_edits(plan):  # Their sizes have no buckets.
            tokens = self._draw(logits, *inputs)
        else:
            tokens = graphs.run(("draw", shape), self._draw, (logits, *inputs))
        count = int(plan.draws["logprobs"].max())
        return tokens[None] if count < 0 else score(self._tuning, logits, inputs[0], tokens, count)

    def _draw(self, logits: Tensor, draws: Tensor, *rest: Tensor) -> Tensor:
        history, biases, masks = rest[:3] if len(rest) >= 3 else (draws[:0],) * 3
        noise = rest[-1] if self._on_host else None
        tokens = sample(self._tuning, logits, draws, history, biases, masks, noise, self._drawn)
        self._drawn[: draws.shape[0]].copy_(tokens)
        return tokens


def _has_edits(plan: StepPlan) -> bool:
    return bool(len(plan.history) or len(plan.biases) or len(plan.masks))
