"""Mixture-of-experts (MoE) families: Mixtral and Qwen3-MoE."""

from __future__ import annotations

from typing import Any

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveInt

from core.graph.functions import experts
from core.graph.nodes import Node
from core.graph.ops import Experts
from core.models.base import dense
from core.models.decoder import Decoder
from core.models.qwen import Qwen3
from core.weights.checkpoint import Checkpoint


class Mixture(Decoder):
    num_experts: NonNegativeInt = Field(
        validation_alias=AliasChoices("num_local_experts", "num_experts")
    )
    num_experts_per_tok: PositiveInt

    def mix(
        self, x: Node, w: Checkpoint, inner: int, names: tuple[str, str, str], normalise: bool
    ) -> Node:
        """An MoE layer. `names` are an expert's gate, up and down matrices, if not stacked."""
        count, stored = self.num_experts, w / "experts"
        if "gate_up_proj" in stored:
            both = stored.matrices("gate_up_proj", count, 2 * inner, x.width)
            gate, up = (tuple(m.rows(start, start + inner) for m in both) for start in (0, inner))
            down = stored.matrices("down_proj", count, x.width, inner)
        else:
            shapes = (inner, x.width), (inner, x.width), (x.width, inner)
            gate, up, down = (
                tuple((stored / expert / name).weight(*shape) for expert in range(count))
                for name, shape in zip(names, shapes, strict=True)
            )
        op = Experts(gate, up, down, self.num_experts_per_tok, normalise, self.hidden_act)
        return experts(x, dense(x, w / "gate", count, bias=False), op)


class Mixtral(Mixture):
    def mlp(self, x: Node, layer: Checkpoint, index: int) -> Node:
        w = layer / ("mlp" if "mlp.gate.weight" in layer else "block_sparse_moe")
        return self.mix(x, w, self.intermediate_size, ("w1", "w3", "w2"), normalise=True)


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
        names = "gate_proj", "up_proj", "down_proj"
        return self.mix(x, layer / "mlp", self.moe_intermediate_size, names, self.norm_topk_prob)
