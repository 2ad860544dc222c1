"""Llama 2 to 3.3, TinyLlama and SmolLM2. Most other families replace a few of its methods."""

from __future__ import annotations

from typing import Any, ClassVar

from pydantic import NonNegativeFloat, PositiveInt, ValidationInfo, field_validator, model_validator

from core.graph.functions import attention, embed_tokens, linear, rms_norm, rope
from core.graph.nodes import Node
from core.graph.ops import Attention, Rope
from core.models.base import ActivationName, Model, dense, head_size
from core.models.blocks import gated_mlp
from core.models.multimodal import locate_text, text_config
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
    norm_offset: ClassVar[float] = 0.0
    """What the family's norms add to their weights."""
    per_layer: ClassVar[tuple[str, ...]] = ()
    """The fields that have an entry for each layer, if they are set."""

    @model_validator(mode="before")
    @classmethod
    def _unwrap(cls, config: dict[str, Any]) -> dict[str, Any]:
        """pydantic runs this before the validators of the base class."""
        return text_config(config)

    @model_validator(mode="after")
    def _check_per_layer(self) -> LlamaConfig:
        for name in self.per_layer:
            values = getattr(self, name)
            if values is not None and len(values) < self.num_hidden_layers:
                raise ValueError(f"{name} covers {len(values)} of {self.num_hidden_layers} layers")
        return self

    @field_validator("rope_parameters")
    @classmethod
    def check_partial_rotary(cls, rotary: Rotary) -> Rotary:
        is_partial = rotary.partial_rotary_factor < 1 and rotary.rope_type != "proportional"
        if is_partial and not cls.partial_rotary:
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


class Llama(LlamaConfig):
    def forward(self, w: Checkpoint) -> Node:
        model, lm_head = locate_text(w)
        table, head = self.embedding_and_head(model / "embed_tokens", lm_head, self.hidden_size)
        x = self.embed(table)
        for index in range(self.num_hidden_layers):
            x = self.block(x, model / "layers" / index, index)
        return linear(self.final_norm(x, model), head)

    def embed(self, table: Weight) -> Node:
        return embed_tokens(table)

    def block(self, x: Node, layer: Checkpoint, index: int) -> Node:
        x = x + self.attend(self.norm(x, layer / "input_layernorm"), layer / "self_attn", index)
        return x + self.mlp(self.norm(x, layer / "post_attention_layernorm"), layer, index)

    def norm(self, x: Node, w: Checkpoint) -> Node:
        return rms_norm(x, w.weight(x.width), self.rms_norm_eps, offset=self.norm_offset)

    def head_norm(self, x: Node, w: Checkpoint) -> Node:
        weight = w.weight(self.head_size)
        return rms_norm(x, weight, self.rms_norm_eps, offset=self.norm_offset, per_head=True)

    def final_norm(self, x: Node, model: Checkpoint) -> Node:
        return self.norm(x, model / "norm")

    def attend(self, x: Node, w: Checkpoint, index: int) -> Node:
        q, k, v = self.qkv(x, w)
        h = attention(*self.rotate(q, k, index), v, self.attention_op(index))
        return dense(h, w / "o_proj", x.width, self.attention_bias)

    def qkv(self, x: Node, w: Checkpoint) -> list[Node]:
        return [dense(x, w / name, n, self.attention_bias) for name, n in self.qkv_widths.items()]

    def rotate(self, q: Node, k: Node, index: int) -> tuple[Node, Node]:
        op = self.rope_op(index)
        return (rope(q, op), rope(k, op)) if op else (q, k)

    def rope_op(self, index: int) -> Rope | None:
        return self.rope_parameters.op(self.head_size)

    def attention_op(self, index: int) -> Attention:
        heads, size = self.num_attention_heads, self.head_size
        return Attention(heads, self.num_key_value_heads, size, size**-0.5, self.window(index))

    def window(self, index: int) -> int | None:
        return None

    def mlp(self, x: Node, layer: Checkpoint, index: int) -> Node:
        return gated_mlp(x, layer / "mlp", self.intermediate_size, self.hidden_act, self.mlp_bias)
