"""DeepSeek's router, which GLM and Nemotron-H also use."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from core.graph.functions import route
from core.graph.nodes import Node
from core.graph.ops import Route
from core.models.base import dense
from core.weights.checkpoint import Checkpoint

METHODS = {
    "scoring_func": ("softmax", "sigmoid"),
    "topk_method": ("greedy", "group_limited_greedy", "noaux_tc"),
}


class GroupedRouter(BaseModel):
    """The keys of config.json that choose a token's experts, as DeepSeek's own code reads them."""

    n_routed_experts: NonNegativeInt
    num_experts_per_tok: NonNegativeInt | None
    scoring_func: Literal["softmax", "sigmoid"] = "sigmoid"
    topk_method: Literal["greedy", "group_limited_greedy", "noaux_tc"] = "noaux_tc"
    n_group: PositiveInt | None
    topk_group: PositiveInt | None
    norm_topk_prob: Annotated[bool, BeforeValidator(lambda value: value or False)]
    routed_scaling_factor: PositiveFloat

    @model_validator(mode="before")
    @classmethod
    def _check_methods(cls, config: dict[str, Any]) -> dict[str, Any]:
        """transformers ignores these keys, so another method is no variant that it could run."""
        for key, known in METHODS.items():
            if config.get(key, known[0]) not in known:
                raise ValueError(f"{key}={config[key]!r:.40} is not one of {', '.join(known)}")
        return config

    @property
    def chosen(self) -> int:
        if not self.num_experts_per_tok:
            raise ValueError("config.json has layers of experts, so it needs num_experts_per_tok")
        return self.num_experts_per_tok

    def routing_weights(self, x: Node, w: Checkpoint) -> Node:
        count, is_balanced = self.n_routed_experts, self.topk_method == "noaux_tc"
        groups = 1 if self.topk_method == "greedy" else self.n_group or 1
        op = Route(
            self.scoring_func,
            self.chosen,
            self.norm_topk_prob,
            self.routed_scaling_factor,
            bias=w.tensor("e_score_correction_bias", count) if is_balanced else None,
            groups=groups,
            chosen_groups=(self.topk_group or groups) if groups > 1 else 1,
            group_top=2 if is_balanced and groups > 1 else 1,
        )
        return route(dense(x, w, count, bias=False), op)
