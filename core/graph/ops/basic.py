"""The ops without a cache: embeddings, products, norms and functions of single values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from core.graph.ops.base import ByColumn, Op
from core.weights.weight import Weight

ActivationKind = Literal["silu", "gelu", "gelu_tanh", "relu"]


@dataclass(frozen=True)
class Embed(Op):
    """Row `token + offset`, or `position + offset`, of a table.

    A `partial` table is one rank's shard, and gives zeros for a row that lies outside it.
    """

    table: Weight
    by: Literal["token", "position"] = "token"
    offset: int = 0
    partial: bool = False
    row_wise = False

    @property
    def name(self) -> Literal["embed", "partial_embed"]:
        return "partial_embed" if self.partial else "embed"


@dataclass(frozen=True)
class Linear(Op):
    """`x @ weight.T + bias`, with a weight of [outputs, inputs]."""

    weight: Weight
    bias: Weight | None = None
    name = "linear"
    float32_vectors = False


@dataclass(frozen=True)
class RmsNorm(Op):
    """`x / sqrt(mean(x * x) + eps) * (offset + weight)`, in float32, the last sum included.

    The mean is over the row or, `per_head`, over each run of `weight.size` columns.
    """

    weight: Weight
    eps: float
    offset: float = 0.0
    per_head: bool = False
    float32_vectors = False

    @property
    def name(self) -> Literal["rms_norm", "offset_rms_norm", "head_rms_norm"]:
        if self.per_head:  # With any offset.
            return "head_rms_norm"
        return "offset_rms_norm" if self.offset else "rms_norm"

    @property
    def split(self) -> ByColumn | None:
        return ByColumn(self.weight.size) if self.per_head and self.weight.size > 1 else None


@dataclass(frozen=True)
class LayerNorm(Op):
    weight: Weight
    bias: Weight
    eps: float
    name = "layer_norm"
    float32_vectors = False


@dataclass(frozen=True)
class Rope(Op):
    """In each head, rotate the pair (i, i + n) by `position * frequencies[i]`, for n frequencies.

    The pairs are also multiplied by `scale`. Dimensions from 2n on pass through.
    """

    head_size: int
    frequencies: tuple[float, ...]
    scale: float = 1.0
    row_wise = False

    @property
    def name(self) -> Literal["rope", "scaled_rope"]:
        return "rope" if self.scale == 1 else "scaled_rope"

    @property
    def split(self) -> ByColumn:
        return ByColumn(self.head_size)

    def table(self, length: int) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Cosines and sines times `scale`, [length, n]. Angles are float32, as in training."""
        positions = np.arange(length, dtype=np.float32)
        angles = np.outer(positions, np.array(self.frequencies, np.float32))
        scale = np.float32(self.scale)
        return np.cos(angles) * scale, np.sin(angles) * scale


@dataclass(frozen=True)
class Activation(Op):
    name: ActivationKind
    split = ByColumn()


@dataclass(frozen=True)
class Sigmoid(Op):
    name = "sigmoid"
    split = ByColumn()


@dataclass(frozen=True)
class Scale(Op):
    factor: float
    name = "scale"
    split = ByColumn()


@dataclass(frozen=True)
class ScaleColumns(Op):
    """`x * weight`, with a weight for each column."""

    weight: Weight
    name = "scale_columns"
    split = ByColumn()


@dataclass(frozen=True)
class ScaleByPosition(Op):
    """`x * (1 + strength * log(1 + (position + offset) // period))`: attention's temperature."""

    period: int
    strength: float
    offset: int = 0
    name = "scale_by_position"
    split = ByColumn()
    reads_positions = True


@dataclass(frozen=True)
class SoftCap(Op):
    """`cap * tanh(x / cap)`."""

    cap: float
    name = "soft_cap"
    split = ByColumn()


@dataclass(frozen=True)
class Add(Op):
    name = "add"
    split = ByColumn()


@dataclass(frozen=True)
class Multiply(Op):
    name = "multiply"
    split = ByColumn()


@dataclass(frozen=True)
class Pick(Op):
    """Keep the rows that need logits, `StepPlan.rows`."""

    name = "pick"
    split = ByColumn()
    row_wise = False


@dataclass(frozen=True)
class Input(Op):
    """`StepPlan.inputs[label]`, with a row for each token. A plan without it gives zeros."""

    label: str
    exact: bool = False
    """Whether it holds whole numbers, and so stays in float32, whatever the model's dtype."""
    name = "input"
    row_wise = False


@dataclass(frozen=True)
class Output(Op):
    """Passes its input on, and also returns it as `StepResult.outputs[label]`."""

    label: str
    name = "output"
    row_wise = False


@dataclass(frozen=True)
class Transformers(Op):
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
    row_wise = False
