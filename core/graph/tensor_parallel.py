"""Tensor parallelism: each rank runs some of the heads, MLP columns and vocabulary of every layer.

A *region* is the values that lie between linear layers and meet only ops which keep columns, or
heads, apart. A rank can compute some columns of a region alone: it takes those rows of the
matrices that lead in and those columns of the ones that lead out, whose results are then summed.
Every other value is whole, and the same on each rank. Each expert is split as an MLP is, so the
ranks have equal work whichever are chosen. An adapter is split as its linear layer is, and adds to
a rank's term before the sum.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace

from core.graph import ops
from core.graph.nodes import Graph, Node
from core.graph.ops import ByColumn, ByHead, ByInner
from core.weights.weight import Weight, cut

MAX_GROUP, SMALL_UNIT = 128, 32
"""A larger group, such as a whole row, is cut inside at small units, and its scale is repeated."""

Columns = dict[Node, range]
"""For each sharded value, the columns that one rank has."""
Cut = Callable[[Weight, int, range], Weight]
Adapters = dict[Node, tuple[ops.Lora, Node]]
"""For a linear layer, the op that adapts it and the value that gives each row's slot."""


def split_layers(graph: Graph, ranks: int, cut: Cut = cut) -> list[Graph]:
    """A graph for each rank. Each of its weights is one of `graph`'s, or a result of `cut`."""
    if ranks == 1:
        return [graph]
    _check_heads(graph, ranks)
    graph, adapters = _without_adapters(graph)
    each = enumerate(_columns_by_rank(graph, ranks))
    return [_Sharder(own, adapters, index, ranks, cut).rewrite(graph) for index, own in each]


def _without_adapters(graph: Graph) -> tuple[Graph, Adapters]:
    """Regions are found in the base model, so adapters cost no collective."""
    moved: dict[Node, Node] = {}
    adapters: Adapters = {}
    for node in graph.nodes:
        inputs = tuple(moved[source] for source in node.inputs)
        moved[node] = replace(node, inputs=inputs)
        if isinstance(node.op, ops.Lora) and graph.users[node.inputs[0]] == [node]:
            y, x, slot = inputs
            if isinstance(y.op, ops.Linear) and y.inputs == (x,) and y not in adapters:
                moved[node], adapters[y] = y, (node.op, slot)
    return Graph.ending_at(moved[graph.output]), adapters


def _head_counts(op: ops.Op) -> dict[str, int]:
    """The fields that count an op's heads, `heads` first; none unless it is split by head."""
    names = ("heads", *op.split.inputs) if isinstance(op.split, ByHead) else ()
    return {name: getattr(op, name) for name in names if name}


def _check_heads(graph: Graph, ranks: int) -> None:
    layers = {tuple(_head_counts(n.op).values()): n.op for n in graph.nodes if _head_counts(n.op)}
    for counts, op in layers.items():
        if not _divides(counts, ranks):
            sizes = [n for n in range(1, counts[0] + 1) if all(_divides(x, n) for x in layers)]
            kind, shared = (
                ("attention", "KV") if isinstance(op, ops.GroupedQuery) else (op.name, "shared")
            )
            raise ValueError(
                f"{counts[0]} {kind} heads with {counts[-1]} {shared} heads cannot be split across "
                f"{ranks} ranks; set tensor_parallel_size to one of {', '.join(map(str, sizes))}"
            )


