"""Calls the methods that a worker may lack, and does without them where it can."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, cast

from core.executor.distributed_worker import DistributedWorker
from core.plugin import Footprint, Graph, GroupSizes, Settings, StepPlan, StepResult, Weight, Worker


def load_graph(worker: Worker, graph: Graph, settings: Settings) -> Footprint:
    """`worker.load`. Without `size_groups`, its windowed layers count as full ones."""
    if hasattr(worker, "size_groups"):
        return worker.load(graph, settings)
    if graph.state_bytes:
        raise ValueError(
            "This model has recurrent layers, and the plugin's worker has no size_groups method to "
            "make room for their states; upgrade the plugin, or use another device"
        )
    return replace(worker.load(graph, settings), windows={})


def size_groups(worker: Worker, sizes: GroupSizes) -> None:
    if method := getattr(worker, "size_groups", None):
        method(sizes)


def can_redraw(worker: Worker) -> bool:
    if isinstance(worker, DistributedWorker):
        return worker.can_redraw()
    return callable(getattr(worker, "redraw", None))


def redraw(worker: Worker, plan: StepPlan) -> Callable[[], StepResult]:
    """Only for a worker that `can_redraw`."""
    collect: Callable[[], StepResult] = cast(Any, worker).redraw(plan)
    return collect


def update_weights(worker: Worker, changes: Mapping[Weight, Weight]) -> bool:
    """False if the worker cannot do it in place. It may then hold only some of the changes."""
    if (method := getattr(worker, "update_weights", None)) is None:
        return False
    try:
        method(changes)
    except NotImplementedError:
        return False
    return True
