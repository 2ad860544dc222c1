"""Mistral, and Ministral 3, whose queries grow with their position."""

from __future__ import annotations

from typing import Any

from core.graph.functions import scale_by_position
from core.graph.nodes import Node
from core.models.decoder import Decoder
from core.models.rotary import rope_parameters


class Mistral(Decoder):
    """Has a sliding window in every layer, or in those that `layer_types` names."""


class Ministral3(Mistral):
    llama_4_scaling_beta: float = 0.0

    @classmethod
    def translate(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Its config keeps the strength of that growth among the settings of RoPE."""
        if not isinstance(rotary := rope_parameters(config), dict):
            return config
        beta = {"llama_4_scaling_beta": rotary.pop("llama_4_scaling_beta", 0.0)}
        return config | beta | {"rope_parameters": rotary, "rope_scaling": None}

    def rotate(self, q: Node, k: Node, index: int) -> tuple[Node, Node]:
        q, k = super().rotate(q, k, index)
        if beta := self.llama_4_scaling_beta:
            q = scale_by_position(q, self.rope_parameters.original_max_position_embeddings, beta)
        return q, k
