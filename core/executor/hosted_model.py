"""One graph as its worker will get it: lowered, rounded, and with its settings resolved."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from core.config import EngineConfig
from core.executor import buckets
from core.executor.latest_weights import LatestWeights
from core.executor.lowering import lower
from core.executor.quantization import prepare_weights
from core.graph.nodes import Graph
from core.plugin import SPARE_BLOCK, Batch, Capabilities, Settings, StepPlan, Worker
from core.plugin.step import greedy_plan


class Draft(NamedTuple):
    """A draft model. It has the target's limits and KV block ids."""

    graph: Graph
    quantization: str | None = None


class HostedModel:
    """`resolve` gives the settings for the lowered graph."""

    def __init__(
        self,
        graph: Graph,
        capabilities: Capabilities,
        config: EngineConfig,
        resolve: Callable[[Graph], Settings],
    ) -> None:
        self.capabilities, self.config = capabilities, config
        lowered = lower(graph, capabilities, config)
        self.settings = resolve(lowered)
        self.graph = prepare_weights(lowered, capabilities, config)
        """What the first worker loads."""
        self.weights = LatestWeights(graph, capabilities, config)


def draft_settings(target: Settings, capabilities: Capabilities, config: EngineConfig) -> Settings:
    rounding = config.rounding if config.rounding in capabilities.quantizations else None
    return replace(target, quantization=rounding)


def warm_up(worker: Worker, settings: Settings, most_tokens: float = math.inf) -> None:
    """Run every shape once, largest first, so that no request waits for a compiler."""
    if shapes := [shape for shape in settings.shapes if shape.tokens <= most_tokens]:
        from tqdm.auto import tqdm  # Slow to import.

        plan = replace(dummy_plan(settings.block_size), return_logits=settings.logits_only)
        for shape in tqdm(shapes[::-1], "Warming up", unit="shape", delay=2):
            worker.step(buckets.pad(plan, shape))()


def dummy_plan(block_size: int) -> StepPlan:
    zero, table = np.zeros(1, np.int32), np.full((1, 1), SPARE_BLOCK, np.int32)
    return greedy_plan(Batch(zero, np.arange(2, dtype=np.int32), zero, table, block_size), zero)
