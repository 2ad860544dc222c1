"""Gemma 3: a norm on each head of Q and K, and a separate RoPE for the sliding-window layers."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from pydantic import PositiveInt

from core.graph.functions import rms_norm
from core.graph.nodes import Graph, Node
from core.graph.ops import Rope
from core.models.gemma2 import Gemma2
from core.models.rotary import Rotary, rope_parameters
from core.weights.checkpoint import Checkpoint

VISION = ("vision_tower.", "multi_modal_projector.")


class Gemma3(Gemma2):
    local_rope_parameters: Rotary
    sliding_window_pattern: PositiveInt = 6

    @classmethod
    def translate(cls, config: dict[str, Any]) -> dict[str, Any]:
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

    def head_norm(self, x: Node, w: Checkpoint) -> Node:
        return rms_norm(x, w.weight(self.head_size), self.rms_norm_eps, offset=1.0, per_head=True)

    def rope_op(self, index: int) -> Rope:
        rotary = self.local_rope_parameters if self.slides(index) else self.rope_parameters
        return rotary.op(self.head_size)

    def slides_by_default(self, index: int) -> bool:
        return (index + 1) % self.sliding_window_pattern != 0


class Gemma3WithVision(Gemma3):
    """The text part of a checkpoint that also reads images."""

    @classmethod
    def translate(cls, config: dict[str, Any]) -> dict[str, Any]:
        keys = "tie_word_embeddings", "max_model_len"
        outer = {key: config[key] for key in keys if config.get(key) is not None}
        uncapped = {"final_logit_softcapping": None}  # Only the text-only model has this cap.
        return super().translate(config["text_config"] | outer | uncapped)

    def trace(self, checkpoint: Checkpoint) -> Graph:
        tensors = checkpoint.tensors.items()
        text = {key: t for key, t in tensors if not key.removeprefix("model.").startswith(VISION)}
        return super().trace(replace(checkpoint, tensors=text))

    def locate(self, w: Checkpoint) -> tuple[Checkpoint, Checkpoint]:
        """Published checkpoints have `language_model.model`, and some `model.language_model`."""
        text = w.under("model") / "language_model"
        return text.under("model"), (w if "lm_head.weight" in w else text) / "lm_head"
