"""Small pieces of a layer that several families share."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence

import numpy as np

from core.graph.functions import activate, causal_conv, linear, rms_norm
from core.graph.nodes import Node
from core.graph.ops import ActivationKind
from core.models.base import dense
from core.weights.checkpoint import Checkpoint
from core.weights.weight import Weight

GATED = "gate_proj", "up_proj", "down_proj"

Rows = Sequence[int]
MAX_ROWS = 1 << 21
"""Of a matrix whose rows are reordered. They are listed before its shape has been checked."""


def gated_mlp(
    x: Node,
    w: Checkpoint,
    inner: int,
    activation: ActivationKind,
    bias: bool = False,
    names: tuple[str, str, str] = GATED,
) -> Node:
    gate, up = (dense(x, w / name, inner, bias) for name in names[:2])
    return dense(activate(gate, activation) * up, w / names[2], x.width, bias)


def runs(*widths: int) -> list[range]:
    """Consecutive ranges of these lengths."""
    edges = itertools.accumulate(widths, initial=0)
    return [range(start, stop) for start, stop in itertools.pairwise(edges)]


def runs_by_head(heads: int, *widths: int) -> list[list[int]]:
    """The rows of each part of a matrix in which every head has parts of these widths in turn."""
    _check_rows(heads * sum(widths))
    starts = range(0, heads * sum(widths), sum(widths))
    return [[start + row for start in starts for row in run] for run in runs(*widths)]


def unpaired(rows: Rows, head_size: int) -> list[int]:
    """Reorders heads whose RoPE pairs are (2i, 2i + 1) into those of `Rope`, (i, i + n).

    A score is a sum over the head, so it stays the same if Q and K are reordered alike.
    """
    _check_rows(len(rows))
    heads = (rows[start : start + head_size] for start in range(0, len(rows), head_size))
    return [row for head in heads for row in (*head[::2], *head[1::2])]


def _check_rows(count: int) -> None:
    if count > MAX_ROWS:
        raise ValueError(
            f"config.json calls for a matrix of {count:,} rows, beyond the limit of {MAX_ROWS:,}; "
            "correct its counts and sizes of heads"
        )


def fused(x: Node, w: Checkpoint, parts: Collection[Rows], bias: bool = False) -> list[Node]:
    """A `torch.nn.Linear` that holds several projections: a value for each part of its rows."""
    outputs = sum(map(len, parts))
    weight, biases = w.weight(outputs, x.width), w.bias(outputs) if bias else None
    return [linear(x, weight.take(rows), biases and biases.take(rows)) for rows in parts]


def convolved(
    values: Sequence[Node], w: Checkpoint, taps: int, bias: bool, activation: ActivationKind | None
) -> list[Node]:
    """A depthwise `torch.nn.Conv1d` over these values side by side."""
    widths = [x.width for x in values]
    weight = w.tensor("weight", sum(widths), 1, taps)
    biases = w.bias(sum(widths)) if bias else None
    outputs = [
        causal_conv(x, weight.take(rows), biases and biases.take(rows), silu=activation == "silu")
        for x, rows in zip(values, runs(*widths), strict=True)
    ]
    if activation is None or activation == "silu":
        return outputs
    return [activate(x, activation) for x in outputs]


def unit_norm(x: Node, size: int, eps: float) -> Node:
    """An RMS norm of each run of `size` columns, with no weight."""
    return rms_norm(x, Weight.from_array("ones", np.ones(size)), eps, per_head=True)
