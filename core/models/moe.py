"""Mixture-of-experts (MoE) families: Mixtral and Qwen3-MoE."""

from __future__ import annotations

from typing import Any, ClassVar

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveInt

from core.graph.functions import experts
from core.graph.nodes import Node
from core.graph.ops import ActivationKind, Experts
from core.models.base import dense
from core.models.decoder import Decoder
from core.models.expert_weights import GatedExperts, gated_experts
from core.models.qwen import Qwen3, Qwen3Vl
from core.weights.checkpoint import Checkpoint


def softmax_moe(
    x: Node,
    router: Checkpoint,
    stacks: GatedExperts,
    chosen: int,
    normalise: bool,
    activation: ActivationKind,
) -> Node:
    """The usual MoE layer, which is one op."""
    op = Experts(*stacks, chosen, normalise, activation)
    return experts(x, dense(x, router, len(op.up), bias=False), op)


class Mixture(Decoder):
    num_experts: NonNegativeInt = Field(
        validation_alias=AliasChoices("num_local_experts", "num_experts")
    )
    num_experts_per_tok: PositiveInt


class Mixtral(Mixture):
    def mlp(self, x: Node, layer: Checkpoint, index: int) -> Node:
        w = layer / ("mlp" if "mlp.gate.weight" in layer else "block_sparse_moe")
        sizes = self.num_experts, self.intermediate_size, x.width
        stacks = gated_experts(w / "experts", *sizes, names=("w1", "w3", "w2"))
        return softmax_moe(x, w / "gate", stacks, self.num_experts_per_tok, True, self.hidden_act)


class Qwen3Moe(Mixture, Qwen3):
    moe_intermediate_size: PositiveInt
    norm_topk_prob: bool
    decoder_sparse_step: PositiveInt
    mlp_only_layers: tuple[int, ...]

    optional_biases = Qwen3.optional_biases

    @classmethod
    def translate(cls, config: dict[str, Any]) -> dict[str, Any]:
        return super().translate(config) | {"max_window_layers": 0}  # A window is for all layers.

    def mlp(self, x: Node, layer: Checkpoint, index: int) -> Node:
        is_dense = index in self.mlp_only_layers or (index + 1) % self.decoder_sparse_step
        if is_dense or not self.num_experts:
            return super().mlp(x, layer, index)
        w, routing = layer / "mlp", (self.num_experts_per_tok, self.norm_topk_prob)
        stacks = gated_experts(w / "experts", self.num_experts, self.moe_intermediate_size, x.width)
        return softmax_moe(x, w / "gate", stacks, *routing, self.hidden_act)


class Qwen3VlMoe(Qwen3Moe):
    norm_topk_prob: bool = True

    assumed: ClassVar[dict[str, tuple[Any, ...]]] = Qwen3Vl.assumed | {"norm_topk_prob": (True,)}
