"""Sampling on the GPU. The sampled tokens stay there for the next step to read."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from core.plugin import GeneratorFactory, Settings, Shape, StepPlan, noise_count
from core_gpu_kernels.bounded import bounded
from core_gpu_kernels.generator import GpuGenerator
from core_gpu_kernels.gpu import Gpu
from core_gpu_kernels.kernels.sampling import resolve, sample, score
from core_gpu_kernels.profiling import max_logit_rows
from core_gpu_kernels.staging import as_words
from core_gpu_kernels.tuning import tiles

MOST_HISTORY = 1 << 21
"""The tokens under penalties that a graph has room for."""
BIASES_A_ROW = 512
"""The logit biases and banned tokens that a graph has room for, on average."""


class Sampler:
    def __init__(
        self, gpu: Gpu, generator: GeneratorFactory, settings: Settings, vocabulary: int
    ) -> None:
        self._tuning, self._noise_count = gpu.tuning, noise_count(vocabulary)
        self._on_host = None if isinstance(generator, GpuGenerator) else generator
        self._context = settings.max_model_len
        self._no_masks = np.zeros((0, tiles(vocabulary, 32)), np.int32)
        self._drawn = torch.zeros(max_logit_rows(settings), dtype=torch.int32, device=gpu.device)

    def resolve(self, tokens: Tensor) -> None:
        """Replace each placeholder by the token that the previous step sampled."""
        resolve(tokens, self._drawn)

    def inputs(self, plan: StepPlan, shape: Shape | None) -> tuple[NDArray[Any], ...]:
        """What `draw` needs on the device. A `shape` fixes the room that each array takes."""
        draws, history, biases = as_words(plan.draws), plan.history, as_words(plan.biases)
        masks = plan.masks.view(np.int32) if len(plan.masks) else self._no_masks
        rows = shape.rows if shape else len(plan.rows)
        if rows > len(draws):
            draws = np.concatenate([draws, np.zeros((rows - len(draws), draws.shape[1]), np.int32)])
        if shape:
            history = bounded(history, min(rows * self._context, MOST_HISTORY))
            biases, masks = bounded(biases, rows * BIASES_A_ROW), bounded(masks, rows)
        if self._on_host is None:
            return draws, history, biases, masks
        fields = draws.view(plan.draws.dtype)[:, 0]
        noise = self._on_host.noise(fields["seed"], fields["position"], self._noise_count)
        return draws, history, biases, masks, noise

    def draw(self, logits: Tensor, inputs: tuple[Tensor, ...]) -> None:
        draws, history, biases, masks, *noise = inputs
        given = noise[0] if noise else None
        tokens = sample(self._tuning, logits, draws, history, biases, masks, given, self._drawn)
        self._drawn[: len(tokens)].copy_(tokens)

    def fields(self, plan: StepPlan, logits: Tensor, inputs: tuple[Tensor, ...]) -> Tensor:
        """The latest draws' tokens, and any logprobs that the plan wants, for `unpack`."""
        count, most = len(plan.draws), max(plan.draws["logprobs"].tolist())
        if most < 0:
            return self._drawn[None, :count]
        return score(self._tuning, logits[:count], inputs[0][:count], self._drawn[:count], most)
