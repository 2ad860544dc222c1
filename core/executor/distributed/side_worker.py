"""The driver's handle on a worker that holds a whole model in the first rank's process."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, cast

from core.executor.distributed.shards import Shards
from core.plugin import (
    Capabilities,
    Footprint,
    Graph,
    GroupSizes,
    Memory,
    Settings,
    StepPlan,
    StepResult,
    Weight,
    Worker,
)


class Group(Protocol):
    def call(self, name: str, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]: ...

    def begin(
        self, name: str, method: str, plan: StepPlan, overlaps: bool
    ) -> Callable[[], StepResult]: ...

    def load_shards(self, name: str, shards: Shards, settings: Settings) -> list[Footprint]: ...

    def update_weights(self, changes: Mapping[Weight, Weight], name: str) -> None: ...


class SideWorker(Worker):
    def __init__(self, group: Group, name: str) -> None:
        self._group, self._name = group, name
        self._overlaps = False

    def capabilities(self) -> Capabilities:
        capabilities: Capabilities = self._call("capabilities")
        self._overlaps = capabilities.overlaps
        return capabilities

    def memory(self) -> Memory:
        return cast(Memory, self._call("memory"))

    def load(self, graph: Graph, settings: Settings) -> Footprint:
        return self._group.load_shards(self._name, Shards(graph), settings)[0]

    def size_groups(self, sizes: GroupSizes) -> None:
        self._call("size_groups", sizes)

    def start(self, blocks: int) -> None:
        self._call("start", blocks)

    def step(self, plan: StepPlan) -> Callable[[], StepResult]:
        if self._overlaps:
            return self._group.begin(self._name, "step", plan, overlaps=True)
        result: StepResult = self._call("run", plan)
        return lambda: result

    def update_weights(self, changes: Mapping[Weight, Weight]) -> None:
        self._group.update_weights(changes, self._name)

    def close(self) -> None:
        """The rank closes it, as the group stops."""

    def _call(self, method: str, *arguments: Any) -> Any:
        return self._group.call(self._name, method, [arguments])[0]
