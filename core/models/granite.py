"""Granite 4: Mamba 2 or attention in each layer, a shared MLP, and perhaps experts beside it."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from core.graph.functions import activate, embed_tokens, scale
from core.graph.nodes import Node
from core.graph.ops import Attention, Rope
from core.models.base import dense
from core.models.blocks import fused, runs
from core.models.expert_weights import gated_experts
from core.models.llama import Llama
from core.models.mamba2 import Mamba2, OlderLayerNames, StepLimit
from core.models.moe import softmax_moe
from core.weights.checkpoint import Checkpoint
from core.weights.weight import Weight

LayerType = Annotated[Literal["linear_attention", "full_attention"], OlderLayerNames]


class GraniteMoeHybrid(Llama):
    layer_types: tuple[LayerType, ...]
    position_embedding_type: Literal["rope", "nope"] | None
    embedding_multiplier: PositiveFloat
    attention_multiplier: PositiveFloat
    residual_multiplier: PositiveFloat
    logits_scaling: PositiveFloat
    shared_intermediate_size: PositiveInt
    num_local_experts: NonNegativeInt
    num_experts_per_tok: NonNegativeInt
    mamba_n_heads: PositiveInt
    mamba_d_head: PositiveInt
    mamba_n_groups: PositiveInt
    mamba_d_state: PositiveInt
    mamba_d_conv: PositiveInt
    mamba_proj_bias: bool
    mamba_conv_bias: bool
    time_step_limit: StepLimit = (0.0, math.inf)

    optional_biases = ("attention_bias",)
    per_layer = ("layer_types",)
    assumed: ClassVar[dict[str, tuple[Any, ...]]] = {"normalization_function": ("rmsnorm",)}

    @classmethod
    def translate(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Without RoPE, its settings must not stretch the context either."""
        if config.get("position_embedding_type") == "rope":
            return config
        return config | {"rope_parameters": {"rope_theta": 1e4}, "rope_scaling": None}

    @property
    def has_rope(self) -> bool:
        return self.position_embedding_type == "rope"

    @property
    def mamba(self) -> Mamba2:
        return Mamba2(
            heads=self.mamba_n_heads,
            head_size=self.mamba_d_head,
            groups=self.mamba_n_groups,
            state_size=self.mamba_d_state,
            taps=self.mamba_d_conv,
            activation=self.hidden_act,
            bias=self.mamba_proj_bias,
            conv_bias=self.mamba_conv_bias,
            step_limit=self.time_step_limit,
            eps=self.rms_norm_eps,
        )

    def embed(self, table: Weight) -> Node:
        return scale(embed_tokens(table), self.embedding_multiplier)

    def block(self, x: Node, layer: Checkpoint, index: int) -> Node:
        h = self.norm(x, layer / "input_layernorm")
        if self.layer_types[index] == "linear_attention":
            h = self.mamba(h, layer / "mamba")
        else:
            h = self.attend(h, layer / "self_attn", index)
        x = x + scale(h, self.residual_multiplier)
        h = self.mlp(self.norm(x, layer / "post_attention_layernorm"), layer, index)
        return x + scale(h, self.residual_multiplier)

    def rope_op(self, index: int) -> Rope | None:
        return super().rope_op(index) if self.has_rope else None

    def attention_op(self, index: int) -> Attention:
        return replace(super().attention_op(index), scale=self.attention_multiplier)

    def mlp(self, x: Node, layer: Checkpoint, index: int) -> Node:
        w, inner = layer / "shared_mlp", self.shared_intermediate_size
        gate, up = fused(x, w / "input_linear", runs(inner, inner))
        h = dense(activate(gate, self.hidden_act) * up, w / "output_linear", x.width, bias=False)
        return h + self.moe(x, layer / "block_sparse_moe") if self.num_local_experts else h

    def moe(self, x: Node, w: Checkpoint) -> Node:
        sizes = self.num_local_experts, self.intermediate_size, x.width
        router = (w / "router").under("layer")
        if "input_linear.weight" in w:  # As published. The other names are those of the modules.
            names = "input_linear.weight", "output_linear.weight"
            stacks = gated_experts(w, *sizes, stacks=names)
        else:
            stacks = gated_experts(w / "experts", *sizes)
        return softmax_moe(x, router, stacks, self.num_experts_per_tok, True, self.hidden_act)

    def final_norm(self, x: Node, model: Checkpoint) -> Node:
        """Scales the LM head's input, which is far narrower than the logits."""
        return scale(super().final_norm(x, model), 1 / self.logits_scaling)
