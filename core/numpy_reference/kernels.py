"""The table of every numpy definition."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType

from core.numpy_reference import attention, moe, ops, recurrent
from core.numpy_reference.ops import Kernel

_ALL: tuple[Kernel, ...] = (
    ops.embed, ops.partial_embed, ops.linear, ops.rms_norm, ops.layer_norm, ops.rope,
    ops.axial_rope, ops.sigmoid, ops.silu, ops.gelu, ops.gelu_tanh, ops.relu, ops.scale,
    ops.scale_by_position, ops.soft_cap, ops.add, ops.multiply, ops.pick, ops.pick_joined,
    ops.pick_mean, ops.replace_rows, ops.concat, ops.lora,
    moe.route, moe.experts, moe.routed_experts,
    attention.attention, attention.sink_attention, attention.chunked_attention,
    attention.lookahead_attention, attention.encoder_attention, attention.range_attention,
    attention.latent_attention,
    recurrent.causal_conv, recurrent.gated_delta, recurrent.ssm_scan,
)  # fmt: skip
_VARIANTS: dict[str, Kernel] = {
    "offset_rms_norm": ops.rms_norm,
    "head_rms_norm": ops.rms_norm,
    "scaled_rope": ops.rope,
    "scale_columns": ops.multiply,
    "window_attention": attention.attention,
    "capped_attention": attention.attention,
}
DEFINITIONS: Mapping[str, Kernel] = MappingProxyType({k.__name__: k for k in _ALL} | _VARIANTS)
"""By op name, a function from float32 arrays to a float32 array of [rows, width].

It takes the op and its inputs; then the tokens, positions or rows, if it reads them; then its
weights. An op with a cache then takes a tuple of its cache arrays, and the `Batch`.
"""

NUMPY_OPS = frozenset({
    *DEFINITIONS, "input", "output", "all_reduce", "all_gather", "send", "receive",
})  # fmt: skip
"""The ops that `NumpyNodes` runs: all of core's but "transformers". It grows as they do."""
