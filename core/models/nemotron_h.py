"""Nemotron-H, Nano and 3: each layer is only Mamba 2, attention with no RoPE, an MLP or experts."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, PositiveInt

from core.graph.functions import activate, attention, embed_tokens, experts, linear, rms_norm
from core.graph.nodes import Node
from core.graph.ops import Attention, RoutedExperts
from core.models.base import MAX_LAYERS, ActivationName, Model, dense
from core.models.expert_weights import expert_matrices
from core.models.grouped_router import GroupedRouter
from core.models.mamba2 import Mamba2, OlderLayerNames, StepLimit
from core.weights.checkpoint import Checkpoint

LayerType = Annotated[Literal["linear_attention", "full_attention", "mlp", "moe"], OlderLayerNames]


class NemotronH(GroupedRouter, Model):
    layers_block_type: tuple[LayerType, ...] = Field(min_length=1, max_length=MAX_LAYERS)
    hidden_size: PositiveInt
    max_position_embeddings: PositiveInt
    layer_norm_epsilon: NonNegativeFloat
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: PositiveInt
    intermediate_size: PositiveInt
    mlp_hidden_act: Literal["relu2"] | ActivationName
    mlp_bias: bool
    moe_intermediate_size: PositiveInt
    moe_shared_expert_intermediate_size: PositiveInt
    moe_latent_size: PositiveInt | None = None
    mamba_num_heads: PositiveInt
    mamba_head_dim: PositiveInt
    mamba_hidden_act: ActivationName
    n_groups: PositiveInt
    ssm_state_size: PositiveInt
    conv_kernel: PositiveInt
    use_bias: bool
    use_conv_bias: bool
    time_step_limit: StepLimit = (0.0, math.inf)

    assumed: ClassVar[dict[str, tuple[Any, ...]]] = {"sliding_window": ()}

    @property
    def context_length(self) -> int:
        return self.max_position_embeddings

    @property
    def mamba(self) -> Mamba2:
        return Mamba2(
            heads=self.mamba_num_heads,
            head_size=self.mamba_head_dim,
            groups=self.n_groups,
            state_size=self.ssm_state_size,
            taps=self.conv_kernel,
            activation=self.mamba_hidden_act,
            bias=self.use_bias,
            conv_bias=self.use_conv_bias,
            step_limit=self.time_step_limit,
            eps=self.layer_norm_epsilon,
        )

    def forward(self, w: Checkpoint) -> Node:
        w.skip("mtp")
        model = w.under("backbone").under("model")
        table, head = self.embedding_and_head(model / "embeddings", w / "lm_head", self.hidden_size)
        mixers: dict[str, Callable[[Node, Checkpoint], Node]] = {
            "linear_attention": self.mamba,
            "full_attention": self.attend,
            "mlp": lambda x, w: self.mlp(x, w, self.intermediate_size),
            "moe": self.moe,
        }
        x = embed_tokens(table)
        for index, kind in enumerate(self.layers_block_type):
            layer = model / "layers" / index
            x = x + mixers[kind](self.norm(x, layer / "norm"), layer / "mixer")
        return linear(self.norm(x, model / "norm_f"), head)

    def norm(self, x: Node, w: Checkpoint) -> Node:
        return rms_norm(x, w.weight(x.width), self.layer_norm_epsilon)

    def attend(self, x: Node, w: Checkpoint) -> Node:
        heads, kv_heads, size = self.num_attention_heads, self.num_key_value_heads, self.head_dim
        q = dense(x, w / "q_proj", heads * size, bias=False)
        k, v = (dense(x, w / name, kv_heads * size, bias=False) for name in ("k_proj", "v_proj"))
        h = attention(q, k, v, Attention(heads, kv_heads, size, size**-0.5))
        return dense(h, w / "o_proj", x.width, bias=False)

    def mlp(self, x: Node, w: Checkpoint, inner: int) -> Node:
        h = dense(x, w / "up_proj", inner, self.mlp_bias)
        if self.mlp_hidden_act == "relu2":
            h = activate(h, "relu")
            h = h * h
        else:
            h = activate(h, self.mlp_hidden_act)
        return dense(h, w / "down_proj", x.width, self.mlp_bias)

    def moe(self, x: Node, w: Checkpoint) -> Node:
        """The routed experts may work in a latent space, which is narrower than `x`."""
        count, inner = self.n_routed_experts, self.moe_intermediate_size
        weights, latent = self.routing_weights(x, w / "gate"), self.moe_latent_size
        h = dense(x, w / "fc1_latent_proj", latent, self.mlp_bias) if latent else x
        up = expert_matrices(w / "experts", "up_proj", count, inner, h.width)
        down = expert_matrices(w / "experts", "down_proj", count, h.width, inner)
        h = experts(h, weights, RoutedExperts(None, up, down, self.chosen, self.mlp_hidden_act))
        if latent:
            h = dense(h, w / "fc2_latent_proj", x.width, self.mlp_bias)
        return h + self.mlp(x, w / "shared_experts", self.moe_shared_expert_intermediate_size)
