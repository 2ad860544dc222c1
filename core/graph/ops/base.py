"""What every op states about itself. The passes read these facts, and not an op's type."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from core.weights.weight import Weight

Weights = Weight | tuple[Weight, ...]
"""A field that becomes one device tensor. A tuple is stacked along a new first dimension."""


@dataclass(frozen=True)
class Paged:
    """A cache with an entry for each token, kept in blocks."""

    widths: tuple[int, ...]
    """The width of each value that a token stores, such as its keys and its values."""
    window: int | None = None
    """If set, a token reads only so many positions, its own included. Older blocks are freed."""


@dataclass(frozen=True)
class State:
    """A cache of float32 tensors for each sequence, whatever its length. They start as zeros."""

    shapes: tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class WholeSequence:
    """A cache of nothing. A token reads its whole sequence, which therefore comes in one step."""


Cache = Paged | State | WholeSequence


@dataclass(frozen=True)
class ByColumn:
    """Each run of `size` output columns depends only on the same columns of the inputs.

    With a size of 1, the op's weights have a row for each column. Otherwise all runs share them.
    """

    size: int = 1
    whole_inputs: int = 0
    """So many of the last inputs are not divided: every run reads all of their columns."""


@dataclass(frozen=True)
class ByHead:
    """Each output head depends only on its own head of each input.

    The op's field `heads` counts the output's heads, and its weights' rows are in their order.
    """

    inputs: tuple[str | None, ...]
    """For each input, the field that counts its heads, or None if all heads read the whole input.
    With fewer than `heads`, consecutive output heads share one.
    """


@dataclass(frozen=True)
class ByInner:
    """The output is a sum over an inner dimension, as an MLP's is. Each list names fields."""

    rows: tuple[str, ...]
    """The weights whose rows lie along the inner dimension."""
    columns: tuple[str, ...]
    once: tuple[str, ...] = ()
    """The biases of the output, which only one rank may add."""


Split = ByColumn | ByHead | ByInner


class Op:
    """The base of every op. An op is a frozen dataclass, and every value has one row a token.

    A worker runs it with its own kernel if it has one, or else by `decompose` or `reference`.
    """

    if TYPE_CHECKING:

        @property
        def name(self) -> str:
            """The name by which a backend offers a kernel."""

    decompose: ClassVar[Callable[..., Any] | None] = None
    """`decompose(self, *inputs)` returns the same value as a node built of other ops."""
    reference: ClassVar[Callable[..., Any] | None] = None
    """`reference(self, *inputs, *weights)` computes the op in torch. Core's own references are in
    `core.reference.KERNELS` instead, so that a graph can be built without torch.
    """
    reads_positions: ClassVar[bool] = False
    """Whether its kernel takes each token's position, after the inputs."""
    float32_vectors: ClassVar[bool] = True
    """Whether its kernel gets one-dimensional weights in float32, whatever the model's dtype."""

    @property
    def cache(self) -> Cache | None:
        """What it keeps between steps. Without a cache, a row must not depend on any other row."""
        return None

    @property
    def split(self) -> Split | None:
        """How tensor parallelism may divide it. With None, every rank computes all of it."""
        return None

    @property
    def row_wise(self) -> bool:
        """Whether it may run on only the rows that need logits."""
        return self.cache is None and not self.reads_positions


@functools.cache
def _annotated_as_weights(op_class: type) -> tuple[str, ...]:
    fields = dataclasses.fields(op_class)
    return tuple(f.name for f in fields if re.search(r"\bWeights?\b", str(f.type)))


def weight_fields(op: Op) -> dict[str, Weights | None]:
    """The fields that are annotated as weights, in order. A kernel takes them after its inputs."""
    op_class: type = type(op)
    return {name: getattr(op, name) for name in _annotated_as_weights(op_class)}


def change_weights(op: Op, change: Callable[[Weight], Weight], names: Iterable[str]) -> Op:
    """A copy of `op`, with `change` applied to each weight in the fields `names`."""
    fields = {
        name: tuple(map(change, value)) if isinstance(value, tuple) else change(value)
        for name in names
        if (value := getattr(op, name))
    }
    return change_fields(op, fields)


def change_fields(op: Any, fields: dict[str, Any]) -> Op:
    changed: Op = dataclasses.replace(op, **fields) if fields else op
    return changed


def as_tuple(weights: Weights | None) -> tuple[Weight, ...]:
    """The weights in a field, whether it holds one, a tuple of them or none."""
    return weights if isinstance(weights, tuple) else (weights,) if weights else ()


def weights_of(op: Op) -> list[Weight]:
    return [weight for field in weight_fields(op).values() for weight in as_tuple(field)]