def _divides(counts: tuple[int, ...], ranks: int) -> bool:
    """Whether the ranks get equally many heads, spread evenly over the heads that they share."""
    heads = counts[0]
    readers = (
        Counter(head * shared // heads for head in _part(heads, index, ranks))
        for index in range(ranks)
        for shared in counts
    )
    return heads % ranks == 0 and all(len(set(each.values())) == 1 for each in readers)


def _part(count: int, index: int, ranks: int, unit: int = 1) -> range:
    """Parts are equal and whole units, so the last ones may reach beyond `count`, into padding."""
    each = -(-count // (ranks * unit)) * unit
    return range(index * each, (index + 1) * each)


def _unit(matrices: Iterable[Weight]) -> int:
    """Cutting their columns at multiples of this keeps the groups of the quantised ones whole."""
    groups = (encoding.group for matrix in matrices if (encoding := matrix.encoding))
    return math.lcm(*(g if g <= MAX_GROUP else math.gcd(g, SMALL_UNIT) for g in groups))


def _own_heads(op: ops.Op, index: int, ranks: int) -> dict[str, range]:
    """A rank's heads, and the shared heads that they read, which other ranks may have too."""
    counts = _head_counts(op)
    total = counts["heads"]
    heads = _part(total, index, ranks)
    return {
        name: range(heads[0] * count // total, heads[-1] * count // total + 1)
        for name, count in counts.items()
    }


def _widened(heads: range, size: int) -> range:
    return range(heads.start * size, heads.stop * size)


def _columns_by_rank(graph: Graph, ranks: int) -> list[Columns]:
    """A matrix has one shard axis, so regions may compete: the logits win, and then heads."""
    regions = [region for region in _connected(graph) if _is_region(graph, region)]
    regions.sort(key=lambda r: (graph.output not in r, not any(_head_counts(n.op) for n in r)))
    chosen: list[Columns] = [{} for _ in range(ranks)]
    taken: set[Node] = set()
    for region in regions:
        border = [n for node in region for n in (node, *graph.users[node])]
        linears = [node for node in border if isinstance(node.op, ops.Linear)]
        parts = [_columns(graph, region, index, ranks) for index in range(ranks)]
        if taken.isdisjoint(linears) and all(parts) and _sums_once(graph, parts):
            taken.update(linears)
            for columns, part in zip(chosen, parts, strict=True):
                columns |= part
    return chosen


def _sums_once(graph: Graph, parts: list[Columns]) -> bool:
    """Whether no two ranks share a column of a value that leaves the region, as they may a head."""
    return all(
        a[node].stop <= b[node].start
        for node in parts[0]
        if node is graph.output or any(isinstance(u.op, ops.Linear) for u in graph.users[node])
        for a, b in itertools.pairwise(parts)
    )


def _sharded_inputs(node: Node) -> Iterable[Node]:
    """The inputs of which a rank needs only some columns to compute some of `node`."""
    match node.op.split:
        case ByColumn(whole_inputs=whole):
            return node.inputs[: len(node.inputs) - whole]
        case ByHead(counts):
            return [x for x, count in zip(node.inputs, counts, strict=True) if count]
    return ()


def _connected(graph: Graph) -> list[list[Node]]:
    """The connected components of the values, joined by ops that split by column or by head."""
    sets: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        sets[node] = [node]
        for source in _sharded_inputs(node):
            small, large = sorted((sets[source], sets[node]), key=len)
            if small is not large:
                large += small
                sets.update(dict.fromkeys(small, large))
    return list({id(members): members for members in sets.values()}.values())


def _is_region(graph: Graph, members: list[Node]) -> bool:
    inside = set(members)
    for node in members:
        for user in graph.users[node]:
            reads = list(_sharded_inputs(user)).count(node)
            if not isinstance(user.op, ops.Linear) and reads < user.inputs.count(node):
                return False
        if isinstance(node.op, ops.Linear):
            if node.inputs[0] in inside:
                return False
        elif not isinstance(node.op.split, ByColumn | ByHead):
            return False
    return True


def _columns(graph: Graph, region: list[Node], index: int, ranks: int) -> Columns:
    """A rank's columns of a region, as its heads dictate. Empty if the ops cannot agree on them."""
    wanted: list[tuple[Node, range]] = []
    for node in region:
        if isinstance(split := node.op.split, ByHead):
            own, counts = _own_heads(node.op, index, ranks), _head_counts(node.op)
            values = zip((node, *node.inputs), ("heads", *split.inputs), strict=True)
            wanted += [(x, _widened(own[n], x.width // counts[n])) for x, n in values if n]
    has_heads = bool(wanted)
    if not has_heads:
        readers = (user.op for node in region for user in graph.users[node])
        unit = _unit(op.weight for op in readers if isinstance(op, ops.Linear))
        wanted = [(region[0], _part(region[0].width, index, ranks, unit))]

    columns: Columns = {}
    while wanted:
        node, part = wanted.pop()
        if node in columns:
            if columns[node] != part:
                return {}
            continue
        columns[node] = part
        if isinstance(split := node.op.split, ByColumn):
            if split.size > 1 and (
                not has_heads or part.start % split.size or len(part) % split.size
            ):
                return {}
            wanted += [(source, part) for source in _sharded_inputs(node)]
        wanted += [(u, part) for u in graph.users[node] if isinstance(u.op.split, ByColumn)]
    return columns


class _Sharder:
    """Rewrites a graph for one rank."""

    def __init__(
        self, columns: Columns, adapters: Adapters, index: int, ranks: int, cut: Cut
    ) -> None:
        self._columns, self._adapters, self._index, self._ranks = columns, adapters, index, ranks
        self._cut = cut

    def rewrite(self, graph: Graph) -> Graph:
        moved: dict[Node, Node] = {}
        for node in graph.nodes:
            moved[node] = self._rewrite_node(node, tuple(moved[source] for source in node.inputs))
        output, width = moved[graph.output], graph.output.width
        if graph.output in self._columns:
            output = Node(ops.AllGather(width), (output,), width, picked=True)
        return Graph.ending_at(output)

    def _rewrite_node(self, node: Node, inputs: tuple[Node, ...]) -> Node:
        op = node.op
        if (own := self._columns.get(node)) is not None:
            part = Node(self._for_columns(op, own), inputs, len(own), node.picked)
            return self._adapted(node, part)

        if isinstance(op, ops.Linear) and node.inputs[0] in self._columns:
            weight = self._cut(op.weight, 1, self._columns[node.inputs[0]])
            op = ops.Linear(weight, op.bias if self._index == 0 else None)
        elif isinstance(op, ops.Embed) and op.by == "token":
            rows = _part(op.table.shape[0], self._index, self._ranks)  # Matches a tied LM head.
            op = ops.Embed(
                self._cut(op.table, 0, rows), op.by, op.offset - rows.start, partial=True
            )
        elif isinstance(split := op.split, ByInner):
            op = self._term_of(op, split)
        else:
            return self._adapted(node, replace(node, inputs=inputs))
        term = self._adapted(node, replace(node, op=op, inputs=inputs))
        return replace(node, op=ops.AllReduce(), inputs=(term,))

    def _adapted(self, node: Node, part: Node) -> Node:
        """`part`, which is this rank's share of `node`, with its share of the node's adapters."""
        if node not in self._adapters:
            return part
        op, slot = self._adapters[node]
        if (rows := self._columns.get(node)) is not None:
            op = replace(op, up=tuple(self._cut(weight, 0, rows) for weight in op.up))
        elif (columns := self._columns.get(node.inputs[0])) is not None:
            op = replace(op, down=tuple(self._cut(weight, 1, columns) for weight in op.down))
        return replace(part, op=op, inputs=(part, *part.inputs, slot))

    def _for_columns(self, op: ops.Op, own: range) -> ops.Op:
        """The op that computes the columns `own` of a sharded value."""
        names = ops.weight_fields(op)
        if isinstance(op.split, ByHead):
            heads, total = _own_heads(op, self._index, self._ranks), _head_counts(op)["heads"]
            op = ops.change_weights(
                op, lambda w: self._cut(w, 0, _widened(heads["heads"], w.shape[0] // total)), names
            )
            return ops.change_fields(op, {name: len(part) for name, part in heads.items()})
        if isinstance(op.split, ByColumn) and op.split.size > 1:
            return op
        return ops.change_weights(op, lambda w: self._cut(w, 0, own), names)

    def _term_of(self, op: ops.Op, split: ByInner) -> ops.Op:
        """The op that computes this rank's term of the sum."""
        unit = _unit(w for name in split.columns for w in ops.as_tuple(getattr(op, name)))

        def along(axis: int) -> Callable[[Weight], Weight]:
            return lambda w: self._cut(
                w, axis, _part(w.shape[axis], self._index, self._ranks, unit)
            )

        op = ops.change_weights(op, along(0), split.rows)
        op = ops.change_weights(op, along(1), split.columns)
        return ops.change_fields(op, dict.fromkeys(split.once if self._index else ()))
