"""SmolLM3, some of whose layers have no RoPE."""

from __future__ import annotations

from core.graph.ops import Rope
from core.models.decoder import Decoder


class SmolLm3(Decoder):
    no_rope_layers: tuple[bool, ...]
    """Despite the name, true for the layers that do have rope."""

    optional_biases = ("attention_bias", "mlp_bias")
    per_layer = ("layer_types", "no_rope_layers")

    def rope_op(self, index: int) -> Rope | None:
        return super().rope_op(index) if self.no_rope_layers[index] else None
