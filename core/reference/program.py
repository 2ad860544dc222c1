"""A graph as straight-line functions of tensors, which a device can capture or compile."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, cast

from torch import Tensor

from core.plugin import (
    AllGather,
    AllReduce,
    Attention,
    Communicator,
    Embed,
    Graph,
    Input,
    Node,
    Op,
    Output,
    Parts,
    Pick,
    PickGroups,
    Receive,
    Rope,
    Send,
)
from core.reference.caches import Sections, backend_op, split_sections
from core.reference.device_weights import Constants
from core.reference.fusion import MERGED_LINEAR, ROPE_ATTEND, KernelCall
from core.reference.ops import Kernel
from core.reference.projections import PROJECTIONS, Projection

Values = tuple[Tensor, ...]
Forward = Callable[..., Values]
Cut = Callable[[list[KernelCall]], Iterable[list[KernelCall]]]

COLLECTIVES = (AllReduce, AllGather)
ATTEND_WRITTEN = "attend_written"


class Segment:
    """Consecutive kernel calls as one function of the step's tensors and the values of `inputs`."""

    def __init__(
        self,
        calls: list[KernelCall],
        later: set[Node],
        graph: Graph,
        constants: Constants,
        kernels: Mapping[KernelCall, Kernel | None],
        parts: Parts,
        caches: Mapping[Node, tuple[Tensor, ...]],
        sections: Sections,
    ) -> None:
        """`later` holds the nodes whose values are read after this segment."""
        made = dict.fromkeys(node for call in calls for node in call.outputs)
        last_reader = {source: call for call in calls for source in call.inputs}
        self.inputs = [source for source in last_reader if source not in made]
        self.outputs = [node for node in made if node in later]

        self._communicator = parts.communicator
        self._kernels: list[Any] = [kernels[call] for call in calls]
        self._attention: Any = parts.attention  # Two of its methods are optional.
        self.calls, self.markers, self._dtype = calls, sections.markers, constants.dtype
        ropes = list(dict.fromkeys(call.rope for call in calls if call.rope))
        self.tables = [constants.tables[op] for op in ropes]
        self.caches = [caches.get(call.outputs[0], ()) for call in calls]
        self.weights = [constants.of(call.op) for call in calls]
        # Only lists and integers are looked up while running, which tracers can follow.
        index = {node: i for i, node in enumerate([*self.inputs, *made])}
        self._given, self._results = len(self.inputs), [index[node] for node in self.outputs]
        self._logits = index.get(graph.output, -1) if graph.head else -1
        readers = {
            node
            for node, owner in graph.cache_owners.items()
            if hasattr(parts.attention, ATTEND_WRITTEN) and node in graph.attentions
            if node is not owner and caches[node] is caches[owner]
        }
        self._steps = [
            (
                ATTEND_WRITTEN if call.outputs[0] in readers else call.name,
                call.op,
                [index[source] for source in call.inputs],
                [(index[node], node.width) for node in call.outputs],
                sections.index(call.outputs[0].op),
                call.outputs[0].op.reads_positions,
                ropes.index(call.rope) if call.rope else -1,
                [index[x] for x in set(call.inputs) if last_reader[x] is call and x not in later],
            )
            for call in calls
        ]

    def __call__(self, tokens: Tensor, positions: Tensor, rows: Tensor, *rest: Tensor) -> Values:
        """Return the values of `outputs`, and write the caches."""
        count = len(rest) - self._given
        metas = split_sections(rest[:count], self.markers)
        held = self.tables, self.caches, self.weights
        return self.compute(tokens, positions, rows, metas, rest[count:], held)

    @property
    def wiring(self) -> Hashable:
        """How the values flow between the calls, whichever nodes they belong to."""
        steps = [(name, (*ins,), (*outs,), *rest) for name, _, ins, outs, *rest, _ in self._steps]
        return *steps, tuple(self._results), self._logits

    @property
    def reads(self) -> tuple[list[bool], set[int]]:
        """Whether it reads the step's tokens, positions and rows; and which of its sections."""
        ops = [call.op for call in self.calls]
        embeds = {op.by == "token" for op in ops if isinstance(op, Embed)}
        by_position = any(call.rope or call.outputs[0].op.reads_positions for call in self.calls)
        picks = any(isinstance(op, (Pick, PickGroups, Projection)) for op in ops)
        sections = {section for _, _, _, _, section, *_ in self._steps if section >= 0}
        return [True in embeds, False in embeds or by_position, picks], sections

    def compute(
        self,
        tokens: Tensor,
        positions: Tensor,
        rows: Tensor,
        metas: Sequence[Values],
        given: Sequence[Tensor],
        held: Sequence[Sequence[Any]],
    ) -> Values:
        """Run with `held` in the place of `tables`, `caches` and `weights`."""
        tables, caches, all_weights = held
        values = {i: given[i] for i in range(self._given)}
        angles = [[table.index_select(0, positions) for table in pair] for pair in tables]
        for place, step in enumerate(self._steps):
            name, op, sources, targets, section, by_position, rope, last_uses = step
            inputs, meta = [values[source] for source in sources], metas[section]
            cache, weights = caches[place], all_weights[place]
            if name == ROPE_ATTEND:
                value = self._attention.rope_attend(op, *inputs, cache, meta, *angles[rope])
            elif name == ATTEND_WRITTEN:
                value = self._attention.attend_written(op, inputs[0], cache, meta)
            elif name in PROJECTIONS:
                value = self._kernels[place](
                    inputs, rows, angles[rope] if rope >= 0 else [], cache, meta
                )
            elif isinstance(op, Attention):
                q, k, v = inputs
                value = self._attention.attend(op, q, k, v, cache, meta)
            elif isinstance(op, COLLECTIVES):
                value = _collective(self._communicator, op, inputs[0])
            elif isinstance(op, Input):
                value = meta[0] if op.exact else meta[0].to(self._dtype)
            elif isinstance(op, Output):
                value = inputs[0]
            else:
                if by_position:
                    inputs.append(positions)
                elif isinstance(op, Embed):
                    inputs.append(tokens if op.by == "token" else positions)
                elif isinstance(op, (Pick, PickGroups)):
                    inputs.append(rows)
                elif isinstance(op, Rope):
                    inputs += angles[rope]
                extra = (cache, meta) if section >= 0 else ()
                value = self._kernels[place](op, *inputs, *weights, *extra)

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

    Those are sends, receives, and collectives that go through the host. Unless `captures_caches`,
    references that write a cache are segments that run uncaptured.
    """

    def __init__(
        self,
        graph: Graph,
        constants: Constants,
        kernels: Mapping[KernelCall, Kernel | None],
        parts: Parts,
        caches: Mapping[Node, tuple[Tensor, ...]],
        sections: Sections,
        captures_caches: bool,
        cut: Cut = lambda calls: [calls],
    ) -> None:
        """`kernels` has every call, in order, with None for attention and the collectives.

        `cut` divides each run of calls that could be captured as one.
        """
        self._graph, self._communicator, self._dtype = graph, parts.communicator, constants.dtype
        inline = getattr(parts.communicator, "capturable", False)
        uncapturable = (Send, Receive) if inline else (Send, Receive, *COLLECTIVES)

        def way(call: KernelCall) -> str:
            if isinstance(call.op, uncapturable):
                return "exchange"
            node = call.outputs[0]
            is_portable = node in caches and not backend_op(node.op, parts.attention)
            return "eager" if is_portable and not captures_caches else "captured"

        runs = [
            (kind, calls)
            for kind, run in itertools.groupby(kernels, way)
            for calls in (cut(list(run)) if kind == "captured" else [list(run)])
        ]
        self._work: list[Segment | Node] = []
        self._eager: set[Segment] = set()
        self._labels = {node: label for label, node in graph.outputs.items()}
        self.outputs: dict[str, Tensor] = {}
        """The named outputs of the latest run."""
        later = {graph.output, *self._labels}
        for kind, calls in reversed(runs):
            if kind == "exchange":
                self._work[:0] = [call.outputs[0] for call in calls]
            else:
                segment = Segment(calls, later, graph, constants, kernels, parts, caches, sections)
                self._work.insert(0, segment)
                if kind == "eager":
                    self._eager.add(segment)
            later.update(source for call in calls for source in call.inputs)
        self._last_reader: dict[Node, Segment | Node | None] = {
            source: item for item in self._work for source in item.inputs
        }
        self._last_reader |= dict.fromkeys(self._labels)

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
                arguments = (*inputs, *given)
                results = item(*arguments) if item in self._eager else call(item, arguments)
                values.update(zip(item.outputs, results, strict=True))
            else:
                values[item] = self._exchange(item, given, tokens=inputs[0])
        self.outputs = {label: values[node] for node, label in self._labels.items()}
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
