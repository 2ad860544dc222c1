"""Llama 2 to 3.3, TinyLlama and SmolLM2. Most other families replace a few of its methods."""

from __future__ import annotations

from typing import ClassVar

from pydantic import NonNegativeFloat, PositiveInt, ValidationInfo, field_validator

from core.graph.functions import activate, attention, embed_tokens, linear, rms_norm, rope
from core.graph.nodes import Node
from core.graph.ops import Attention, Rope
from core.models.base import ActivationName, Model, dense, head_size
from core.models.rotary import Rotary
from core.weights.checkpoint import Checkpoint
from core.weights.weight import Weight


class LlamaConfig(Model):
    """The keys of config.json that Llama and the families built on it share."""

    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: PositiveInt | None = None
    hidden_act: ActivationName
    rms_norm_eps: NonNegativeFloat
    attention_bias: bool = False
    mlp_bias: bool = False
    rope_parameters: Rotary

    partial_rotary: ClassVar[bool] = False
    """Whether the family may apply RoPE to only part of each head."""
    optional_biases: ClassVar[tuple[str, ...]] = ("attention_bias", "mlp_bias")
    """The bias keys that the family honours. As in transformers, the others have no effect."""

    @field_validator("rope_parameters")
    @classmethod
    def _check_partial_rotary(cls, rotary: Rotary) -> Rotary:
        if rotary.partial_rotary_factor < 1 and not cls.partial_rotary:
            raise ValueError("this family has no partial_rotary_factor")
        return rotary

    @field_validator("attention_bias", "mlp_bias")
    @classmethod
    def _ignore_unsupported_bias(cls, wanted: bool, info: ValidationInfo) -> bool:
        return wanted and info.field_name in cls.optional_biases

    @property
    def context_length(self) -> int:
        return self.rope_parameters.context_length

    @property
    def head_size(self) -> int:
        return self.head_dim or head_size(self.hidden_size, self.num_attention_heads)

    @property
    def qkv_widths(self) -> dict[str, int]:
        q, kv = (n * self.head_size for n in (self.num_attention_heads, self.num_key_value_heads))
        return {"q_proj": q, "k_proj": kv, "v_proj": kv}

    def check_per_layer(self, name: str) -> None:
        values = getattr(self, name)
        if values is not None and len(values) < self.num_hidden_layers:
            raise ValueError(f"{name} covers {len(values)} of {self.num_hidden_layers} layers")


class Llama(LlamaConfig):
    def forward(self, w: Checkpoint) -> Node:
        model, lm_head = self.locate(w)
        table, head = self.embedding_and_head(model / "embed_tokens", lm_head, self.hidden_size)
        x = self.embed(table)
        for index in range(self.num_hidden_layers):
            x = self.block(x, model / "layers" / index, index)
        return linear(self.norm(x, model / "norm"), head)

    def locate(self, w: Checkpoint) -> tuple[Checkpoint, Checkpoint]:
        """Where the checkpoint keeps the decoder and the LM head."""
        return w.under("model"), w / "lm_head"

    def embed(self, table: Weight) -> Node:
        return embed_tokens(table)

    def block(self, x: Node, layer: Checkpoint, index: int) -> Node:
        x = x + self.attend(self.norm(x, layer / "input_layernorm"), layer / "self_attn", index)
        return x + self.mlp(self.norm(x, layer / "post_attention_layernorm"), layer, index)

    def norm(self, x: Node, w: Checkpoint) -> Node:
        return rms_norm(x, w.weight(x.width), self.rms_norm_eps)

    def attend(self, x: Node, w: Checkpoint, index: int) -> Node:
        q, k, v = self.qkv(x, w)
        if rotary := self.rope_op(index):
            q, k = rope(q, rotary), rope(k, rotary)
        h = attention(q, k, v, self.attention_op(index))
        return dense(h, w / "o_proj", x.width, self.attention_bias)

    def qkv(self, x: Node, w: Checkpoint) -> list[Node]:
        return [dense(x, w / name, n, self.attention_bias) for name, n in self.qkv_widths.items()]

    def rope_op(self, index: int) -> Rope | None:
        return self.rope_parameters.op(self.head_size)

    def attention_op(self, index: int) -> Attention:
        heads, size = self.num_attention_heads, self.head_size
        return Attention(heads, self.num_key_value_heads, size, size**-0.5, self.window(index))

    def window(self, index: int) -> int | None:
        return None

    def mlp(self, x: Node, layer: Checkpoint, index: int) -> Node:
        w = layer / "mlp"
        gate = dense(x, w / "gate_proj", self.intermediate_size, self.mlp_bias)
        up = dense(x, w / "up_proj", self.intermediate_size, self.mlp_bias)
        return dense(activate(gate, self.hidden_act) * up, w / "down_proj", x.width, self.mlp_bias)
