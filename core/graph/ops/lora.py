"""Low-rank adapters (LoRA), of which each row of a step may use another."""

from __future__ import annotations

from dataclasses import dataclass

from core.graph.ops.base import Op
from core.weights.weight import Weight

ADAPTER = "adapter"
"""The label of the `Input` that gives each token's slot, counted from 1. With 0 it has none."""


@dataclass(frozen=True)
class Lora(Op):
    """`y + up[slot - 1] @ (down[slot - 1] @ x)` of (y, x, slot), and y itself where slot is 0."""

    down: tuple[Weight, ...]
    """For each slot, [rank, inputs]. An adapter of a lower rank is padded with zeros."""
    up: tuple[Weight, ...]
    """For each slot, [outputs, rank], times the adapter's scale."""
    name = "lora"
