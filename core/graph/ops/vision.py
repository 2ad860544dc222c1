"""The ops of vision towers, and those by which a tower's output enters a decoder."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from core.graph.ops.base import ByColumn, Op
from core.weights.weight import Weight


@dataclass(frozen=True)
class AxialRope(Op):
    """RoPE of (x, coordinates), where `coordinates` has a column for each axis.

    In each head, the pair (i, i + n) turns by the float32 angle
    `sum(coordinates[a] * frequencies[a * n + i])` over the axes a. Dimensions from 2n on pass
    through, and a row whose coordinates are zeros is unchanged.

    A tower gives it each patch's row and column. Rotations add up, so M-RoPE is this op, on each
    token's offsets from its position, and then `Rope`.
    """

    head_size: int
    axes: int
    frequencies: Weight
    """[axes * n]."""
    name = "axial_rope"
    row_wise = False

    @property
    def split(self) -> ByColumn:
        return ByColumn(self.head_size, whole_inputs=1)


@dataclass(frozen=True)
class ReplaceRows(Op):
    """Of (x, new, flag): the row of `new` where the one column of `flag` is not 0, else of `x`."""

    name = "replace_rows"


@dataclass(frozen=True)
class PickGroups(Op):
    """Like `Pick`, but each r of `StepPlan.rows` stands for the `count` rows from r on.

    They come side by side or, with `mean`, as their mean in float32. A group that would reach
    beyond the step's rows is padding, and may give any finite values.
    """

    count: int
    mean: bool = False
    row_wise = False

    @property
    def name(self) -> Literal["pick_joined", "pick_mean"]:
        return "pick_mean" if self.mean else "pick_joined"


@dataclass(frozen=True)
class Concat(Op):
    """The columns of its first input, and then those of its second."""

    name = "concat"
