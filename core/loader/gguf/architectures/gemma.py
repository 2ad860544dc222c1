"""Gemma 2, 3 and 4."""

from __future__ import annotations

from typing import ClassVar, Literal

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt

from core.loader.gguf.architectures.base import (
    HEAD_NORMS,
    LAYER,
    POST_NORM,
    TOP_LEVEL,
    Architecture,
    Tensor,
    layer_types,
    mlp,
)
from core.loader.gguf.metadata import Config, Hyperparameters, key
from core.loader.gguf.rope import read_vector, rotary_share
from core.loader.gguf.views import less_one, rows
from core.weights.stored import Stored

SANDWICH = (LAYER | POST_NORM) | {
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
PER_LAYER_TABLES = {
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
}
PER_LAYER_INPUT = {
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
EXPERT_BRANCH = {
    "ffn_gate_inp": "router.proj",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
}
SCALES = {
    "layer_output_scale.weight": "layer_scalar",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
}
STILL = 1e29
"""The converter stops a pair from turning by dividing its frequency by more than this."""


class _Gemma(Architecture):
    def completed(self, tensors: dict[str, Stored]) -> dict[str, Stored]:
        """The converter may cut the embedding's padding off, but never the head's."""
        table, head = tensors.get("embed_tokens.weight"), tensors.get("lm_head.weight")
        if table and head:
            tensors["lm_head.weight"] = rows(head, 0, min(table.shape[0], head.shape[0]))
        return tensors


class _OlderGemma(_Gemma):
    layers_of_27b: ClassVar[int]
    period: ClassVar[int]

    def settings(self) -> Config:
        keys = self.keys
        is_27b = keys.block_count == self.layers_of_27b
        scalar = keys.embedding_length // keys.heads if is_27b else keys.head_size
        return super().settings() | {
            "query_pre_attn_scalar": scalar,
            "final_logit_softcapping": keys.final_logit_softcapping or None,
            "layer_types": layer_types(keys.sliding(self.period), "sliding_attention"),
            **({"sliding_window": keys.window} if keys.window else {}),
        }

    def restored(self, tensor: Tensor) -> Stored:
        return less_one(tensor.stored) if tensor.role.endswith("norm") else tensor.stored


class Gemma2(_OlderGemma):
    model_type = "gemma2"
    layer = SANDWICH
    layers_of_27b, period = 46, 2

    def settings(self) -> Config:
        cap = self.keys.attn_logit_softcapping or None
        return super().settings() | {"attn_logit_softcapping": cap}


class Gemma3(_OlderGemma):
    model_type = "gemma3_text"
    layer = SANDWICH | HEAD_NORMS
    layers_of_27b, period = 62, 6

    def settings(self) -> Config:
        settings = super().settings() | {"rope_local_base_freq": self.keys.local_rope_theta}
        if not self.keys.window:
            settings["layer_types"] = ["full_attention"] * len(self.keys.layers)
        return settings


class Gemma4Keys(Hyperparameters):
    """The plain keys for heads are those of the layers with full attention."""

    window: PositiveInt = Field(alias="attention.sliding_window")
    local_head_size: PositiveInt = Field(alias="attention.key_length_swa")
    local_rope_dimensions: PositiveInt | None = key("rope.dimension_count_swa")
    shared_kv_layers: NonNegativeInt = key("attention.shared_kv_layers", 0)
    per_layer_width: NonNegativeInt = key("embedding_length_per_layer_input", 0)
    attn_logit_softcapping: None = None
    expert_weights_norm: Literal[True] = True
    scaling: Literal["none", "linear"] = key("rope.scaling.type", "linear")
    factor: None = key("rope.scaling.factor")
    older_factor: None = key("rope.scale_linear")
    attn_factor: None = key("rope.scaling.attn_factor")


class Gemma4(_Gemma):
    """Its norms have no 1 added, unlike those of the earlier Gemmas."""

    model_type = "gemma4_text"
    schema = Gemma4Keys
    keys: Gemma4Keys
    top_level = TOP_LEVEL | PER_LAYER_TABLES
    layer = SANDWICH | HEAD_NORMS | PER_LAYER_INPUT | EXPERT_BRANCH
    experts = mlp("experts.{}")
    parameters = SCALES

    def settings(self) -> Config:
        keys, slides = self.keys, self.keys.sliding(period=6)
        if slides[-1]:  # transformers would give it full attention regardless.
            raise self.unsupported("a window in its last layer")
        local, full = slides.index(True) if any(slides) else 0, slides.index(False)
        settings = self.sizes(local) | {
            "intermediate_size": keys.mlp_width_at(0),
            "use_double_wide_mlp": keys.mlp_width_at(keys.layers[-1]) != keys.mlp_width_at(0),
            "head_dim": keys.local_head_size,
            "global_head_dim": keys.head_size,
            "num_global_key_value_heads": keys.kv_heads_at(full),
            "attention_k_eq_v": not any(self.has(full, f"attn_{x}.weight") for x in ("v", "qkv")),
            "num_kv_shared_layers": keys.shared_kv_layers,
            "sliding_window": keys.window,
            "layer_types": layer_types(slides, "sliding_attention"),
            "rope_parameters": self._ropes(),
            "final_logit_softcapping": keys.final_logit_softcapping or None,
            "hidden_size_per_layer_input": keys.per_layer_width,
        }
        if keys.per_layer_width:
            settings["vocab_size_per_layer_input"] = self.rows_of("per_layer_token_embd.weight")
        if keys.expert_count:
            settings |= {
                "enable_moe_block": True,
                "num_experts": keys.expert_count,
                "top_k_experts": keys.expert_used_count,
                "moe_intermediate_size": self.expert_width(),
            }
        return settings

    def _ropes(self) -> Config:
        """With full attention only the first pairs turn, which the file says by their divisors."""
        keys = self.keys
        if keys.rope_dimensions not in (None, keys.head_size):
            raise self.unsupported("a rope.dimension_count that is not its head size")
        if keys.local_rope_dimensions not in (None, keys.local_head_size):
            raise self.unsupported("a rope.dimension_count_swa that is not its head size")
        if "rope_freqs.weight" not in self.file.tensors:
            raise ValueError(f"{self.file.path} has no rope_freqs.weight; download it again")
        divisors = read_vector(self.file, "rope_freqs.weight")
        turning = int((divisors == 1).sum())
        if 2 * len(divisors) != keys.head_size or not (divisors[turning:] > STILL).all():
            raise self.unsupported("rope_freqs that are not those of proportional rope")
        return {
            "sliding_attention": {"rope_type": "default", "rope_theta": keys.local_rope_theta},
            "full_attention": {
                "rope_type": "proportional",
                "rope_theta": keys.rope_theta,
                "partial_rotary_factor": rotary_share(2 * turning, keys.head_size),
            },
        }

    def qkv_rows(self, layer: int) -> tuple[int, int]:
        keys = self.keys
        size = keys.local_head_size if keys.sliding(period=6)[layer] else keys.head_size
        return keys.heads * size, keys.kv_heads_at(layer) * size

    def skips(self, tensor: Tensor) -> bool:
        """Published files keep the K and V weights of layers that read another layer's cache."""
        keys = self.keys
        shares = tensor.layer in keys.layers[len(keys.layers) - keys.shared_kv_layers :]
        unused = shares and tensor.role in ("attn_k", "attn_v", "attn_k_norm")
        return unused or super().skips(tensor)

    def completed(self, tensors: dict[str, Stored]) -> dict[str, Stored]:
        one = Stored.from_array(np.ones(1))  # llama.cpp takes the scale as optional.
        scalars = {f"layers.{layer}.layer_scalar": one for layer in self.keys.layers}
        return scalars | super().completed(tensors)
