"""The recurrent ops, each of which keeps a state of a fixed size for each sequence."""

from __future__ import annotations

import math
from dataclasses import dataclass

from core.graph.ops.base import ByColumn, ByHead, Op, State
from core.weights.weight import Weight


@dataclass(frozen=True)
class CausalConv(Op):
    """A depthwise convolution along the sequence, and then SiLU if `silu` is set.

    Token t gets `bias + sum(weight[:, i] * x[t - taps + 1 + i])`, with zeros before the first.
    """

    weight: Weight
    """[columns, taps], with two taps or more."""
    bias: Weight | None = None
    silu: bool = False
    name = "causal_conv"
    split = ByColumn()

    def __post_init__(self) -> None:
        if self.weight.shape[1] < 2:
            raise ValueError(f"The convolution {self.weight.name} must have at least two taps")

    @property
    def cache(self) -> State:
        """The latest inputs, oldest first."""
        columns, taps = self.weight.shape
        return State(((taps - 1, columns),))


@dataclass(frozen=True)
class GatedDelta(Op):
    """The gated delta rule on (q, k, v, a, b), where `a` and `b` have a column a head.

    Head h reads q and k of key head `h // (heads // key_heads)`. Each is divided by
    `sqrt(sum(x * x) + 1e-6)`, and q also by `sqrt(key_size)`. Then, token by token, in float32:

        S *= exp(-exp(a_log) * softplus(a + dt_bias))
        S += outer(k, sigmoid(b) * (v - k @ S))
        output = q @ S
    """

    heads: int
    key_heads: int
    key_size: int
    value_size: int
    a_log: Weight
    """[heads], as is `dt_bias`."""
    dt_bias: Weight
    name = "gated_delta"
    split = ByHead(("key_heads", "key_heads", "heads", "heads", "heads"))

    def __post_init__(self) -> None:
        if self.heads % self.key_heads:
            raise ValueError(f"{self.heads} heads cannot share {self.key_heads} key heads evenly")

    @property
    def cache(self) -> State:
        return State(((self.heads, self.key_size, self.value_size),))


@dataclass(frozen=True)
class SsmScan(Op):
    """Mamba 2's selective scan on (x, dt, b, c), where `dt` has a column a head.

    Head h reads b and c of group `h // (heads // groups)`. Token by token, in float32:

        step = clamp(softplus(dt + dt_bias), *step_limit)
        S = S * exp(-exp(a_log) * step) + outer(b, step * x)
        output = c @ S + skip * x
    """

    heads: int
    groups: int
    state_size: int
    head_size: int
    a_log: Weight
    """[heads], as are `dt_bias` and `skip`."""
    dt_bias: Weight
    skip: Weight
    step_limit: tuple[float, float] = (0.0, math.inf)
    name = "ssm_scan"
    split = ByHead(("heads", "heads", "groups", "groups"))

    def __post_init__(self) -> None:
        if self.heads % self.groups:
            raise ValueError(f"{self.heads} heads cannot form {self.groups} equal groups")

    @property
    def cache(self) -> State:
        return State(((self.heads, self.state_size, self.head_size),))
