"""Running a few nodes of a model's graph on a worker, with chosen values as their inputs."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from core.config import EngineConfig
from core.errors import BackendError
from core.executor.model_runner import ModelRunner
from core.graph import ops
from core.graph.functions import embed_tokens, named_input, named_output, pick
from core.plugin import Batch, Graph, GroupSizes, Node, Weight, Worker
from core.plugin.step import Floats, Ints, greedy_plan
from core.testing.verify.steps import Steps

Values = Mapping[Node, Floats]
"""For each node, its value at every row of some `Steps`."""

LAYER = re.compile(r"(?:^|\.)(\d+)\.")
VALUE = "value"


@dataclass(frozen=True)
class Piece:
    """Some nodes in the graph's order, of which the last depends on all the others."""

    nodes: tuple[Node, ...]

    @classmethod
    def ending_at(cls, end: Node, includes: Callable[[Node], bool]) -> Piece:
        """`end`, and the nodes that it depends on through nodes that `includes` accepts."""
        ordered: dict[Node, None] = {}
        stack = [end]
        while stack:
            if left := [x for x in stack[-1].inputs if x not in ordered and includes(x)]:
                stack += reversed(left)
            else:
                ordered[stack.pop()] = None
        return cls(tuple(ordered))

    @property
    def end(self) -> Node:
        return self.nodes[-1]

    @property
    def sources(self) -> list[Node]:
        """The nodes outside the piece whose values it needs."""
        own = set(self.nodes)
        return list(dict.fromkeys(x for node in self.nodes for x in node.inputs if x not in own))

    @property
    def weights(self) -> list[Weight]:
        return [weight for node in self.nodes for weight in ops.weights_of(node.op)]


def layers_of(graph: Graph) -> dict[Node, int | None]:
    """Each node's layer: the number in its weights' names, or else the latest of its inputs'."""
    layers: dict[Node, int | None] = {}
    for node in graph.nodes:
        if weights := ops.weights_of(node.op):
            numbered = LAYER.search(weights[0].name)
            layers[node] = int(numbered[1]) if numbered else None
        else:
            layers[node] = max(
                (n for x in node.inputs if (n := layers[x]) is not None), default=None
            )
    return layers


@dataclass(frozen=True)
class Replayer:
    """Loads each piece on a new worker. It asks nothing of one that the first release did not."""

    new_worker: Callable[[], Worker]
    config: EngineConfig
    named_inputs: bool = False
    """Whether to feed a piece through `StepPlan.inputs`, rather than from embedding tables."""

    def by_step(
        self, piece: Piece, given: Values, steps: Steps, rows: Ints | None
    ) -> Iterator[Floats]:
        """The piece's value at `rows`. None, for all rows, needs a worker with named outputs."""
        feeds = {f"input{index}": given[source] for index, source in enumerate(piece.sources)}
        graph = self._graph(piece, feeds, every_row=rows is None)
        groups, blocks = _groups(graph, steps), steps.last_block
        config = self.config.model_copy(update={"num_gpu_blocks_override": blocks})
        assert config.max_model_len is not None
        runner = ModelRunner(self.new_worker(), graph, config, config.max_model_len, groups)
        with contextlib.closing(runner):
            for batch, start, stop in zip(
                steps.batches, steps.starts, steps.starts[1:], strict=False
            ):
                own = [start] if rows is None else rows[slice(*rows.searchsorted([start, stop]))]
                if not (len(own) or graph.caches or not graph.body):
                    continue  # The step would leave nothing behind.
                plan = greedy_plan(_within(batch, groups), np.array(own, np.int32) - start)
                plan.return_logits = rows is not None
                if self.named_inputs:
                    plan.inputs = {label: values[start:stop] for label, values in feeds.items()}
                elif feeds:
                    plan.batch.tokens = np.arange(start, stop, dtype=np.int32)
                result = runner.run(plan)
                if len(own):
                    value = (result.outputs or {}).get(VALUE) if rows is None else result.logits
                    if value is None:
                        raise BackendError("The worker returned no logits, though a plan asked")
                    yield value if rows is None else value[: len(own)].copy()

    def _graph(self, piece: Piece, feeds: dict[str, Floats], every_row: bool) -> Graph:
        moved: dict[Node, Node] = {}
        for source, (label, values) in zip(piece.sources, feeds.items(), strict=True):
            if self.named_inputs:
                fed = named_input(label, source.width)
            else:
                fed = embed_tokens(Weight.holding(label, values))
            moved[source] = pick(fed) if source.picked and not every_row else fed
        for node in piece.nodes:
            inputs = tuple(moved[source] for source in node.inputs)
            moved[node] = replace(node, inputs=inputs, picked=node.picked and not every_row)
        end = moved[piece.end]
        return Graph.ending_at(named_output(end, VALUE) if every_row else end)


def _groups(graph: Graph, steps: Steps) -> GroupSizes:
    """The pools that `steps` have, as far as `graph` uses them."""
    batches = steps.batches
    windows = {cache.window for cache in graph.caches.values() if isinstance(cache, ops.Paged)}
    slots = [batch.state_slots for batch in batches if batch.state_slots is not None]
    return GroupSizes(
        windows={
            window: 1 + max(int(batch.for_window(window).block_table.max()) for batch in batches)
            for window in batches[0].window_tables or ()
            if window in windows
        },
        state_slots=1 + max(int(each.max()) for each in slots) if graph.state_bytes else 0,
    )


def _within(batch: Batch, groups: GroupSizes) -> Batch:
    tables = {window: batch.for_window(window).block_table for window in groups.windows}
    slots = batch.state_slots if groups.state_slots else None
    return replace(batch, window_tables=tables or None, state_slots=slots)
