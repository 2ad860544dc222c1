"""gpt-oss: attention sinks, a window in every other layer, and clamped experts with biases."""

from __future__ import annotations

from typing import Any

from pydantic import PositiveFloat, PositiveInt

from core.graph.functions import attention, experts, route
from core.graph.nodes import Node
from core.graph.ops import ClampedSwiGlu, Route, RoutedExperts, SinkAttention
from core.models.base import dense
from core.models.decoder import Decoder
from core.models.expert_weights import gated_expert_biases, gated_experts
from core.weights.checkpoint import Checkpoint


class GptOss(Decoder):
    num_local_experts: PositiveInt
    num_experts_per_tok: PositiveInt
    swiglu_alpha: PositiveFloat = 1.702
    swiglu_limit: PositiveFloat = 7.0

    optional_biases = ("attention_bias",)

    @classmethod
    def translate(cls, config: dict[str, Any]) -> dict[str, Any]:
        return config | {"hidden_act": "silu"}  # A key of its config that gpt-oss does not use.

    def attend(self, x: Node, w: Checkpoint, index: int) -> Node:
        heads, size = self.num_attention_heads, self.head_size
        sinks, window = w.tensor("sinks", heads), self.window(index)
        op = SinkAttention(heads, self.num_key_value_heads, size, size**-0.5, sinks, window)
        q, k, v = self.qkv(x, w)
        h = attention(*self.rotate(q, k, index), v, op)
        return dense(h, w / "o_proj", x.width, self.attention_bias)

    def mlp(self, x: Node, layer: Checkpoint, index: int) -> Node:
        w, count, chosen = layer / "mlp", self.num_local_experts, self.num_experts_per_tok
        weights = route(dense(x, w / "router", count, bias=True), Route("softmax", chosen, True))
        sizes = count, self.intermediate_size, x.width
        matrices = gated_experts(w / "experts", *sizes, alternating=True)
        biases = gated_expert_biases(w / "experts", *sizes, alternating=True)
        activation = ClampedSwiGlu(self.swiglu_alpha, self.swiglu_limit)
        return experts(x, weights, RoutedExperts(*matrices, chosen, activation, *biases))
