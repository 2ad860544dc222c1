"""A graph as straight-line functions of tensors, which a device can capture or compile."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import Any, cast

from torch import Tensor

from core.graph.ops import Op
from core.plugin import (
    AllGather,
    AllReduce,
    Attention,
    Communicator,
    Embed,
    Graph,
    Node,
    Parts,
    Pick,
    Receive,
    Rope,
    Send,
)
from core.reference.device_weights import Constants
from core.reference.fusion import MERGED_LINEAR, ROPE_ATTEND, KernelCall, calls_of
from core.reference.ops import Kernel

Values = tuple[Tensor, ...]
Forward = Callable[..., Values]

COLLECTIVES = (AllReduce, AllGather)


class Segment:
    """Consecutive kernel calls as one function of the step's tensors and the values of `inputs`."""

    def __init__(
        self,
        calls: list[KernelCall],
        later: set[Node],
        graph: Graph,
        constants: Constants,
        kernels: Mapping[str, Kernel],
        parts: Parts,
        caches: Mapping[Node, tuple[Tensor, ...]],
    ) -> None:
        """`later` holds the nodes whose values are read after this segment."""
        made = dict.fromkeys(node for call in calls for node in call.outputs)
        last_reader = {source: call for call in calls for source in call.inputs}
        self.inputs = [source for source in last_reader if source not in made]
        self.outputs = [node for node in made if node in later]

        self._kernels, self._communicator = dict(kernels), parts.communicator
        self._attention: Any = parts.attention  # `rope_attend` is optional.
        ropes = list(dict.fromkeys(call.rope for call in calls if call.rope))
        self._tables = [constants.tables[op] for op in ropes]
        # Only lists and integers are looked up while running, which tracers can follow.
        index = {node: i for i, node in enumerate([*self.inputs, *made])}
        self._given, self._results = len(self.inputs), [index[node] for node in self.outputs]
        self._logits = index.get(graph.output, -1) if graph.head else -1
        self._steps = [
            (
                call.name,
                call.op,
                [index[source] for source in call.inputs],
                [(index[node], node.width) for node in call.outputs],
                caches.get(call.outputs[0], ()),
                constants.of(call.op),
                ropes.index(call.rope) if call.rope else -1,
                [index[x] for x in set(call.inputs) if last_reader[x] is call and x not in later],
            )
            for call in calls
        ]

    def __call__(self, tokens: Tensor, positions: Tensor, rows: Tensor, *rest: Tensor) -> Values:
        """Return the values of `outputs`, and write the KV caches."""
        meta = rest[: len(rest) - self._given]
        values = {i: rest[len(meta) + i] for i in range(self._given)}
        angles = [[table.index_select(0, positions) for table in pair] for pair in self._tables]
        for name, op, sources, targets, cache, weights, rope, last_uses in self._steps:
            inputs = [values[source] for source in sources]
            if name == ROPE_ATTEND:
                value = self._attention.rope_attend(op, *inputs, cache, meta, *angles[rope])
            elif isinstance(op, Attention):
                q, k, v = inputs
                value = self._attention.attend(op, q, k, v, cache, meta)
            elif isinstance(op, COLLECTIVES):
                value = _collective(self._communicator, op, inputs[0])
            else:
                if isinstance(op, Embed):
                    inputs.append(tokens if op.by == "token" else positions)
                elif isinstance(op, Pick):
                    inputs.append(rows)
                elif isinstance(op, Rope):
                    inputs += angles[rope]
                value = self._kernels[name](op, *inputs, *weights)

            if name == MERGED_LINEAR:
                start = 0
                for target, width in targets:
                    values[target] = value[:, start : start + width]
                    start += width
            else:
                for i, (target, _) in enumerate(targets):
                    values[target] = value[i] if len(targets) > 1 else value
            for source in last_uses:
                values.pop(source)  # Not `del`, which torch 2.1's compiler cannot trace.
        return tuple([values[i].float() if i == self._logits else values[i] for i in self._results])


class Program:
    """A graph as capturable segments, split at the ops that cannot be captured.

    Those are sends, receives, and collectives that go through the host. One rank has one segment.
    """

    def __init__(
        self,
        graph: Graph,
        constants: Constants,
        kernels: Mapping[str, Kernel],
        parts: Parts,
        caches: Mapping[Node, tuple[Tensor, ...]],
    ) -> None:
        self._graph, self._communicator, self._dtype = graph, parts.communicator, constants.dtype
        inline = getattr(parts.communicator, "capturable", False)
        uncapturable = (Send, Receive) if inline else (Send, Receive, *COLLECTIVES)
        runs = itertools.groupby(calls_of(graph, kernels), lambda c: isinstance(c.op, uncapturable))
        self._work: list[Segment | Node] = []
        later = {graph.output}
        for between, calls in reversed([(between, list(calls)) for between, calls in runs]):
            if between:
                self._work[:0] = [call.outputs[0] for call in calls]
            else:
                self._work[:0] = [Segment(calls, later, graph, constants, kernels, parts, caches)]
            later.update(source for call in calls for source in call.inputs)
        self._last_reader = {source: item for item in self._work for source in item.inputs}

    def run(
        self, inputs: tuple[Tensor, ...], call: Callable[[Forward, tuple[Tensor, ...]], Values]
    ) -> Tensor:
        """Return float32 logits, or what this stage sent. `call` runs a segment, or replays it."""
        values: dict[Node, Tensor] = {}
        for item in self._work:
            given = [
                values.pop(source) if self._last_reader[source] is item else values[source]
                for source in item.inputs
            ]
            if isinstance(item, Segment):
                values.update(zip(item.outputs, call(item, (*inputs, *given)), strict=True))
            else:
                values[item] = self._exchange(item, given, tokens=inputs[0])
        output = values[self._graph.output]
        return output.float() if self._graph.head else output

    def _exchange(self, node: Node, given: list[Tensor], tokens: Tensor) -> Tensor:
        assert self._communicator is not None, "A sharded graph needs a communicator"
        if isinstance(node.op, Receive):
            like = tokens.new_empty((tokens.shape[0], node.width), dtype=self._dtype)
            return cast(Tensor, self._communicator.receive(like, node.op.rank))
        if isinstance(node.op, Send):
            self._communicator.send(given[0], node.op.rank)
            return given[0]
        return _collective(self._communicator, node.op, given[0])


def _collective(communicator: Communicator[Tensor] | None, op: Op, x: Tensor) -> Tensor:
    """Run a collective, or skip it for the empty LM head of a step that needs no logits."""
    assert communicator is not None, "A sharded graph needs a communicator"
    if not isinstance(op, AllGather):
        return communicator.all_reduce(x) if x.shape[0] else x
    return communicator.all_gather(x)[:, : op.width] if x.shape[0] else x.new_zeros((0, op.width))
