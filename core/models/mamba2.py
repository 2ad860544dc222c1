"""The Mamba 2 mixer of the hybrid families."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from core.graph.functions import activate, rms_norm, scale_columns, ssm_scan
from core.graph.nodes import Node
from core.graph.ops import ActivationKind, SsmScan
from core.models.base import dense
from core.models.blocks import convolved, fused, runs, unit_norm
from core.weights.checkpoint import Checkpoint


def _check_limit(limit: tuple[float, float]) -> tuple[float, float]:
    if not (math.isfinite(limit[0]) and limit[0] <= limit[1]):
        raise ValueError("must be a lowest step, and then a highest")
    return limit


_Bound = Annotated[float, Field(allow_inf_nan=True)]
StepLimit = Annotated[
    tuple[_Bound, _Bound],
    BeforeValidator(lambda limit: (0, math.inf) if limit is None else limit),
    AfterValidator(_check_limit),
]


def _current_name(kind: Any) -> Any:
    return (
        "linear_attention" if kind == "mamba" else "full_attention" if kind == "attention" else kind
    )


OlderLayerNames = BeforeValidator(_current_name)
"""Accepts the types of layers as published configs and older versions of transformers have them."""


@dataclass(frozen=True, kw_only=True)
class Mamba2:
    heads: int
    head_size: int
    groups: int
    state_size: int
    taps: int
    activation: ActivationKind
    bias: bool
    conv_bias: bool
    step_limit: tuple[float, float]
    eps: float

    def __call__(self, x: Node, w: Checkpoint) -> Node:
        inner, states = self.heads * self.head_size, self.groups * self.state_size
        a_log, dt_bias, skip = (w.tensor(name, self.heads) for name in ("A_log", "dt_bias", "D"))
        sizes = self.heads, self.groups, self.state_size, self.head_size
        op = SsmScan(*sizes, a_log, dt_bias, skip, self.step_limit)

        parts = runs(inner, inner, states, states, self.heads)
        gate, *inputs, dt = fused(x, w / "in_proj", parts, self.bias)
        h, b, c = convolved(inputs, w / "conv1d", self.taps, self.conv_bias, self.activation)
        h = ssm_scan(h, dt, b, c, op) * activate(gate, "silu")
        return dense(self._norm(h, w / "norm"), w / "out_proj", x.width, self.bias)

    def _norm(self, x: Node, w: Checkpoint) -> Node:
        """Each group is normalised by itself."""
        if self.groups == 1:
            return rms_norm(x, w.weight(x.width), self.eps)
        return scale_columns(unit_norm(x, x.width // self.groups, self.eps), w.weight(x.width))
