"""Qwen3.5 and Qwen3-Next: gated delta nets, with gated attention in every few layers."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

from pydantic import NonNegativeInt, PositiveInt

from core.graph.functions import activate, attention, experts, gated_delta, rms_norm, sigmoid
from core.graph.nodes import Node
from core.graph.ops import GatedDelta, RoutedExperts
from core.models.base import dense
from core.models.blocks import GATED, convolved, fused, runs, runs_by_head
from core.models.expert_weights import gated_experts
from core.models.llama import Llama
from core.models.moe import softmax_moe
from core.weights.checkpoint import Checkpoint


class Qwen35(Llama):
    layer_types: tuple[Literal["linear_attention", "full_attention"], ...]
    linear_num_key_heads: PositiveInt
    linear_num_value_heads: PositiveInt
    linear_key_head_dim: PositiveInt
    linear_value_head_dim: PositiveInt
    linear_conv_kernel_dim: PositiveInt

    partial_rotary = True
    optional_biases = ("attention_bias",)
    norm_offset = 1.0
    per_layer = ("layer_types",)
    assumed: ClassVar[dict[str, tuple[Any, ...]]] = {
        "attn_output_gate": (True,),
        "output_gate_type": ("silu", "swish"),
        "use_sliding_window": (False,),
    }

    def block(self, x: Node, layer: Checkpoint, index: int) -> Node:
        h = self.norm(x, layer / "input_layernorm")
        if self.layer_types[index] == "linear_attention":
            x = x + self.delta_net(h, layer / "linear_attn")
        else:
            x = x + self.attend(h, layer / "self_attn", index)
        return x + self.mlp(self.norm(x, layer / "post_attention_layernorm"), layer, index)

    def attend(self, x: Node, w: Checkpoint, index: int) -> Node:
        size, bias = self.head_size, self.attention_bias
        q, gate = fused(x, w / "q_proj", runs_by_head(self.num_attention_heads, size, size), bias)
        k, v = (dense(x, w / name, self.qkv_widths[name], bias) for name in ("k_proj", "v_proj"))
        q, k = self.rotate(self.head_norm(q, w / "q_norm"), self.head_norm(k, w / "k_norm"), index)
        h = attention(q, k, v, self.attention_op(index)) * sigmoid(gate)
        return dense(h, w / "o_proj", x.width, bias)

    def delta_net(self, x: Node, w: Checkpoint) -> Node:
        heads, size = self.linear_num_value_heads, self.linear_value_head_dim
        decay = w.tensor("A_log", heads), w.tensor("dt_bias", heads)
        op = GatedDelta(heads, self.linear_num_key_heads, self.linear_key_head_dim, size, *decay)
        *qkv, z, b, a = self.delta_inputs(x, w, op)
        q, k, v = convolved(qkv, w / "conv1d", self.linear_conv_kernel_dim, False, self.hidden_act)
        h = gated_delta(q, k, v, a, b, op)
        h = rms_norm(h, (w / "norm").weight(size), self.rms_norm_eps, per_head=True)
        return dense(h * activate(z, "silu"), w / "out_proj", x.width, bias=False)

    def delta_inputs(self, x: Node, w: Checkpoint, op: GatedDelta) -> list[Node]:
        """q, k, v, z, b and a."""
        keys, values = op.key_heads * op.key_size, op.heads * op.value_size
        others = {"in_proj_z": values, "in_proj_b": op.heads, "in_proj_a": op.heads}
        qkv = fused(x, w / "in_proj_qkv", runs(keys, keys, values))
        return qkv + [dense(x, w / name, width, bias=False) for name, width in others.items()]


class Qwen35Moe(Qwen35):
    """Every MLP is a mixture of experts, beside a shared expert that has a gate of its own."""

    intermediate_size: PositiveInt = 1  # Its config has none, as it has no dense MLP.
    num_experts: NonNegativeInt
    num_experts_per_tok: NonNegativeInt
    moe_intermediate_size: PositiveInt
    shared_expert_intermediate_size: PositiveInt
    norm_topk_prob: bool = True

    assumed: ClassVar[dict[str, tuple[Any, ...]]] = Qwen35.assumed | {"norm_topk_prob": (True,)}

    def mlp(self, x: Node, layer: Checkpoint, index: int) -> Node:
        w, count = layer / "mlp", self.num_experts
        stacks = gated_experts(w / "experts", count, self.moe_intermediate_size, x.width)
        routing = self.num_experts_per_tok, self.norm_topk_prob
        routed = softmax_moe(x, w / "gate", stacks, *routing, self.hidden_act)
        return routed + self.shared_expert(x, w)

    def shared_expert(self, x: Node, w: Checkpoint) -> Node:
        """A mixture of one, since no other op multiplies a row by a single number."""
        inner = self.shared_expert_intermediate_size
        gate, up = ((w / "shared_expert" / name).weight(inner, x.width) for name in GATED[:2])
        down = (w / "shared_expert" / "down_proj").weight(x.width, inner)
        weight = sigmoid(dense(x, w / "shared_expert_gate", 1, bias=False))
        return experts(x, weight, RoutedExperts((gate,), (up,), (down,), 1, self.hidden_act))


class Qwen3Next(Qwen35Moe):
    """It may have dense layers, and it stores a delta net's projections by key head."""

    decoder_sparse_step: PositiveInt
    mlp_only_layers: tuple[int, ...]

    assumed: ClassVar[dict[str, tuple[Any, ...]]] = Qwen35.assumed

    def delta_inputs(self, x: Node, w: Checkpoint, op: GatedDelta) -> list[Node]:
        readers = op.heads // op.key_heads
        keys, values = op.key_size, readers * op.value_size
        qkvz = fused(x, w / "in_proj_qkvz", runs_by_head(op.key_heads, keys, keys, values, values))
        return qkvz + fused(x, w / "in_proj_ba", runs_by_head(op.key_heads, readers, readers))

    def mlp(self, x: Node, layer: Checkpoint, index: int) -> Node:
        is_dense = index in self.mlp_only_layers or (index + 1) % self.decoder_sparse_step
        if is_dense or not self.num_experts:
            return Qwen35.mlp(self, x, layer, index)
        return super().mlp(x, layer, index)
