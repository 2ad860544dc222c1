"""Llama, and the architectures that differ from it only in a setting or a name."""

from __future__ import annotations

from core.loader.gguf.architectures.base import (
    HEAD_NORMS,
    LAYER,
    ROUTER,
    Architecture,
    Tensor,
    mlp,
)
from core.loader.gguf.metadata import Config
from core.weights.gguf_blocks import Shuffle
from core.weights.stored import Stored

MIXTRAL_EXPERTS = {
    "ffn_gate": "mlp.experts.{}.w1",
    "ffn_up": "mlp.experts.{}.w3",
    "ffn_down": "mlp.experts.{}.w2",
}


class _Paired(Architecture):
    """The converter interleaves the two halves of each head of Q and K, to make RoPE's pairs."""

    def restored(self, tensor: Tensor) -> Stored:
        if tensor.role not in ("attn_q", "attn_k"):
            return tensor.stored
        if self.keys.head_size % 2:
            raise self.misshapen(tensor)
        return self.unshuffled(tensor, Shuffle(2, self.keys.head_size // 2))


class Llama(_Paired):
    """Mistral and Mixtral go by this name too."""

    model_type = "llama"
    layer = LAYER | ROUTER
    experts = MIXTRAL_EXPERTS

    def settings(self) -> Config:
        keys = self.keys
        settings = super().settings() | {"sliding_window": keys.window or None}
        if keys.expert_count:
            return settings | {
                "model_type": "mixtral",
                "num_local_experts": keys.expert_count,
                "num_experts_per_tok": keys.expert_used_count,
            }
        return settings | {"model_type": "mistral"} if keys.window else settings


class SmolLm3(_Paired):
    model_type = "smollm3"


class Phi3(Architecture):
    model_type = "phi3"
    layer = LAYER | {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}

    def settings(self) -> Config:
        keys = self.keys
        return super().settings() | {
            "sliding_window": keys.window or None,
            "original_max_position_embeddings": keys.original_length or keys.context_length,
        }


class Qwen2(Architecture):
    model_type = "qwen2"


class Qwen3(Architecture):
    model_type = "qwen3"
    layer = LAYER | HEAD_NORMS


class Qwen3Moe(Architecture):
    model_type = "qwen3_moe"
    layer = LAYER | HEAD_NORMS | ROUTER
    experts = mlp("mlp.experts.{}")

    def settings(self) -> Config:
        keys = self.keys
        dense = [layer for layer in keys.layers if not self.has(layer, "ffn_gate_inp.weight")]
        sparse = min(set(keys.layers).difference(dense), default=0)
        return super().settings() | {
            "num_experts": keys.expert_count,
            "num_experts_per_tok": keys.expert_used_count,
            "moe_intermediate_size": self.expert_width(sparse),
            "norm_topk_prob": keys.expert_weights_norm,
            "mlp_only_layers": dense,
        }
