"""The ops by which the ranks of a sharded model exchange values."""

from __future__ import annotations

from dataclasses import dataclass

from core.graph.ops.base import Op


@dataclass(frozen=True)
class AllReduce(Op):
    """The sum over the ranks of this stage."""

    name = "all_reduce"
    row_wise = False


@dataclass(frozen=True)
class AllGather(Op):
    """Concatenate the columns of this stage's ranks, and drop the padding from `width` on."""

    width: int
    name = "all_gather"
    row_wise = False


@dataclass(frozen=True)
class Send(Op):
    """Send every token's row to `rank`. The last node of each stage but the last."""

    rank: int
    name = "send"
    row_wise = False


@dataclass(frozen=True)
class Receive(Op):
    """Receive what `rank` sends. The first node of each stage but the first."""

    rank: int
    name = "receive"
    row_wise = False
