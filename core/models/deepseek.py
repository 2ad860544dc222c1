"""DeepSeek-V2 and V3, with latent attention, and GLM-4.5, which has only their experts."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

from pydantic import NonNegativeInt, PositiveInt, model_validator

from core.graph.functions import attention, experts, latent_attention, rms_norm
from core.graph.nodes import Node
from core.graph.ops import LatentAttention, Rope, RoutedExperts
from core.models.base import dense
from core.models.blocks import Rows, fused, gated_mlp, runs, runs_by_head, unpaired
from core.models.expert_weights import gated_experts
from core.models.grouped_router import GroupedRouter
from core.models.llama import Llama
from core.weights.checkpoint import Checkpoint

LATENT_EPS = 1e-6
"""The norms of the latents do not take `rms_norm_eps`."""


class DeepseekMoe(GroupedRouter, Llama):
    """After a few dense layers, many small routed experts beside shared ones."""

    first_k_dense_replace: NonNegativeInt
    moe_layer_freq: PositiveInt = 1
    moe_intermediate_size: PositiveInt
    n_shared_experts: NonNegativeInt

    optional_biases: ClassVar[tuple[str, ...]] = ("attention_bias",)

    def forward(self, w: Checkpoint) -> Node:
        layers = w.under("model") / "layers"
        for index in itertools.count(self.num_hidden_layers):
            if "eh_proj.weight" not in layers / index:  # It marks a layer of the MTP head.
                break
            layers.skip(str(index))
        return super().forward(w)

    def mlp(self, x: Node, layer: Checkpoint, index: int) -> Node:
        if index < self.first_k_dense_replace or index % self.moe_layer_freq:
            return super().mlp(x, layer, index)
        w, inner, activation = layer / "mlp", self.moe_intermediate_size, self.hidden_act
        weights = self.routing_weights(x, w / "gate")
        stacks = gated_experts(w / "experts", self.n_routed_experts, inner, x.width)
        routed = experts(x, weights, RoutedExperts(*stacks, self.chosen, activation))
        if shared := self.n_shared_experts * inner:
            return routed + gated_mlp(x, w / "shared_experts", shared, activation, self.mlp_bias)
        if "shared_experts.up_proj.weight" in w:  # transformers saves empty ones. Check that.
            gated_mlp(x, w / "shared_experts", 0, activation)
        return routed


class Glm4Moe(DeepseekMoe):
    use_qk_norm: bool

    partial_rotary = True

    def attend(self, x: Node, w: Checkpoint, index: int) -> Node:
        q, k, v = self.qkv(x, w)
        if self.use_qk_norm:
            q, k = self.head_norm(q, w / "q_norm"), self.head_norm(k, w / "k_norm")
        h = attention(*self.rotate(q, k, index), v, self.attention_op(index))
        return dense(h, w / "o_proj", x.width, bias=False)


class DeepseekV3(DeepseekMoe):
    q_lora_rank: PositiveInt | None
    kv_lora_rank: PositiveInt
    qk_nope_head_dim: PositiveInt
    qk_rope_head_dim: PositiveInt
    v_head_dim: PositiveInt
    rope_interleave: bool | None = True

    def attend(self, x: Node, w: Checkpoint, index: int) -> Node:
        heads, rank, bias = self.num_attention_heads, self.kv_lora_rank, self.attention_bias
        key_size, rope_size = self.qk_nope_head_dim, self.qk_rope_head_dim

        def split(h: Node, name: str, parts: Sequence[Rows], bias: bool) -> list[Node]:
            plain, rotary = parts
            rotary = unpaired(rotary, rope_size) if self.rope_interleave else rotary
            return fused(h, w / name, [plain, rotary], bias)

        h, name = x, "q_proj"
        if self.q_lora_rank:
            h, name = dense(x, w / "q_a_proj", self.q_lora_rank, bias), "q_b_proj"
            h = rms_norm(h, (w / "q_a_layernorm").weight(h.width), LATENT_EPS)
        q, q_rope = split(h, name, runs_by_head(heads, key_size, rope_size), bias=False)
        latent, k_rope = split(x, "kv_a_proj_with_mqa", runs(rank, rope_size), bias)
        latent = rms_norm(latent, (w / "kv_a_layernorm").weight(rank), LATENT_EPS)
        q_rope, k_rope = self.rotate(q_rope, k_rope, index)

        up = (w / "kv_b_proj").weight(heads * (key_size + self.v_head_dim), rank)
        key_up, value_up = map(up.take, runs_by_head(heads, key_size, self.v_head_dim))
        op = LatentAttention(heads, rope_size, self.attention_scale, key_up, value_up)
        return dense(latent_attention(q, q_rope, latent, k_rope, op), w / "o_proj", x.width, bias)

    def rope_op(self, index: int) -> Rope:
        return self.rope_parameters.op(self.qk_rope_head_dim)

    @property
    def attention_scale(self) -> float:
        """YaRN's `mscale_all_dim` sharpens whole scores, not only their part that has RoPE."""
        rotary = self.rope_parameters
        factor = 1 if rotary.rope_type == "default" else max(rotary.factor or 1, 1)
        sharpening = 1 + rotary.mscale_all_dim * math.log(factor) / 10
        return sharpening**2 / math.sqrt(self.qk_nope_head_dim + self.qk_rope_head_dim)


class DeepseekV2(DeepseekV3):
    scoring_func: Literal["softmax", "sigmoid"] = "softmax"

    optional_biases = ("attention_bias", "mlp_bias")

    @classmethod
    def translate(cls, config: dict[str, Any]) -> dict[str, Any]:
        return config | {"rope_interleave": True}

    @model_validator(mode="after")
    def _check_normalising(self) -> DeepseekV2:
        is_plain = self.routed_scaling_factor == 1 and self.num_experts_per_tok != 1
        if self.norm_topk_prob and self.topk_method != "noaux_tc" and not is_plain:
            raise ValueError(
                "DeepSeek's code, vLLM and transformers disagree on norm_topk_prob with a "
                "routed_scaling_factor or with one expert for a token"
            )
        return self
