"""Core's own ops. A model plugin may add more, as subclasses of `Op`."""

from __future__ import annotations

from typing import get_args, get_type_hints

from core.graph.ops.attention import (
    Attention,
    ChunkedAttention,
    EncoderAttention,
    GroupedQuery,
    LatentAttention,
    LookaheadAttention,
    RangeAttention,
    SinkAttention,
)
from core.graph.ops.base import (
    ByColumn,
    ByHead,
    ByInner,
    Cache,
    Op,
    Paged,
    State,
    Weights,
    WholeSequence,
    as_tuple,
    change_fields,
    change_weights,
    weight_fields,
    weights_of,
)
from core.graph.ops.basic import (
    Activation,
    ActivationKind,
    Add,
    Embed,
    Input,
    LayerNorm,
    Linear,
    Multiply,
    Output,
    Pick,
    RmsNorm,
    Rope,
    Scale,
    ScaleByPosition,
    ScaleColumns,
    Sigmoid,
    SoftCap,
    Transformers,
)
from core.graph.ops.collectives import AllGather, AllReduce, Receive, Send
from core.graph.ops.lora import Lora
from core.graph.ops.moe import ClampedSwiGlu, Experts, Route, RoutedExperts
from core.graph.ops.recurrent import CausalConv, GatedDelta, SsmScan
from core.graph.ops.vision import AxialRope, Concat, PickGroups, ReplaceRows

__all__ = [
    "OPS", "Activation", "ActivationKind", "Add", "AllGather", "AllReduce", "Attention",
    "AxialRope", "ByColumn", "ByHead", "ByInner", "Cache", "CausalConv", "ChunkedAttention",
    "ClampedSwiGlu", "Concat", "Embed", "EncoderAttention", "Experts", "GatedDelta", "GroupedQuery",
    "Input", "LatentAttention", "LayerNorm", "Linear", "LookaheadAttention", "Lora", "Multiply",
    "Op", "Output", "Paged", "Pick", "PickGroups", "RangeAttention", "Receive", "ReplaceRows",
    "RmsNorm", "Rope", "Route", "RoutedExperts", "Scale", "ScaleByPosition", "ScaleColumns", "Send",
    "Sigmoid", "SinkAttention", "SoftCap", "SsmScan", "State", "Transformers", "Weights",
    "WholeSequence", "as_tuple", "change_fields", "change_weights", "weight_fields", "weights_of",
]  # fmt: skip


def _names(op_class: type) -> tuple[str, ...]:
    """An op's `name` is a constant, or else a property or field whose type is a `Literal`."""
    name = vars(op_class).get("name")
    if isinstance(name, property):
        return get_args(get_type_hints(name.fget)["return"])
    return (name,) if name else get_args(get_type_hints(op_class).get("name"))


OPS = frozenset(
    name for kind in Op.__subclasses__() + GroupedQuery.__subclasses__() for name in _names(kind)
)
"""The names of core's ops. A new variant gets a new name, so no worker meets it unprepared."""
