"""LFM2, whose layers without key and value heads are short convolutions."""

from __future__ import annotations

from typing import Literal

from pydantic import Field, PositiveInt

from core.loader.gguf.architectures.base import (
    ATTENTION,
    TOP_LEVEL,
    Architecture,
    Tensor,
    layer_types,
)
from core.loader.gguf.metadata import Config, Hyperparameters, key
from core.loader.gguf.views import unsqueezed
from core.weights.stored import Stored

LAYER = ATTENTION | {
    "attn_norm": "operator_norm",
    "attn_output": "self_attn.out_proj",
    "attn_q_norm": "self_attn.q_layernorm",
    "attn_k_norm": "self_attn.k_layernorm",
    "shortconv.in_proj": "conv.in_proj",
    "shortconv.conv": "conv.conv",
    "shortconv.out_proj": "conv.out_proj",
    "ffn_norm": "ffn_norm",
    "ffn_gate": "feed_forward.w1",
    "ffn_up": "feed_forward.w3",
    "ffn_down": "feed_forward.w2",
}


class Lfm2Keys(Hyperparameters):
    taps: PositiveInt = Field(alias="shortconv.l_cache")
    window: Literal[0] = key("attention.sliding_window", 0)


class Lfm2(Architecture):
    model_type = "lfm2"
    schema = Lfm2Keys
    keys: Lfm2Keys
    top_level = TOP_LEVEL | {"token_embd_norm": "embedding_norm"}
    layer = LAYER

    def settings(self) -> Config:
        keys, heads = self.keys, self.keys.kv_heads
        convolves = [isinstance(heads, list) and not heads[layer] for layer in keys.layers]
        attending = min((layer for layer in keys.layers if not convolves[layer]), default=0)
        return (self.sizes(attending) | self.rope()) | {
            "layer_types": layer_types(convolves, "conv"),
            "norm_eps": keys.rms_epsilon,
            "conv_L_cache": keys.taps,
            "conv_bias": any(self.has(layer, "shortconv.conv.bias") for layer in keys.layers),
            "block_auto_adjust_ff_dim": False,  # The file has the width after adjustment.
        }

    def restored(self, tensor: Tensor) -> Stored:
        is_kernel = (tensor.role, tensor.suffix) == ("shortconv.conv", ".weight")
        return unsqueezed(tensor.stored) if is_kernel else tensor.stored
