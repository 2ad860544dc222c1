"""The op set. Every value is a matrix with one row a token; `core.reference.ops` is the maths."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, get_args, get_type_hints

import numpy as np
from numpy.typing import NDArray

from core.weights.weight import Weight

ActivationKind = Literal["silu", "gelu", "gelu_tanh", "relu"]


@dataclass(frozen=True)
class Embed:
    """Row `token + offset`, or `position + offset`, of a table.

    A `partial` table is one rank's shard, and gives zeros for a row that lies outside it.
    """

    table: Weight
    by: Literal["token", "position"] = "token"
    offset: int = 0
    partial: bool = False

    @property
    def name(self) -> Literal["embed", "partial_embed"]:
        return "partial_embed" if self.partial else "embed"


@dataclass(frozen=True)
class Linear:
    """`x @ weight.T + bias`, with a weight of [outputs, inputs]."""

    weight: Weight
    bias: Weight | None = None
    name = "linear"


@dataclass(frozen=True)
class RmsNorm:
    """`x / sqrt(mean(x * x) + eps) * (offset + weight)`, in float32, the last sum included.

    The mean is over the row or, `per_head`, over each run of `weight.size` columns.
    """

    weight: Weight
    eps: float
    offset: float = 0.0
    per_head: bool = False

    @property
    def name(self) -> Literal["rms_norm", "offset_rms_norm", "head_rms_norm"]:
        if self.per_head:  # With any offset.
            return "head_rms_norm"
        return "offset_rms_norm" if self.offset else "rms_norm"


@dataclass(frozen=True)
class LayerNorm:
    weight: Weight
    bias: Weight
    eps: float
    name = "layer_norm"


@dataclass(frozen=True)
class Rope:
    """In each head, rotate the pair (i, i + n) by `position * frequencies[i]`, for n frequencies.

    The pairs are also multiplied by `scale`. Dimensions from 2n on pass through.
    """

    head_size: int
    frequencies: tuple[float, ...]
    scale: float = 1.0

    @property
    def name(self) -> Literal["rope", "scaled_rope"]:
        return "rope" if self.scale == 1 else "scaled_rope"

    def table(self, length: int) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Cosines and sines times `scale`, [length, n]. Angles are float32, as in training."""
        positions = np.arange(length, dtype=np.float32)
        angles = np.outer(positions, np.array(self.frequencies, np.float32))
        scale = np.float32(self.scale)
        return np.cos(angles) * scale, np.sin(angles) * scale


@dataclass(frozen=True)
class Attention:
    """Causal attention of (q, k, v), which also writes k and v to this node's own cache.

    Query head h reads KV head `h // (heads // kv_heads)`. With a window, a token sees that many
    positions, its own included. With a `soft_cap`, each score, once scaled and before it is
    masked, becomes `soft_cap * tanh(score / soft_cap)`.
    """

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int | None = None
    soft_cap: float | None = None

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.heads} heads cannot share {self.kv_heads} KV heads evenly")

    @property
    def name(self) -> Literal["attention", "window_attention", "capped_attention"]:
        if self.soft_cap is not None:  # With a window or without.
            return "capped_attention"
        return "attention" if self.window is None else "window_attention"


@dataclass(frozen=True)
class Activation:
    name: ActivationKind


@dataclass(frozen=True)
class Scale:
    factor: float
    name = "scale"


@dataclass(frozen=True)
class SoftCap:
    """`cap * tanh(x / cap)`."""

    cap: float
    name = "soft_cap"


@dataclass(frozen=True)
class Experts:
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

    def __post_init__(self) -> None:
        if not 1 <= self.chosen <= len(self.gate):
            raise ValueError(f"A token cannot choose {self.chosen} of {len(self.gate)} experts")


@dataclass(frozen=True)
class Add:
    name = "add"


@dataclass(frozen=True)
class Multiply:
    name = "multiply"


@dataclass(frozen=True)
class Pick:
    """Keep the rows that need logits, `StepPlan.rows`."""

    name = "pick"


@dataclass(frozen=True)
class AllReduce:
    """The sum over the ranks of this stage."""

    name = "all_reduce"


@dataclass(frozen=True)
class AllGather:
    """Concatenate the columns of this stage's ranks, and drop the padding from `width` on."""

    width: int
    name = "all_gather"


@dataclass(frozen=True)
class Send:
    """Send every token's row to `rank`. The last node of each stage but the last."""

    rank: int
    name = "send"


@dataclass(frozen=True)
class Receive:
    """Receive what `rank` sends. The first node of each stage but the first."""

    rank: int
    name = "receive"


@dataclass(frozen=True)
class Transformers:
    """A whole model, as transformers runs it: the only node of its graph. It needs torch."""

    folder: str
    config: str
    """config.json with any overrides, as JSON."""
    remote_code: bool
    """Whether the model's class is defined by code in `folder`."""
    dummy: bool
    weights: tuple[Weight, ...]
    """For sizing only: transformers reads them."""
    name = "transformers"


Op = (
    Embed | Linear | RmsNorm | LayerNorm | Rope | Attention | Activation | Add | Multiply | Pick
    | Scale | SoftCap | Experts | AllReduce | AllGather | Send | Receive | Transformers
)  # fmt: skip


def _names(op_class: type) -> tuple[str, ...]:
    """An op's `name` is a constant, or else a property or field whose type is a `Literal`."""
    name = vars(op_class).get("name")
    if isinstance(name, property):
        return get_args(get_type_hints(name.fget)["return"])
    return (name,) if name else get_args(get_type_hints(op_class)["name"])


OPS = frozenset(name for op_class in get_args(Op) for name in _names(op_class))
"""Every `Op.name`. A new variant of an op gets a new name, so no worker meets it unprepared."""


def weights_of(op: Op) -> list[Weight]:
    """The weights in an op's fields, each of which may hold one weight or a tuple of them."""
    groups = (value if isinstance(value, tuple) else (value,) for value in vars(op).values())
    return [value for group in groups for value in group if isinstance(value, Weight)]
