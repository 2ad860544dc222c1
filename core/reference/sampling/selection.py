"""The largest few values of each row, without a sort, which not every compiler takes."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

NARROW, WIDE = 4, 64
"""The sizes of a group. A wide one fills a vector unit, and so serves for the longest rows."""


def places(count: int, beside: Tensor) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device=beside.device)


def count_of(chosen: Tensor) -> Tensor:
    """How many are true in the last dimension, in float32, as some devices sum integers."""
    return chosen.float().sum(-1)


def first_largest(x: Tensor) -> Tensor:
    """The argmax as [rows, 1], with ties to the lowest index, which a device's does not promise."""
    others = x != x.amax(-1, keepdim=True)
    return places(x.shape[1], x).expand_as(x).masked_fill(others, x.shape[1]).amin(-1, keepdim=True)


def take(groups: Tensor, chosen: Tensor) -> Tensor:
    """Each row's `chosen` groups, end to end. `torch.gather` would give XLA unsigned integers."""
    rows, count, size = groups.shape
    flat = (chosen + places(rows, chosen)[:, None] * count).reshape(-1)
    return groups.reshape(-1, size).index_select(0, flat).reshape(rows, -1)


def largest(x: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The `count` largest values and their indices, by rising index. The lower index wins a tie.

    They lie in the `count` groups with the largest maxima. So one pass over `x`, which must have
    no NaN, leaves two far smaller problems.
    """
    rows, width = x.shape
    if width <= NARROW * count:
        return _largest_by_pairs(x, count)
    size = WIDE if width > NARROW * WIDE * count else NARROW
    groups = functional.pad(x, (0, -width % size), value=-math.inf).reshape(rows, -1, size)
    best = largest(groups.amax(-1), count)[1]
    values, within = largest(take(groups, best), count)
    indices = best[:, :, None] * size + places(size, x)
    return values, take(indices.reshape(rows, -1, 1), within)


def _largest_by_pairs(x: Tensor, count: int) -> tuple[Tensor, Tensor]:
    index, own, other = places(x.shape[1], x), x[:, :, None], x[:, None, :]
    earlier = index[None, :] < index[:, None]
    kept = count_of(torch.where(earlier, other >= own, other > own)) < count
    slots = count_of(kept[:, None, :] & earlier).masked_fill(~kept, -1)
    elsewhere = slots[:, None, :] != places(count, x).float()[:, None]
    chosen = index.expand_as(elsewhere).masked_fill(elsewhere, 0).amax(-1)
    return take(x[:, :, None], chosen), chosen
