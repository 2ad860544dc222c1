"""Running any graph on any worker, a step at a time, without the engine."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from core.config import EngineConfig
from core.executor.model_runner import ModelRunner
from core.graph.functions import embed_tokens
from core.plugin import (
    SPARE_BLOCK,
    Batch,
    Graph,
    GroupSizes,
    Node,
    StepPlan,
    StepResult,
    Weight,
    Worker,
)
from core.plugin.step import Floats, Ints, greedy_plan

H = TypeVar("H", bound="Harness")


class Chunk(NamedTuple):
    """One sequence's new tokens in a step, after `cached` tokens that are in the KV cache."""

    tokens: Sequence[int]
    blocks: Sequence[int]
    """The sequence's block table. Block ids start at 1."""
    cached: int = 0
    slots: tuple[int, int] | None = None
    """The slots of recurrent state to read and to write. By default both are `blocks[0]`."""
    window_blocks: Mapping[int, Sequence[int]] | None = None
    """Its table for each of the harness's `windows`. By default each is `blocks`."""


def table(values: NDArray[Any], name: str = "input") -> Node:
    """A node whose value for token t is `values[t]`: the way to feed a graph chosen inputs."""
    return embed_tokens(Weight.from_array(name, values))


class Harness:
    """A worker, loaded with the graph that ends at `output`. `options` are those of `LLM`.

    There are `blocks` KV blocks, and as many slots of recurrent state. `windows` gives the layers
    of a window a pool of their own, of so many blocks, if the worker's footprint lists it.
    """

    def __init__(
        self,
        worker: Worker,
        output: Node,
        *,
        context: int = 128,
        blocks: int = 64,
        windows: Mapping[int, int] | None = None,
        logits_only: bool = False,
        **options: Any,
    ) -> None:
        config = EngineConfig(model="graph", num_gpu_blocks_override=blocks, **options)
        graph = Graph.ending_at(output)
        groups = GroupSizes(
            windows={window: count + 1 for window, count in (windows or {}).items()},
            state_slots=blocks + 1 if graph.state_bytes else 0,
        )
        self._runner = ModelRunner(worker, graph, config, context, groups, logits_only=logits_only)
        self.settings = self._runner.settings
        self.redraws = self._runner.redraws
        self.footprint = self._runner.footprint
        self.updates_in_place = self._runner.updates_in_place

    def __enter__(self: H) -> H:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def compilations(self) -> int:
        """How many graphs the worker has compiled since warm-up."""
        return self._runner.compilations

    def plan(self, chunks: Sequence[Chunk], rows: Sequence[int] | None = None) -> StepPlan:
        """A greedy plan for `rows`, by default all of them. Change its draws as you like."""
        size = self.settings.block_size
        used = [-(-(chunk.cached + len(chunk.tokens)) // size) for chunk in chunks]

        def block_table(window: int) -> Ints:
            rows = np.full((len(chunks), max(used)), SPARE_BLOCK, np.int32)
            for row, chunk, count in zip(rows, chunks, used, strict=True):
                row[:count] = (chunk.window_blocks or {}).get(window, chunk.blocks)[:count]
            return rows

        groups = self._runner.groups
        slots = [chunk.slots or (chunk.blocks[0],) * 2 for chunk in chunks]
        batch = Batch(
            np.concatenate([chunk.tokens for chunk in chunks]).astype(np.int32),
            np.cumsum([0, *(len(chunk.tokens) for chunk in chunks)], dtype=np.int32),
            np.array([chunk.cached for chunk in chunks], np.int32),
            block_table(0),
            size,
            window_tables={window: block_table(window) for window in groups.windows} or None,
            state_slots=np.array(slots, np.int32) if groups.state_slots else None,
        )
        wanted = range(len(batch.tokens)) if rows is None else rows
        return greedy_plan(batch, np.array(wanted, np.int32))

    def run(self, plan: StepPlan) -> StepResult:
        """Run one step, which must keep within `settings`. It is padded if shapes are static."""
        return self._runner.run(plan)

    def begin(self, plan: StepPlan) -> Callable[[], StepResult]:
        """Like `run`, but returns a function that waits for the result."""
        return self._runner.begin(plan)

    def redraw(self, plan: StepPlan) -> Callable[[], StepResult]:
        """If the worker `redraws`: replace the draws of the step begun last by those of `plan`."""
        return self._runner.redraw(plan)

    def values(self, chunks: Sequence[Chunk], rows: Sequence[int] | None = None) -> Floats:
        """The output's value at `rows` of one step."""
        logits = self.run(replace(self.plan(chunks, rows), return_logits=True)).logits
        assert logits is not None, "The plan set return_logits, but the worker returned no logits"
        return logits

    def replace_weights(self, changes: Mapping[Weight, Weight]) -> bool:
        """Give new values to weights of the graph. Returns whether that was done in place."""
        return self._runner.replace_weights(changes)

    def close(self) -> None:
        self._runner.close()
