"""Tensor parallelism: each rank runs some of the heads, MLP columns and vocabulary of every layer.

A *region* is the values that lie between linear layers and meet only ops which keep columns, or
heads, apart. A rank can compute some columns of a region alone: it takes those rows of the
matrices that lead in and those columns of the ones that lead out, whose results are then summed.
Every other value is whole, and the same on each rank. Each expert is split as an MLP is, so the
ranks have equal work whichever are chosen.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from core.graph import ops
from core.graph.nodes import Graph, Node
from core.weights.weight import cut

COLUMN_WISE = (ops.Activation, ops.Add, ops.Multiply, ops.Scale, ops.SoftCap, ops.Pick)


def split_layers(graph: Graph, ranks: int) -> list[Graph]:
    if ranks == 1:
        return [graph]
    _check_heads(graph, ranks)
    regions = _regions_to_split(graph)
    return [_Sharder(regions, index, ranks).rewrite(graph) for index in range(ranks)]


def _check_heads(graph: Graph, ranks: int) -> None:
    layers = set(graph.attentions.values())
    for op in layers:
        if not _divides(op, ranks):
            sizes = [n for n in range(1, op.heads + 1) if all(_divides(x, n) for x in layers)]
            raise ValueError(
                f"{op.heads} attention heads with {op.kv_heads} KV heads cannot be split across "
                f"{ranks} ranks; set tensor_parallel_size to one of {', '.join(map(str, sizes))}"
            )


def _divides(op: ops.Attention, ranks: int) -> bool:
    """Whether the ranks get equally many query heads, spread evenly over their KV heads."""
    if op.heads % ranks:
        return False
    readers = (
        Counter(head * op.kv_heads // op.heads for head in _part(op.heads, index, ranks))
        for index in range(ranks)
    )
    return all(len(set(counts.values())) == 1 for counts in readers)


def _part(count: int, index: int, ranks: int) -> range:
    """Parts are equal, so the last ones may reach beyond `count`, into padding."""
    each = -(-count // ranks)
    return range(index * each, (index + 1) * each)


def _regions_to_split(graph: Graph) -> list[list[Node]]:
    """A matrix has one shard axis, so regions may compete: the logits win, and then attention."""
    regions = [region for region in _connected(graph) if _is_region(graph, region)]
    regions.sort(key=lambda region: (graph.output not in region, not _attentions(region)))
    chosen: list[list[Node]] = []
    taken: set[Node] = set()
    for region in regions:
        border = [n for node in region for n in (node, *graph.users[node])]
        linears = [node for node in border if isinstance(node.op, ops.Linear)]
        if taken.isdisjoint(linears):
            taken.update(linears)
            chosen.append(region)
    return chosen


def _head_size(op: ops.Op) -> int | None:
    """The head size of an op that treats each head independently, else None."""
    if isinstance(op, ops.Rope | ops.Attention):
        return op.head_size
    return op.weight.size if isinstance(op, ops.RmsNorm) and op.per_head else None


def _is_separable(op: ops.Op) -> bool:
    return isinstance(op, COLUMN_WISE) or _head_size(op) is not None


def _connected(graph: Graph) -> list[list[Node]]:
    """The connected components of the values, joined by column-wise and per-head ops."""
    sets: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        sets[node] = [node]
        for source in node.inputs if _is_separable(node.op) else ():
            small, large = sorted((sets[source], sets[node]), key=len)
            if small is not large:
                large += small
                sets.update(dict.fromkeys(small, large))
    return list({id(members): members for members in sets.values()}.values())


def _is_region(graph: Graph, members: list[Node]) -> bool:
    inside, attentions = set(members), _attentions(members)
    for node in members:
        if not all(user in inside or isinstance(user.op, ops.Linear) for user in graph.users[node]):
            return False
        if isinstance(node.op, ops.Linear):
            if node.inputs[0] in inside:
                return False
        elif not _is_separable(node.op):
            return False
        if (size := _head_size(node.op)) and {size} != {op.head_size for op in attentions}:
            return False
    return len(attentions) <= 1


def _attentions(region: list[Node]) -> set[ops.Attention]:
    return {node.op for node in region if isinstance(node.op, ops.Attention)}


class _Sharder:
    """Rewrites a graph for one rank."""

    def __init__(self, regions: list[list[Node]], index: int, ranks: int) -> None:
        self._index, self._ranks = index, ranks
        self._columns: dict[Node, range] = {}
        """For each sharded value, the columns that this rank has."""
        for region in regions:
            attention = next(iter(_attentions(region)), None)
            self._columns |= {node: self._columns_of(node, attention) for node in region}

    def rewrite(self, graph: Graph) -> Graph:
        moved: dict[Node, Node] = {}
        for node in graph.nodes:
            moved[node] = self._rewrite_node(node, tuple(moved[source] for source in node.inputs))
        output, width = moved[graph.output], graph.output.width
        if graph.output in self._columns:
            output = Node(ops.AllGather(width), (output,), width, picked=True)
        return Graph.ending_at(output)

    def _columns_of(self, node: Node, attention: ops.Attention | None) -> range:
        if attention is None:
            return _part(node.width, self._index, self._ranks)
        size = attention.head_size
        heads, kv_heads = self._heads(attention)
        own = heads if node.width == attention.heads * size else kv_heads
        return range(own.start * size, own.stop * size)

    def _heads(self, op: ops.Attention) -> tuple[range, range]:
        """This rank's heads, and the KV heads that they read, which other ranks may have too."""
        heads, group = _part(op.heads, self._index, self._ranks), op.heads // op.kv_heads
        return heads, range(heads[0] // group, heads[-1] // group + 1)

    def _rewrite_node(self, node: Node, inputs: tuple[Node, ...]) -> Node:
        op = node.op
        if (own := self._columns.get(node)) is not None:
            if isinstance(op, ops.Linear):
                op = ops.Linear(cut(op.weight, 0, own), op.bias and cut(op.bias, 0, own))
            elif isinstance(op, ops.Attention):
                heads, kv_heads = self._heads(op)
                op = replace(op, heads=len(heads), kv_heads=len(kv_heads))
            return Node(op, inputs, len(own), node.picked)

        if isinstance(op, ops.Linear) and node.inputs[0] in self._columns:
            weight = cut(op.weight, 1, self._columns[node.inputs[0]])
            op = ops.Linear(weight, op.bias if self._index == 0 else None)
        elif isinstance(op, ops.Embed) and op.by == "token":
            rows = _part(op.table.shape[0], self._index, self._ranks)  # Matches a tied LM head.
            op = ops.Embed(cut(op.table, 0, rows), op.by, op.offset - rows.start, partial=True)
        elif isinstance(op, ops.Experts):
            inner = _part(op.gate[0].shape[0], self._index, self._ranks)
            gate, up, down = (
                tuple(cut(weight, axis, inner) for weight in weights)
                for weights, axis in ((op.gate, 0), (op.up, 0), (op.down, 1))
            )
            op = replace(op, gate=gate, up=up, down=down)
        else:
            return replace(node, inputs=inputs)
        term = replace(node, op=op, inputs=inputs)
        return replace(node, op=ops.AllReduce(), inputs=(term,))
