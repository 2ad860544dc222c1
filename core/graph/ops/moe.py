"""The mixture-of-experts (MoE) ops: the usual layer as one op, and any other as two."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from core.graph.ops.base import ByInner, Op
from core.graph.ops.basic import ActivationKind
from core.weights.weight import Weight


@dataclass(frozen=True)
class Experts(Op):
    """A mixture of gated MLPs, applied to (x, scores), where `scores` has a column an expert.

    A row's routing weights are the softmax of its scores, in float32. The row goes to the top
    `chosen` experts (the lower index wins a tie), and `normalise` rescales their weights to sum to
    1. The result is the sum over them of `weight * down(activation(gate(x)) * up(x))`.
    """

    gate: tuple[Weight, ...]
    """Each [inner, width], as is each of `up`."""
    up: tuple[Weight, ...]
    down: tuple[Weight, ...]
    """Each [width, inner]."""
    chosen: int
    normalise: bool
    activation: ActivationKind
    name = "experts"
    split = ByInner(("gate", "up"), ("down",))

    def __post_init__(self) -> None:
        if not 1 <= self.chosen <= len(self.gate):
            raise ValueError(f"A token cannot choose {self.chosen} of {len(self.gate)} experts")


@dataclass(frozen=True)
class Route(Op):
    """Turns a router's logits into routing weights: zero for all but `chosen` experts of a row.

    The scores are the softmax or the sigmoid of the logits, in float32. Experts are ranked by score
    plus `bias`, and the lower index wins a tie. The chosen keep their scores, without the bias.
    `normalise` divides these by their sum plus 1e-20, and then `scale` multiplies them.
    """

    scoring: Literal["softmax", "sigmoid"]
    chosen: int
    normalise: bool
    scale: float = 1.0
    bias: Weight | None = None
    groups: int = 1
    """Consecutive experts form so many equal groups. Only the best `chosen_groups` compete."""
    chosen_groups: int = 1
    group_top: int = 1
    """A group is ranked by the sum over its best `group_top` experts."""
    name = "route"


@dataclass(frozen=True)
class ClampedSwiGlu:
    """`(up + 1) * gate * sigmoid(alpha * gate)`, once gate <= limit and |up| <= limit."""

    alpha: float
    limit: float


@dataclass(frozen=True)
class RoutedExperts(Op):
    """A mixture of MLPs, applied to (x, routing weights) with a column an expert.

    The result is the sum of `weight * down(activation(gate(x)) * up(x))` over the experts whose
    weight is not zero. With no `gate`, an expert is `down(activation(up(x)))`. The shapes are those
    of `Experts`, and each bias is a vector for each expert.
    """

    gate: tuple[Weight, ...] | None
    up: tuple[Weight, ...]
    down: tuple[Weight, ...]
    chosen: int
    """The most weights in a row that are not zero. They may have either sign."""
    activation: ActivationKind | Literal["relu2"] | ClampedSwiGlu
    """"relu2" is the square of ReLU."""
    gate_bias: tuple[Weight, ...] | None = None
    up_bias: tuple[Weight, ...] | None = None
    down_bias: tuple[Weight, ...] | None = None
    weighs_input: bool = False
    """Whether the routing weight multiplies an expert's input, in place of its output."""
    name = "routed_experts"
    split = ByInner(("gate", "up", "gate_bias", "up_bias"), ("down",), once=("down_bias",))

    def __post_init__(self) -> None:
        if not 1 <= self.chosen <= len(self.up):
            raise ValueError(f"A token cannot choose {self.chosen} of {len(self.up)} experts")
        if self.gate is None and (self.gate_bias or isinstance(self.activation, ClampedSwiGlu)):
            raise ValueError("Experts without a gate can have neither its bias nor ClampedSwiGlu")
