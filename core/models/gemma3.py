"""Gemma 3: a norm on each head of Q and K, and a separate RoPE for the sliding-window layers."""

from __future__ import annotations

from typing import Any

from pydantic import PositiveInt

from core.graph.nodes import Node
from core.graph.ops import Rope
from core.models.gemma2 import Gemma2
from core.models.rotary import Rotary, rope_parameters
from core.weights.checkpoint import Checkpoint


class Gemma3(Gemma2):
    local_rope_parameters: Rotary
    sliding_window_pattern: PositiveInt = 6

    @classmethod
    def translate(cls, config: dict[str, Any]) -> dict[str, Any]:
        if config.get("model_type") == "gemma3":  # Only the text-only model has this cap.
            config = config | {"final_logit_softcapping": None}
        by_layer = config.get("rope_parameters") or {}
        local = config | {
            "rope_parameters": by_layer.get("sliding_attention"),
            "rope_theta": config.get("rope_local_base_freq"),
            "rope_scaling": config.get("rope_local_scaling"),
        }
        return config | {
            "rope_parameters": by_layer.get("full_attention"),
            "local_rope_parameters": rope_parameters(local),
            "attn_logit_softcapping": None,  # A key of its config that Gemma 3 does not use.
        }

    @property
    def context_length(self) -> int:
        """Gemma 3's `max_position_embeddings` already includes linear scaling."""
        return min(super().context_length, self.local_rope_parameters.context_length)

    def qkv(self, x: Node, w: Checkpoint) -> list[Node]:
        q, k, v = super().qkv(x, w)
        return [self.head_norm(q, w / "q_norm"), self.head_norm(k, w / "k_norm"), v]

    def rope_op(self, index: int) -> Rope:
        rotary = self.local_rope_parameters if self.slides(index) else self.rope_parameters
        return rotary.op(self.head_size)

    def slides_by_default(self, index: int) -> bool:
        return (index + 1) % self.sliding_window_pattern != 0
