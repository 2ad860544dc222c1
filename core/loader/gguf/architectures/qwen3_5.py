"""Qwen3.5, dense or with experts, in which most layers are gated delta nets."""

from __future__ import annotations

import numpy as np
from pydantic import Field, PositiveInt

from core.loader.gguf.architectures.base import (
    ATTENTION,
    HEAD_NORMS,
    POST_NORM,
    ROUTER,
    Architecture,
    Tensor,
    layer_types,
    mlp,
)
from core.loader.gguf.metadata import Config, Hyperparameters, Many, key
from core.loader.gguf.views import floats, less_one, unsqueezed
from core.weights.gguf_blocks import Shuffle
from core.weights.stored import Stored

DELTA_NET = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
MIXERS = ATTENTION | HEAD_NORMS | DELTA_NET | POST_NORM
PARAMETERS = {"ssm_a": "linear_attn.A_log", "ssm_dt.bias": "linear_attn.dt_bias"}
SHARED_EXPERT = {f"{role}_shexp": name for role, name in mlp("mlp.shared_expert").items()} | {
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate"
}


class Qwen35Keys(Hyperparameters):
    """`rope.dimension_sections` is not needed: for text, all sections have the same position."""

    taps: PositiveInt = Field(alias="ssm.conv_kernel")
    key_heads: PositiveInt = Field(alias="ssm.group_count")
    key_size: PositiveInt = Field(alias="ssm.state_size")
    value_heads: PositiveInt = Field(alias="ssm.time_step_rank")
    value_width: PositiveInt = Field(alias="ssm.inner_size")
    recurrent_layers: Many[bool] | None = key("attention.recurrent_layers")
    full_attention_interval: PositiveInt = 4

    def is_recurrent(self, layer: int) -> bool:
        if self.recurrent_layers is None:
            return (layer + 1) % self.full_attention_interval != 0
        return self.recurrent_layers[layer]


class Qwen35(Architecture):
    model_type = "qwen3_5_text"
    schema = Qwen35Keys
    keys: Qwen35Keys
    layer = MIXERS | mlp("mlp")
    parameters = PARAMETERS

    def settings(self) -> Config:
        keys = self.keys
        recurrent = [keys.is_recurrent(layer) for layer in keys.layers]
        attending = min((layer for layer in keys.layers if not recurrent[layer]), default=0)
        return (self.sizes(attending) | {"partial_rotary_factor": 1.0} | self.rope()) | {
            "layer_types": layer_types(recurrent, "linear_attention"),
            "linear_conv_kernel_dim": keys.taps,
            "linear_num_key_heads": keys.key_heads,
            "linear_key_head_dim": keys.key_size,
            "linear_num_value_heads": keys.value_heads,
            "linear_value_head_dim": keys.value_width // keys.value_heads,
        }

    def splits_qkv(self, layer: int) -> bool:
        return layer in self.keys.layers and not self.keys.is_recurrent(layer)

    def qkv_rows(self, layer: int) -> tuple[int, int]:
        q, kv = super().qkv_rows(layer)
        return 2 * q, kv  # Each query has its output's gate beside it.

    def restored(self, tensor: Tensor) -> Stored:
        stored = self._by_key_head(tensor)
        match tensor.role:
            case "ssm_a":  # It holds -exp(A_log).
                if not ((rates := -floats(stored)) >= 0).all():
                    raise self.unsupported(f"a state that grows, in {tensor.name}")
                with np.errstate(divide="ignore"):
                    return Stored.from_array(np.log(rates))
            case "ssm_conv1d":
                return unsqueezed(stored)
            case "ffn_gate_inp_shexp" if len(stored.shape) == 1:
                return unsqueezed(stored)
            case role if role.endswith("norm") and role != "ssm_norm":
                return less_one(stored)
        return stored

    def _by_key_head(self, tensor: Tensor) -> Stored:
        """Put the value heads of each key head side by side. The file has all the firsts first."""
        keys = self.keys
        size, keyed = keys.value_width // keys.value_heads, 2 * keys.key_heads * keys.key_size
        layouts = {  # The axis, the length of a head on it, and where the value heads start.
            **dict.fromkeys(["attn_qkv", "ssm_conv1d"], (0, size, keyed)),
            **dict.fromkeys(["ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"], (0, 1, 0)),
            "attn_gate": (0, size, 0),
            "ssm_out": (1, size, 0),
        }
        if keys.value_heads == keys.key_heads or tensor.role not in layouts:
            return tensor.stored
        axis, run, start = layouts[tensor.role]
        shuffle = Shuffle(keys.key_heads, keys.value_heads // keys.key_heads, run, start)
        return self.unshuffled(tensor, shuffle, axis)


class Qwen35Moe(Qwen35):
    model_type = "qwen3_5_moe_text"
    layer = MIXERS | ROUTER | SHARED_EXPERT
    experts = mlp("mlp.experts.{}")

    def settings(self) -> Config:
        if not self.keys.expert_weights_norm:
            raise self.unsupported("expert_weights_norm turned off")
        return super().settings() | {
            "num_experts": self.keys.expert_count,
            "num_experts_per_tok": self.keys.expert_used_count,
            "moe_intermediate_size": self.expert_width(),
            "shared_expert_intermediate_size": self.rows_of("blk.0.ffn_up_shexp.weight"),
        }
