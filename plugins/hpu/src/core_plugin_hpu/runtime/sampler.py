"""Sampling on the card from the host's noise, so that usually only token ids have to come back.

Masks, biases, penalties and logprobs are still done on the host. Where a token is sampled depends
only on its own request.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from core.plugin import DRAW_CHUNK, NO_TOKEN, GeneratorFactory, StepPlan, StepResult, noise_count
from core.reference import sample
from core_plugin_hpu.runtime import bridge
from core_plugin_hpu.runtime.capture import Capture, Forward

WORKING_BYTES = 32
"""The sampler's scratch memory per logit."""


class Sampler:
    """Does for all rows at once what `core.reference.sample` does to unedited logits."""

    def __init__(self, generator: GeneratorFactory, capture: Capture) -> None:
        self._generator, self._capture = generator, capture
        self._graphs: dict[tuple[Forward, int], Forward] = {}

    def begin(self, logits: Tensor, plan: StepPlan) -> Callable[[], StepResult]:
        """Call it, and the function that it returns, inside the device's scope."""
        rows, width = logits.shape
        own = np.flatnonzero(drawn_on_card(plan.draws))
        random = own[plan.draws["temperature"][own] > 0]
        draws = plan.draws[random]

        def upload(values: NDArray[Any]) -> Tensor:
            array = np.zeros((rows, values.shape[1]), np.float32)
            array[random] = values
            return torch.from_numpy(array).to(logits.device, non_blocking=True)

        temperature, floor = (upload(draws[name][:, None]) for name in ("temperature", "min_p"))
        # Core's warm-up is greedy, so the first step of each size runs every path to compile it.
        first = (_draw, rows) not in self._graphs
        if first or (draws["top_k"] > 0).any() or (draws["top_p"] < 1).any():
            top_k, top_p = (upload(draws[name][:, None]) for name in ("top_k", "top_p"))
            floor = self._run(_raise_floor, logits, temperature, floor, top_k, top_p)
        noise = self._generator.noise(draws["seed"], draws["position"], noise_count(width))
        chosen = self._run(_draw, logits, temperature, floor, upload(noise))

        def collect() -> StepResult:
            draws = plan.draws.copy()
            draws["token"][own] = chosen.cpu().numpy()[own, 0]
            unfinished = len(own) < len(draws) or draws["logprobs"].max() >= 0
            if first or unfinished or plan.return_logits:
                return sample(logits.cpu().numpy(), replace(plan, draws=draws), self._generator)
            return StepResult(draws["token"].copy())

        return collect

    def _run(self, function: Forward, *inputs: Tensor) -> Tensor:
        if (key := (function, inputs[0].shape[0])) not in self._graphs:
            self._graphs[key] = self._capture(function, inputs)
        [output] = self._graphs[key](*inputs)
        bridge.flush()
        return output


def drawn_on_card(draws: NDArray[Any]) -> NDArray[np.bool_]:
    edited = (
        (draws["mask"] >= 0)
        | (draws["bias_start"] < draws["bias_stop"])
        | (draws["history_start"] < draws["history_stop"])
    )
    return np.asarray((draws["token"] == NO_TOKEN) & ~edited)


def _weigh(logits: Tensor, temperature: Tensor, floor: Tensor) -> tuple[Tensor, Tensor]:
    """The logits less their largest, and those weights, of at most 1, that reach `floor`."""
    logits = logits.masked_fill(logits != logits, -math.inf)
    shifted = logits - logits.amax(-1, keepdim=True)
    weights = torch.exp(shifted / temperature.masked_fill(temperature == 0, 1))
    return shifted, weights.masked_fill(weights < floor, 0)


def _raise_floor(
    logits: Tensor, temperature: Tensor, floor: Tensor, top_k: Tensor, top_p: Tensor
) -> tuple[Tensor]:
    """The least weight that top-k, and then top-p, let through. Only this needs a sort."""
    falling = _weigh(logits, temperature, floor)[1].sort(-1, descending=True).values
    beyond = (_places(logits.shape[1], logits) >= top_k) & (top_k > 0)
    floor = torch.maximum(floor, falling.masked_fill(beyond, 1).amin(-1, keepdim=True))
    mass = falling.masked_fill(falling < floor, 0).cumsum(-1)
    # The first to reach the mass is the largest of all that reach it.
    short = (mass < mass[:, -1:] * top_p) | (top_p >= 1)
    return (torch.maximum(floor, falling.masked_fill(short, 0).amax(-1, keepdim=True)),)


def _draw(logits: Tensor, temperature: Tensor, floor: Tensor, noise: Tensor) -> tuple[Tensor]:
    """Gumbel-max over chunks, then within the chunk that won."""
    rows, width = logits.shape
    shifted, weights = _weigh(logits, temperature, floor)
    chunks = functional.pad(weights, (0, -width % DRAW_CHUNK)).reshape(rows, -1, DRAW_CHUNK)
    count = chunks.shape[1]
    chunk = _first_largest(chunks.sum(-1).log() + noise[:, :count])
    within = chunks.masked_fill((_places(count, chunk) != chunk)[..., None], 0).sum(1)
    drawn = chunk * DRAW_CHUNK + _first_largest(within.log() + noise[:, count:])

    tokens = torch.where(temperature == 0, _first_largest(shifted), drawn)
    infinite = (shifted != shifted).any(-1, keepdim=True)  # The largest logit, less itself.
    return (tokens.masked_fill(infinite, NO_TOKEN),)


def _first_largest(x: Tensor) -> Tensor:
    """The argmax as [rows, 1], with ties to the lowest index, which a card's does not promise."""
    others = x != x.amax(-1, keepdim=True)
    places = _places(x.shape[1], x).expand_as(x)
    return places.masked_fill(others, x.shape[1]).amin(-1, keepdim=True)


def _places(count: int, beside: Tensor) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device=beside.device)
