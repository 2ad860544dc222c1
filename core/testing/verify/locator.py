"""Finding the first op that is wrong, by replaying an engine's steps on pieces of the graph."""

from __future__ import annotations

import bisect
import functools
from collections.abc import Collection, Hashable, Iterable, Iterator
from dataclasses import replace

import numpy as np

from core.graph import ops
from core.plugin import Node, Weight
from core.plugin.step import Floats
from core.testing.verify.findings import Finding, Phase
from core.testing.verify.pieces import Piece, Values, layers_of
from core.testing.verify.steps import Steps
from core.testing.verify.tolerance import SHORTEST_RUN, relative_errors
from core.testing.verify.trials import Fault, Trials

FUSION_DEPTH = 3
"""A fused kernel reaches so many ops back, as from attention to rope, a norm and the products."""


class Locator:
    """`thorough` tries every op alone. If each load compiles, the first of each kind must do."""

    def __init__(self, trials: Trials, thorough: bool) -> None:
        self._trials, self._reference = trials, trials.reference
        self._layers = layers_of(self._reference.graph)
        self.nodes = [n for n in self._reference.graph.nodes if not isinstance(n.op, ops.Pick)]
        kinds = _first_of_each_kind(self.nodes)
        self._thorough, self.audited = thorough, self.nodes if thorough else kinds
        self.positional = [node for node in kinds if _depends_on_position(node.op)]
        """The first op of each kind that a longer context or another block could upset."""

    def audit(self, steps: Steps, nodes: Collection[Node]) -> Finding | None:
        """The first of `nodes` that is wrong alone, on the reference's inputs."""
        for node, values in self._walk(steps, nodes):
            if fault := self._alone(node, values, steps):
                return self._finding(fault, steps)
        return None

    def find_variance(self, steps: Steps) -> Finding | None:
        """The first op whose bits depend on its batch."""
        for node, values in self._walk(steps, self.audited):
            if fault := self._trials.token_by_token(self._piece(node), values, steps):
                return self._finding(fault, steps)
        return None

    def search(self, steps: Steps) -> Finding | None:
        """For steps whose logits are wrong: an op alone, or else where the model departs."""
        if self._thorough and (finding := self.audit(steps, self.nodes)):
            return finding
        if (departure := self._departure(steps)) is None:
            return None
        last = departure.piece.end
        before = self.nodes[: self.nodes.index(last) + 1]
        latest = max((n for node in before if (n := self._layers[node]) is not None), default=0)
        near = {node for node in before if self._layers[node] in (None, latest, latest - 1)}
        untried = set() if self._thorough else near.union(self.audited).intersection(before)
        for node, values in self._walk(steps, near | untried):
            fault = self._alone(node, values, steps) if node in untried else None
            if fault := fault or (self._fused(node, values, steps) if node in near else None):
                return self._finding(fault, steps)
        what = f"{departure.what}, though only within the model, and not on the reference's inputs"
        fault = replace(departure, piece=Piece((last,)), what=what)
        return replace(self._finding(fault, steps), confirmed=False)

    def _walk(self, steps: Steps, nodes: Collection[Node]) -> Iterator[tuple[Node, Values]]:
        """`nodes` in order, with the reference's values for inputs that the device can hold."""
        reference, left = self._reference, set(nodes)

        def compute(node: Node, values: Values, steps: Steps) -> Floats:
            given = {x: reference.precision.representable(values[x]) for x in node.inputs}
            return reference.exact(node, given, steps)

        def needs(node: Node) -> list[Node]:
            return [x for each in _surroundings(node).nodes for x in each.inputs]

        for node, values in reference.walk(steps, compute, needs) if left else ():
            if node in left:
                yield node, values
                left.remove(node)
            if not left:
                return

    def _piece(self, node: Node) -> Piece:
        head = self._reference.head.nodes
        return Piece(head[: head.index(node) + 1] if node in head else (node,))

    def _alone(self, node: Node, values: Values, steps: Steps) -> Fault | None:
        piece, trials = self._piece(node), self._trials
        fault = trials.on_given_inputs(piece, values, steps, values.get(node))
        return fault or (trials.on_small_inputs(piece, values, steps) if node in values else None)

    def _fused(self, node: Node, values: Values, steps: Steps) -> Fault | None:
        """The node with those before it, less every one without which it is still wrong."""
        piece = _surroundings(node)
        if node not in values or len(piece.nodes) == 1:
            return None
        fault = self._trials.on_given_inputs(piece, values, steps)
        for dropped in piece.nodes[:-1] if fault else ():
            assert fault is not None
            if dropped in fault.piece.nodes:
                kept = set(fault.piece.nodes) - {dropped}
                smaller = Piece.ending_at(node, kept.__contains__)
                fault = self._trials.on_given_inputs(smaller, values, steps) or fault
        return fault

    def _departure(self, steps: Steps) -> Fault | None:
        """A node whose value in the model is wrong while its inputs are right, by bisection."""
        reference, rows = self._reference, self._trials.rows(steps, few=True)
        exact: dict[Node, Floats] = {}
        noise: dict[Node, Floats] = {}
        walks = (reference.walk(steps, compute) for compute in (reference.exact, reference.noisy))
        for (node, values), (_, noisy) in zip(*walks, strict=True):
            if node in values:
                exact[node], rounded = values[node][rows], noisy[node][rows]
            else:
                exact[node] = reference.values(self._piece(node), values, steps, rows)
                rounded = reference.noisy_values(self._piece(node), noisy, steps, rows)
            noise[node] = relative_errors(rounded, exact[node])

        @functools.cache
        def fault(node: Node) -> Fault | None:
            if isinstance(node.op, ops.Pick):
                return fault(node.inputs[0])
            piece = Piece.ending_at(node, lambda _: True)
            return self._trials.from_the_start(piece, steps, exact[node], noise[node])

        if not fault(self.nodes[-1]):
            return None
        first = bisect.bisect_left(self.nodes, True, key=lambda node: fault(node) is not None)
        found = fault(self.nodes[first])
        while found and (earlier := next(filter(None, map(fault, found.piece.end.inputs)), None)):
            found = earlier  # Bisection sees only the nodes that each one depends on.
        return found

    def _finding(self, fault: Fault, steps: Steps) -> Finding:
        node, row = fault.piece.end, fault.wrong[0]
        layer, weight, position = self._layers[node], _nearest_weight(node), steps.positions[row]
        in_trunk = node not in self._reference.head.nodes
        fused = tuple(dict.fromkeys(n.op.name for n in fault.piece.nodes[:-1] if in_trunk))
        subject = f"Layer {layer}, {node.op.name}" if layer is not None else f"The {node.op.name}"
        if weight:
            subject += f" ({weight.name})" if ops.weights_of(node.op) else f" (after {weight.name})"
        if fused:
            subject += f", only together with the {' and '.join(fused)} before it,"
        phase: Phase = "decode" if steps.decodes[row] else "prefill"
        where = f"first at position {position:,}, in {phase}"
        return Finding(
            f"{subject} {fault.what}: {'; '.join([where, *_conditions(fault, steps)])}",
            op=node.op.name,
            layer=layer,
            weight=weight.name if weight else None,
            position=int(position),
            phase=phase,
            fused_with=fused,
            confirmed=True,
            traceback=fault.traceback,
        )


