"""The table of every reference kernel."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType

from core.plugin import Graph
from core.reference import encoder, lora, moe, ops, paged, recurrent, vision
from core.reference.ops import Kernel

_ALL: tuple[Kernel, ...] = (
    ops.embed, ops.partial_embed, ops.linear, ops.rms_norm, ops.layer_norm, ops.rope, ops.silu,
    ops.gelu, ops.gelu_tanh, ops.relu, ops.add, ops.multiply, ops.pick, ops.head_rms_norm,
    ops.scale, ops.soft_cap, ops.sigmoid, ops.scale_columns, ops.scale_by_position,
    moe.experts, moe.route, moe.routed_experts,
    paged.sink_attention, paged.chunked_attention, paged.latent_attention,
    paged.lookahead_attention, encoder.encoder_attention, encoder.range_attention, lora.lora,
    vision.axial_rope, vision.replace_rows, vision.pick_joined, vision.pick_mean, vision.concat,
    recurrent.causal_conv, recurrent.gated_delta, recurrent.ssm_scan,
)  # fmt: skip
_VARIANTS: dict[str, Kernel] = {"offset_rms_norm": ops.rms_norm, "scaled_rope": ops.rope}
KERNELS: Mapping[str, Kernel] = MappingProxyType({k.__name__: k for k in _ALL} | _VARIANTS)
"""The kernels by op name. `Attention` and the collectives are separate parts of a backend.

A kernel takes the op, its inputs, the positions if it reads them, and its weights. An op with a
cache then takes two tuples: its cache tensors, and its `meta`.
"""


def references(graph: Graph) -> dict[str, Kernel]:
    """`KERNELS`, and the references of any ops that a model plugin has put in `graph`."""
    own = {node.op.name: kernel for node in graph.nodes if (kernel := type(node.op).reference)}
    return {**KERNELS, **own}
