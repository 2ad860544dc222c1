"""A model and its draft model on one device, sized and started as one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace

from core.config import EngineConfig
from core.executor import buckets, memory
from core.executor.distributed_worker import total_footprint
from core.executor.hosted_model import warm_up
from core.executor.lowering import lower
from core.executor.negotiate import check_graph
from core.executor.optional_methods import size_groups
from core.executor.quantization import prepare_weights, report_expanded
from core.graph.nodes import Graph
from core.plugin import (
    Capabilities,
    Footprint,
    GroupSizes,
    Memory,
    Settings,
    StepPlan,
    StepResult,
    Worker,
)


class WorkerWithDraft(Worker):
    """`step` runs the target model. Both models have the same limits and KV block ids.

    Their windows may differ, so it has no `size_groups`, and every layer keeps all its blocks.
    `config` has the draft's `quantization`, which is the one setting in which they may differ.
    """

    def __init__(self, worker: Worker, drafter: Worker, draft: Graph, config: EngineConfig) -> None:
        self._worker, self._drafter, self._draft, self._config = worker, drafter, draft, config

    def capabilities(self) -> Capabilities:
        return self._worker.capabilities()

    def memory(self) -> Memory:
        return self._worker.memory()

    def load(self, graph: Graph, settings: Settings) -> Footprint:
        config, capabilities = self._config, self._drafter.capabilities()
        rounding = config.rounding if config.rounding in capabilities.quantizations else None
        own = self._settings = replace(settings, quantization=rounding)
        draft = prepare_weights(lower(self._draft, capabilities, config), capabilities, config)
        report_expanded([draft], own, capabilities, config)
        check_graph(draft, capabilities, config.device)
        pool = memory.Pool(self.memory())
        memory.check_weights_fit(config, [graph], settings, capabilities, pool, [(draft, own)])
        target = self._worker.load(graph, settings)
        return total_footprint([target, self._drafter.load(draft, own)])

    def start(self, blocks: int) -> None:
        for worker in self._worker, self._drafter:
            size_groups(worker, GroupSizes())
            worker.start(blocks)
        warm_up(self._drafter, self._settings)

    def step(self, plan: StepPlan) -> Callable[[], StepResult]:
        return self._worker.step(plan)

    def run_draft(self, plan: StepPlan) -> StepResult:
        return self._drafter.step(buckets.pad_to_bucket(plan, self._settings.shapes))()

    def close(self) -> None:
        with contextlib.closing(self._drafter):
            self._worker.close()
