"""Gemma 4: wider heads in its full layers, layers that share keys, and per-layer embeddings."""

from __future__ import annotations

from typing import Any, ClassVar, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from core.graph.functions import (
    activate,
    attention,
    embed_tokens,
    experts,
    linear,
    rms_norm,
    rope,
    route,
    scale,
    scale_columns,
    soft_cap,
)
from core.graph.nodes import Node
from core.graph.ops import Attention, Route, RoutedExperts
from core.models.base import ActivationName, UnknownVariant, dense
from core.models.blocks import gated_mlp, runs, unit_norm
from core.models.decoder import Decoder
from core.models.expert_weights import gated_experts
from core.models.multimodal import locate_text
from core.models.rotary import Rotary, rope_parameters
from core.weights.checkpoint import Checkpoint
from core.weights.weight import cut

KeysAndValues = dict[bool, tuple[Node, Node]]
"""Those of the latest layer that computed its own, by whether that layer slides."""


class LayerSizes(BaseModel):
    """An entry of `per_layer_config`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    head_dim: PositiveInt | None = None
    num_key_value_heads: PositiveInt | None = None


class Gemma4(Decoder):
    hidden_act: ActivationName = Field(alias="hidden_activation")
    local_rope_parameters: Rotary
    layer_sizes: dict[int, LayerSizes]
    attention_k_eq_v: bool
    num_kv_shared_layers: NonNegativeInt
    use_double_wide_mlp: bool
    hidden_size_per_layer_input: NonNegativeInt
    vocab_size_per_layer_input: NonNegativeInt
    enable_moe_block: bool
    num_experts: NonNegativeInt | None = None
    top_k_experts: NonNegativeInt | None = None
    moe_intermediate_size: NonNegativeInt | None = None
    final_logit_softcapping: PositiveFloat | None = None
    use_bidirectional_attention: Literal["vision"] | None = None

    optional_biases = ("attention_bias",)
    assumed: ClassVar[dict[str, tuple[Any, ...]]] = {
        "attn_logit_softcapping": (),
        "rope_scaling": (),
    }

    @classmethod
    def translate(cls, config: dict[str, Any]) -> dict[str, Any]:
        ropes = config.get("rope_parameters") or {}
        local = ropes.get("sliding_attention", ropes.get("full_attention"))
        sizes = config.get("per_layer_config")
        if sizes is None:  # Before `per_layer_config`, transformers had keys for the full layers.
            full = {"head_dim": config.get("global_head_dim")}
            if config.get("attention_k_eq_v"):
                full["num_key_value_heads"] = config.get("num_global_key_value_heads")
            kinds = enumerate(config["layer_types"])
            sizes = {index: full for index, kind in kinds if kind == "full_attention"}
        return config | {
            "rope_parameters": ropes.get("full_attention"),
            "local_rope_parameters": rope_parameters(config | {"rope_parameters": local}),
            "layer_sizes": sizes,
            "per_layer_config": None,
        }

    @model_validator(mode="after")
    def _check_options(self) -> Gemma4:
        self.check_partial_rotary(self.local_rope_parameters)
        layers = range(self.num_hidden_layers)
        own = {self.slides(index) for index in layers if not self.shares_kv(index)}
        if own != set(map(self.slides, layers)):
            raise ValueError("num_kv_shared_layers leaves a kind of layer with no keys to share")
        sizes = self.num_experts, self.top_k_experts, self.moe_intermediate_size
        if self.enable_moe_block and not all(sizes):
            raise ValueError(
                "enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size"
            )
        if self.hidden_size_per_layer_input and self.vocab_size_per_layer_input < self.vocab_size:
            raise UnknownVariant("vocab_size_per_layer_input is smaller than vocab_size")
        return self

    @property
    def context_length(self) -> int:
        return min(super().context_length, self.local_rope_parameters.context_length)

    def shares_kv(self, index: int) -> bool:
        return index >= self.num_hidden_layers - self.num_kv_shared_layers

    def forward(self, w: Checkpoint) -> Node:
        model, lm_head = locate_text(w)
        table, head = self.embedding_and_head(model / "embed_tokens", lm_head, self.hidden_size)
        x = embedding = scale(embed_tokens(table), self.hidden_size**0.5)
        latest: KeysAndValues = {}
        for index in range(self.num_hidden_layers):
            layer = model / "layers" / index
            h = self.norm(x, layer / "input_layernorm")
            h = self.attend_sharing(h, layer / "self_attn", index, latest)
            x = x + self.norm(h, layer / "post_attention_layernorm")
            x = x + self.norm(self.mlp(x, layer, index), layer / "post_feedforward_layernorm")
            if self.hidden_size_per_layer_input:
                x = x + self.inject(x, self.layer_input(embedding, model, index), layer)
            x = scale(x, float(layer.tensor("layer_scalar", 1).read_float32()[0]))
        logits, cap = linear(self.final_norm(x, model), head), self.final_logit_softcapping
        return soft_cap(logits, cap) if cap else logits

    def attention_op(self, index: int) -> Attention:
        own = self.layer_sizes.get(index) or LayerSizes()
        kv_heads = own.num_key_value_heads or self.num_key_value_heads
        size = own.head_dim or self.head_size
        return Attention(self.num_attention_heads, kv_heads, size, 1.0, self.window(index))

    def attend_sharing(self, x: Node, w: Checkpoint, index: int, latest: KeysAndValues) -> Node:
        op, slides, bias = self.attention_op(index), self.slides(index), self.attention_bias
        size, eps = op.head_size, self.rms_norm_eps
        rotary = (self.local_rope_parameters if slides else self.rope_parameters).op(size)

        def rotated(h: Node, norm: str) -> Node:
            return rope(rms_norm(h, (w / norm).weight(size), eps, per_head=True), rotary)

        q = rotated(dense(x, w / "q_proj", op.heads * size, bias), "q_norm")
        if self.shares_kv(index):
            w.skip("k_proj", "v_proj", "k_norm")  # The published checkpoints still hold them.
        else:
            k = dense(x, w / "k_proj", op.kv_heads * size, bias)
            v = k if self.attention_k_eq_v and not slides else dense(x, w / "v_proj", k.width, bias)
            latest[slides] = rotated(k, "k_norm"), unit_norm(v, size, eps)
        return dense(attention(q, *latest[slides], op), w / "o_proj", x.width, bias)

    def mlp(self, x: Node, layer: Checkpoint, index: int) -> Node:
        """A dense MLP, and perhaps experts beside it. Each has a norm of its own for `x`."""
        is_wide = self.use_double_wide_mlp and self.shares_kv(index)
        h = self.norm(x, layer / "pre_feedforward_layernorm")
        h = gated_mlp(h, layer / "mlp", self.intermediate_size * (1 + is_wide), self.hidden_act)
        if not self.enable_moe_block:
            return h
        h = self.norm(h, layer / "post_feedforward_layernorm_1")
        return h + self.norm(self.moe(x, layer), layer / "post_feedforward_layernorm_2")

    def moe(self, x: Node, layer: Checkpoint) -> Node:
        count, chosen, inner = self.num_experts, self.top_k_experts, self.moe_intermediate_size
        assert count and chosen and inner
        router = layer / "router"
        h = scale(rms_norm(x, router.tensor("scale", x.width), self.rms_norm_eps), x.width**-0.5)
        weights = route(dense(h, router / "proj", count, False), Route("softmax", chosen, True))
        weights = scale_columns(weights, router.tensor("per_expert_scale", count))
        is_apart = "moe.experts.0.up_proj.weight" in layer  # As some quantisers save them.
        w = (layer / "moe" if is_apart else layer) / "experts"
        stacks = gated_experts(w, count, inner, x.width)
        h = self.norm(x, layer / "pre_feedforward_layernorm_2")
        return experts(h, weights, RoutedExperts(*stacks, chosen, self.hidden_act))

    def layer_input(self, embedding: Node, model: Checkpoint, index: int) -> Node:
        """A layer's own embedding of each token, mixed with a projection of the main one."""
        size, layers = self.hidden_size_per_layer_input, self.num_hidden_layers
        own = runs(*[size] * layers)[index]
        rows = self.vocab_size_per_layer_input
        table = (model / "embed_tokens_per_layer").weight(rows, layers * size)
        matrix = (model / "per_layer_model_projection").weight(layers * size, embedding.width)
        h = scale(linear(embedding, matrix.take(own)), embedding.width**-0.5)
        h = self.norm(h, model / "per_layer_projection_norm")
        return scale(h + scale(embed_tokens(cut(table, 1, own)), size**0.5), 0.5**0.5)

    def inject(self, x: Node, given: Node, layer: Checkpoint) -> Node:
        gate = dense(x, layer / "per_layer_input_gate", given.width, bias=False)
        h = activate(gate, self.hidden_act) * given
        h = dense(h, layer / "per_layer_projection", x.width, bias=False)
        return self.norm(h, layer / "post_per_layer_input_norm")
