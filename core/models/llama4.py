"""Llama 4: chunked attention with RoPE, full attention without it, and experts."""

from __future__ import annotations

from typing import Literal

from pydantic import NonNegativeInt, PositiveInt, model_validator

from core.graph.functions import attention, experts, route, scale_by_position
from core.graph.nodes import Node
from core.graph.ops import ChunkedAttention, GroupedQuery, Route, RoutedExperts
from core.models.base import dense
from core.models.blocks import fused, gated_mlp, unit_norm, unpaired
from core.models.expert_weights import gated_experts
from core.models.llama import Llama
from core.weights.checkpoint import Checkpoint


class Llama4(Llama):
    layer_types: tuple[Literal["chunked_attention", "full_attention"], ...]
    attention_chunk_size: PositiveInt | None
    no_rope_layers: tuple[bool, ...]
    """Despite the name, true for the layers that do have rope."""
    use_qk_norm: bool
    attn_temperature_tuning: bool
    floor_scale: PositiveInt
    attn_scale: float
    moe_layers: tuple[int, ...]
    num_local_experts: NonNegativeInt
    num_experts_per_tok: NonNegativeInt
    intermediate_size_mlp: PositiveInt
    """Of the dense layers. `intermediate_size` is that of an expert."""

    optional_biases = ("attention_bias",)
    per_layer = ("layer_types", "no_rope_layers")

    @model_validator(mode="after")
    def _check_layers(self) -> Llama4:
        if "chunked_attention" in self.layer_types and not self.attention_chunk_size:
            raise ValueError("some layers are chunked, so attention_chunk_size must be set")
        if self.moe_layers and not (self.num_local_experts and self.num_experts_per_tok):
            raise ValueError("moe_layers need num_local_experts and num_experts_per_tok")
        return self

    def attend(self, x: Node, w: Checkpoint, index: int) -> Node:
        size, bias, widths = self.head_size, self.attention_bias, self.qkv_widths
        (q,), (k,) = (
            fused(x, w / name, [unpaired(range(widths[name]), size)], bias)
            for name in ("q_proj", "k_proj")
        )
        v = dense(x, w / "v_proj", k.width, bias)
        if self.no_rope_layers[index]:
            q, k = self.rotate(q, k, index)
            if self.use_qk_norm:
                q, k = (unit_norm(h, size, self.rms_norm_eps) for h in (q, k))
        elif self.attn_temperature_tuning:
            q = scale_by_position(q, self.floor_scale, self.attn_scale, offset=1)
        op: GroupedQuery = self.attention_op(index)
        if self.layer_types[index] == "chunked_attention" and self.attention_chunk_size:
            op = ChunkedAttention(op.heads, op.kv_heads, size, op.scale, self.attention_chunk_size)
        return dense(attention(q, k, v, op), w / "o_proj", x.width, bias)

    def mlp(self, x: Node, layer: Checkpoint, index: int) -> Node:
        w, inner, activation = layer / "feed_forward", self.intermediate_size, self.hidden_act
        if index not in self.moe_layers:
            return gated_mlp(x, w, self.intermediate_size_mlp, activation)
        count, chosen = self.num_local_experts, self.num_experts_per_tok
        weights = route(dense(x, w / "router", count, bias=False), Route("sigmoid", chosen, False))
        stacks = gated_experts(w / "experts", count, inner, x.width)
        routed = experts(x, weights, RoutedExperts(*stacks, chosen, activation, weighs_input=True))
        return routed + gated_mlp(x, w / "shared_expert", inner, activation)
