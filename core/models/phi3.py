"""Phi-3, 3.5 and 4, whose checkpoints hold Q, K and V as one matrix, and gate and up as another."""

from __future__ import annotations

from typing import Any, ClassVar

from core.graph.functions import activate
from core.graph.nodes import Node
from core.models.base import dense
from core.models.blocks import fused, runs
from core.models.decoder import Decoder
from core.models.rotary import rope_parameters
from core.weights.checkpoint import Checkpoint


class Phi3(Decoder):
    partial_rotary: ClassVar[bool] = True

    @classmethod
    def translate(cls, config: dict[str, Any]) -> dict[str, Any]:
        rotary = rope_parameters(config)
        if isinstance(rotary, dict) and rotary["rope_type"] in ("su", "yarn"):  # Its early names.
            config = config | {"rope_scaling": rotary | {"rope_type": "longrope"}}
        return config

    def qkv(self, x: Node, w: Checkpoint) -> list[Node]:
        return fused(x, w / "qkv_proj", runs(*self.qkv_widths.values()))

    def mlp(self, x: Node, layer: Checkpoint, index: int) -> Node:
        w = layer / "mlp"
        gate, up = fused(
            x, w / "gate_up_proj", runs(self.intermediate_size, self.intermediate_size)
        )
        return dense(activate(gate, self.hidden_act) * up, w / "down_proj", x.width, bias=False)
