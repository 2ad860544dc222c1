"""A model and its draft model on one device, sized and started as one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from core.config import EngineConfig
from core.executor import buckets, memory
from core.executor.distributed_worker import total_footprint
from core.executor.lowering import lower
from core.executor.model_runner import warm_up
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
    """`step` runs the target model. Both models have the same settings and KV block ids.

    Their windows may differ, so it has no `size_groups`, and every layer keeps all its blocks.
    """

    def __init__(self, worker: Worker, drafter: Worker, draft: Graph, config: EngineConfig) -> None:
        self._worker, self._drafter, self._draft, self._config = worker, drafter, draft, config

    def capabilities(self) -> Capabilities:
        return self._worker.capabilities()

    def memory(self) -> Memory:
        return self._worker.memory()

    def load(self, graph: Graph, settings: Settings) -> Footprint:
        self._settings = settings
        self._draft = lower(self._draft, self._drafter.capabilities(), self._config)
        self._draft = prepare_weights(self._draft, self._drafter.capabilities(), self._config)
        report_expanded([self._draft], settings, self._drafter.capabilities(), self._config)
        check_graph(self._draft, self._drafter.capabilities(), self._config.device)
        both, pool = [graph, self._draft], memory.Pool(self.memory(), ranks=(0, 1))
        memory.check_weights_fit(self._config, both, settings, self.capabilities(), pool)
        target = self._worker.load(graph, settings)
        return total_footprint([target, self._drafter.load(self._draft, settings)])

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
