"""Phi-3, 3.5 and 4, whose checkpoints hold Q, K and V as one matrix, and gate and up as another."""

from __future__ import annotations

import itertools
from collections.abc import Collection
from typing import Any, ClassVar

from core.graph.functions import activate, linear
from core.graph.nodes import Node
from core.models.base import dense
from core.models.decoder import Decoder
from core.models.rotary import rope_parameters
from core.weights.checkpoint import Checkpoint


def fused(x: Node, w: Checkpoint, widths: Collection[int]) -> list[Node]:
    weight = w.weight(sum(widths), x.width)
    edges = itertools.accumulate(widths, initial=0)
    return [linear(x, weight.rows(start, stop)) for start, stop in itertools.pairwise(edges)]


class Phi3(Decoder):
    partial_rotary: ClassVar[bool] = True

    @classmethod
    def translate(cls, config: dict[str, Any]) -> dict[str, Any]:
        rotary = rope_parameters(config)
        if isinstance(rotary, dict) and rotary["rope_type"] in ("su", "yarn"):  # Its early names.
            config = config | {"rope_scaling": rotary | {"rope_type": "longrope"}}
        return config

    def qkv(self, x: Node, w: Checkpoint) -> list[Node]:
        return fused(x, w / "qkv_proj", self.qkv_widths.values())

    def mlp(self, x: Node, layer: Checkpoint, index: int) -> Node:
        w = layer / "mlp"
        gate, up = fused(x, w / "gate_up_proj", [self.intermediate_size] * 2)
        return dense(activate(gate, self.hidden_act) * up, w / "down_proj", x.width, bias=False)