def _conditions(fault: Fault, steps: Steps) -> Iterator[str]:
    """What all the wrong rows have in common, if enough other rows were tried."""
    for name, holds in {
        "only in decode": steps.decodes,
        "only in prefill": ~steps.decodes,
        "only in steps with several sequences": steps.batched,
    }.items():
        if holds[fault.wrong].all() and np.count_nonzero(~holds[fault.tried]) >= SHORTEST_RUN:
            yield name


def _surroundings(node: Node) -> Piece:
    """A table of inputs takes the place of the tokens, so their embedding cannot be among them."""
    near = {node}
    for _ in range(FUSION_DEPTH):
        near |= {
            x for each in near for x in each.inputs if not isinstance(x.op, ops.Pick | ops.Embed)
        }
    return Piece.ending_at(node, near.__contains__)


def _first_of_each_kind(nodes: Iterable[Node]) -> list[Node]:
    def blank(weight: Weight) -> Weight:
        return Weight.zeros(str(weight.encoding), weight.shape)

    first: dict[Hashable, Node] = {}
    for node in nodes:
        op = ops.change_weights(node.op, blank, ops.weight_fields(node.op))
        first.setdefault((repr(op), node.width), node)
    return list(first.values())


def _depends_on_position(op: ops.Op) -> bool:
    return not op.row_wise and not (isinstance(op, ops.Embed) and op.by == "token")


def _nearest_weight(node: Node) -> Weight | None:
    while not (weights := ops.weights_of(node.op)) and node.inputs:
        node = node.inputs[-1 if isinstance(node.op, ops.Add) else 0]
    return weights[0] if weights else None
