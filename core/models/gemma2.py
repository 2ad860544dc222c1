"""Gemma 2: norms on both sides of each sublayer, soft caps, and a window in every other layer."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal

from pydantic import Field, PositiveFloat

from core.graph.functions import embed_tokens, scale, soft_cap
from core.graph.nodes import Node
from core.graph.ops import Attention
from core.models.base import ActivationName
from core.models.decoder import Decoder
from core.weights.checkpoint import Checkpoint
from core.weights.weight import Weight


class Gemma2(Decoder):
    hidden_act: ActivationName = Field(alias="hidden_activation")
    query_pre_attn_scalar: PositiveFloat
    attn_logit_softcapping: PositiveFloat | None = None
    final_logit_softcapping: PositiveFloat | None = None
    use_bidirectional_attention: Literal[False] | None = None

    optional_biases = ("attention_bias",)
    norm_offset = 1.0

    def forward(self, w: Checkpoint) -> Node:
        logits, cap = super().forward(w), self.final_logit_softcapping
        return soft_cap(logits, cap) if cap else logits

    def embed(self, table: Weight) -> Node:
        return scale(embed_tokens(table), self.hidden_size**0.5)

    def block(self, x: Node, layer: Checkpoint, index: int) -> Node:
        h = self.attend(self.norm(x, layer / "input_layernorm"), layer / "self_attn", index)
        x = x + self.norm(h, layer / "post_attention_layernorm")
        h = self.mlp(self.norm(x, layer / "pre_feedforward_layernorm"), layer, index)
        return x + self.norm(h, layer / "post_feedforward_layernorm")

    def attention_op(self, index: int) -> Attention:
        op, cap = super().attention_op(index), self.attn_logit_softcapping
        return replace(op, scale=self.query_pre_attn_scalar**-0.5, soft_cap=cap)

    def slides_by_default(self, index: int) -> bool:
        return index % 2 == 0
