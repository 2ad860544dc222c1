"""LFM2 and 2.5: gated short convolutions, with attention in some layers."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from core.graph.functions import attention
from core.graph.nodes import Node
from core.models.base import dense
from core.models.blocks import convolved, fused, gated_mlp, runs
from core.models.llama import Llama
from core.weights.checkpoint import Checkpoint


class Lfm2(Llama):
    layer_types: tuple[Literal["conv", "full_attention"], ...]
    rms_norm_eps: NonNegativeFloat = Field(alias="norm_eps")
    conv_taps: PositiveInt = Field(alias="conv_L_cache")
    conv_bias: bool
    block_auto_adjust_ff_dim: bool
    block_ffn_dim_multiplier: PositiveFloat | None
    block_multiple_of: PositiveInt

    optional_biases = ()
    per_layer = ("layer_types",)
    assumed: ClassVar[dict[str, tuple[Any, ...]]] = {"block_use_swiglu": (True,)}

    @classmethod
    def translate(cls, config: dict[str, Any]) -> dict[str, Any]:
        return config | {"hidden_act": "silu"}

    @property
    def mlp_size(self) -> int:
        if not self.block_auto_adjust_ff_dim:
            return self.intermediate_size
        size, multiple = 2 * self.intermediate_size // 3, self.block_multiple_of
        if self.block_ffn_dim_multiplier is None:
            return size
        return -(-int(self.block_ffn_dim_multiplier * size) // multiple) * multiple

    def block(self, x: Node, layer: Checkpoint, index: int) -> Node:
        h = self.norm(x, layer / "operator_norm")
        if self.layer_types[index] == "conv":
            x = x + self.short_conv(h, layer / "conv")
        else:
            x = x + self.attend(h, layer / "self_attn", index)
        h, names = self.norm(x, layer / "ffn_norm"), ("w1", "w3", "w2")
        return x + gated_mlp(h, layer / "feed_forward", self.mlp_size, self.hidden_act, names=names)

    def short_conv(self, x: Node, w: Checkpoint) -> Node:
        b, c, h = fused(x, w / "in_proj", runs(x.width, x.width, x.width), self.conv_bias)
        (h,) = convolved([b * h], w / "conv", self.conv_taps, self.conv_bias, activation=None)
        return dense(c * h, w / "out_proj", x.width, self.conv_bias)

    def attend(self, x: Node, w: Checkpoint, index: int) -> Node:
        q, k, v = self.qkv(x, w)
        q, k = self.head_norm(q, w / "q_layernorm"), self.head_norm(k, w / "k_layernorm")
        h = attention(*self.rotate(q, k, index), v, self.attention_op(index))
        return dense(h, w / "out_proj", x.width, bias=False)

    def final_norm(self, x: Node, model: Checkpoint) -> Node:
        return self.norm(x, model / "embedding_norm")
