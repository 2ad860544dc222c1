"""OPT, in all its sizes."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from pydantic import Field, PositiveInt

from core.graph.functions import (
    activate,
    attention,
    embed_positions,
    embed_tokens,
    layer_norm,
    linear,
)
from core.graph.nodes import Node
from core.graph.ops import Attention
from core.models.base import ActivationName, Model, dense, head_size
from core.weights.checkpoint import Checkpoint
from core.weights.weight import Weight

POSITION_OFFSET = 2
NORM_EPS = 1e-5


class Opt(Model):
    hidden_size: PositiveInt
    word_embed_proj_dim: PositiveInt
    ffn_dim: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    max_position_embeddings: PositiveInt
    activation_function: ActivationName
    do_layer_norm_before: bool
    layer_norm_elementwise_affine: bool
    enable_bias: bool
    remove_final_layer_norm: bool = Field(default=False, alias="_remove_final_layer_norm")

    @property
    def context_length(self) -> int:
        return self.max_position_embeddings

    def forward(self, w: Checkpoint) -> Node:
        model = w.under("model") / "decoder"
        width, narrow = self.hidden_size, self.word_embed_proj_dim
        table, head = self.embedding_and_head(model / "embed_tokens", w / "lm_head", narrow)
        positions = (model / "embed_positions").weight(self.context_length + POSITION_OFFSET, width)

        x = embed_tokens(table)
        if narrow != width:
            x = dense(x, model / "project_in", width, bias=False)
        x = x + embed_positions(positions, POSITION_OFFSET)
        for index in range(self.num_hidden_layers):
            layer = model / "layers" / index
            x = self.residual(x, self.attend, layer / "self_attn", layer / "self_attn_layer_norm")
            x = self.residual(x, self.mlp, layer, layer / "final_layer_norm")
        if self.do_layer_norm_before and not self.remove_final_layer_norm:
            x = self.norm(x, model / "final_layer_norm")
        if narrow != width:
            x = dense(x, model / "project_out", narrow, bias=False)
        return linear(x, head)

    def residual(
        self, x: Node, block: Callable[[Node, Checkpoint], Node], w: Checkpoint, norm: Checkpoint
    ) -> Node:
        if self.do_layer_norm_before:
            return x + block(self.norm(x, norm), w)
        return self.norm(x + block(x, w), norm)

    def norm(self, x: Node, w: Checkpoint) -> Node:
        if self.layer_norm_elementwise_affine:
            return layer_norm(x, w.weight(x.width), w.bias(x.width), NORM_EPS)
        ones = Weight.from_array("1", np.ones(x.width))
        return layer_norm(x, ones, Weight.from_array("0", np.zeros(x.width)), NORM_EPS)

    def attend(self, x: Node, w: Checkpoint) -> Node:
        heads = self.num_attention_heads
        size = head_size(x.width, heads)
        q, k, v = (dense(x, w / f"{name}_proj", x.width, self.enable_bias) for name in "qkv")
        h = attention(q, k, v, Attention(heads, heads, size, size**-0.5))
        return dense(h, w / "out_proj", x.width, self.enable_bias)

    def mlp(self, x: Node, w: Checkpoint) -> Node:
        h = activate(dense(x, w / "fc1", self.ffn_dim, self.enable_bias), self.activation_function)
        return dense(h, w / "fc2", x.width, self.enable_bias)
