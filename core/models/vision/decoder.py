"""Rewrites that let a text decoder take images. Each keeps its result where its inputs are zero."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from core.graph import ops
from core.graph.functions import apply, axial_rope, named_input, pick, replace_rows
from core.graph.nodes import Graph, Node
from core.weights.weight import Weight

FEATURES, IS_IMAGE, OFFSETS, AHEAD = "image_features", "is_image", "rope_offsets", "ahead"


def _rewritten(graph: Graph, change: Callable[[Node, Node], Node]) -> Graph:
    """`change` takes a node, and its copy that reads the rewritten inputs."""
    moved: dict[Node, Node] = {}
    for node in graph.nodes:
        moved[node] = change(node, replace(node, inputs=tuple(moved[x] for x in node.inputs)))
    return Graph.ending_at(moved[graph.output])


def embeddings(graph: Graph) -> Node:
    """The tokens' embeddings, after any scale, which an image's features do not get."""
    node = next(n for n in graph.body if isinstance(n.op, ops.Embed) and n.op.by == "token")
    user = graph.users[node][0]
    return user if isinstance(user.op, ops.Scale) else node


def with_features(graph: Graph) -> Graph:
    embedded = embeddings(graph)
    given = named_input(FEATURES, embedded.width), named_input(IS_IMAGE, 1)
    return _rewritten(graph, lambda old, new: replace_rows(new, *given) if old is embedded else new)


def with_deep_features(graph: Graph, labels: Sequence[str]) -> Graph:
    """DeepStack: add an input to the output of each of the first layers."""
    stream = [next(node for node in graph.body if isinstance(node.op, ops.ReplaceRows))]
    while later := [n for n in graph.users[stream[-1]] if isinstance(n.op, ops.Add | ops.Pick)]:
        stream.append(later[0])
    sums = [node for node in stream if isinstance(node.op, ops.Add)]  # Each layer has two.
    targets = dict(zip(sums[1::2], labels, strict=False))

    def change(old: Node, new: Node) -> Node:
        if old not in targets:
            return new
        features = named_input(targets[old], new.width)
        return new + (pick(features) if new.picked else features)

    return _rewritten(graph, change)


def axial_op(head_size: int, frequencies: ArrayLike, axes: ArrayLike, count: int) -> ops.AxialRope:
    """Pair i turns at `frequencies[i]` along the axis `axes[i]`, which is one of `count`."""
    table = np.where(np.arange(count)[:, None] == axes, frequencies, 0)
    return ops.AxialRope(head_size, count, Weight.from_array("axial_frequencies", table.ravel()))


def with_mrope(graph: Graph, axes: Callable[[int], list[int]]) -> Graph:
    """M-RoPE. `axes(n)` gives the axis of each of n pairs: time, row or column."""
    offsets = named_input(OFFSETS, 3, exact=True)

    @functools.cache
    def turn(op: ops.Rope) -> ops.AxialRope:
        return axial_op(op.head_size, op.frequencies, axes(len(op.frequencies)), 3)

    def change(old: Node, new: Node) -> Node:
        if not isinstance(new.op, ops.Rope):
            return new
        return replace(new, inputs=(axial_rope(new.inputs[0], offsets, turn(new.op)),))

    return _rewritten(graph, change)


def with_lookahead(graph: Graph) -> Graph:
    """Let the tokens of an image see its later ones."""
    ahead = named_input(AHEAD, 1, exact=True)

    def change(old: Node, new: Node) -> Node:
        if not isinstance(op := new.op, ops.Attention):
            return new
        wider = ops.LookaheadAttention(op.heads, op.kv_heads, op.head_size, op.scale, op.window)
        return apply(wider, *new.inputs, ahead)

    return _rewritten(graph, change)
