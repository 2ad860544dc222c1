"""The references of the ops that images need, other than attention."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from core.plugin import AxialRope, Concat, PickGroups, ReplaceRows
from core.reference.ops import rotated


def axial_rope(op: AxialRope, x: Tensor, coordinates: Tensor, frequencies: Tensor) -> Tensor:
    # Not a matmul, which some devices compute in less than float32.
    angles = (coordinates.float()[..., None] * frequencies.reshape(op.axes, -1)).sum(1)
    cos, sin = by_series(angles) if x.device.type == "xla" else (angles.cos(), angles.sin())
    return rotated(x, op.head_size, cos, sin)


def by_series(angles: Tensor) -> tuple[Tensor, Tensor]:
    """Cosines and sines, which some XLA compilers lack, from the series of half of each angle."""
    turns = torch.floor(angles * (1 / math.tau) + 0.5)
    # The first product is exact, so taking whole turns away loses nothing.
    half = (angles - turns * 6.28125 - turns * (math.tau - 6.28125)) * 0.5
    square, cos, sin = half * half, torch.ones_like(half), torch.ones_like(half)
    for n in range(12, 0, -2):
        cos = 1 - cos * square * (1 / (n * (n - 1)))
        sin = 1 - sin * square * (1 / (n * (n + 1)))
    sin = sin * half
    return 1 - 2 * sin * sin, 2 * sin * cos


def replace_rows(op: ReplaceRows, x: Tensor, new: Tensor, flag: Tensor) -> Tensor:
    return torch.where(flag != 0, new, x)


def pick_joined(op: PickGroups, x: Tensor, rows: Tensor) -> Tensor:
    return _groups(op, x, rows).flatten(1)


def pick_mean(op: PickGroups, x: Tensor, rows: Tensor) -> Tensor:
    return _groups(op, x, rows).float().mean(1).to(x.dtype)


def concat(op: Concat, a: Tensor, b: Tensor) -> Tensor:
    return torch.cat([a, b], 1)


def _groups(op: PickGroups, x: Tensor, rows: Tensor) -> Tensor:
    members = rows[:, None] + torch.arange(op.count, dtype=rows.dtype, device=rows.device)
    members = members.clamp(max=x.shape[0] - 1).reshape(-1)
    return x.index_select(0, members).reshape(rows.shape[0], op.count, x.shape[1])
