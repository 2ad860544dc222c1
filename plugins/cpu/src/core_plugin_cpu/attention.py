"""The attention backend: the KV cache's page size, and the native attention instruction."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from core.plugin import (
    Attention,
    Batch,
    CacheTensor,
    ChunkedAttention,
    DType,
    EncoderAttention,
    LatentAttention,
    LookaheadAttention,
    Op,
    RangeAttention,
    Settings,
    SinkAttention,
)
from core_plugin_cpu.builder import Builder, Value
from core_plugin_cpu.instructions import CachePlace
from core_plugin_cpu.native import NONE, PANEL

PAGE = 16
"""Positions in a page, and so the unit of block sizes. `csrc/layout.h` describes a page."""
BYTE_GROUP = 32
"""The dimensions that share a 16-bit scale, in an int8 cache."""
MAX_POSITION = 2**30

GroupedQuery = Attention | SinkAttention | ChunkedAttention | LookaheadAttention
WholeText = EncoderAttention | RangeAttention


class HeadNorms(NamedTuple):
    """Vector ids of the per-head RMS norm weights for q and k, applied before RoPE; or NONE."""

    q_norm: int = NONE
    k_norm: int = NONE
    epsilon: float = 0.0


class Layer(NamedTuple):
    """What `attend` is given in place of a cache."""

    out: Value
    cache: CachePlace
    stores: bool
    """False if an earlier layer has stored the same keys and values."""
    angles: Value | None
    """RoPE angles. If given, the attention kernel rotates q and k itself."""
    norms: HeadNorms
    only_picked: bool
    """Whether only the rows that need logits are ever read."""


def cache_dtype(settings: Settings) -> DType:
    """The format in which attention multiplies keys and values, and as a rule holds them."""
    return "float16" if settings.kv_cache_dtype == "float16" else settings.dtype


def page_tensor(op: Op, blocks: int, settings: Settings) -> CacheTensor:
    """The cache of any kind of attention. Latent attention has one head, and stores no values."""
    if isinstance(op, LatentAttention):
        heads, keys, values = 1, op.latent_size + op.rope_size, 0
    else:
        assert isinstance(op, GroupedQuery), f"{op.name} is not among this plugin's ops"
        heads, keys, values = op.kv_heads, op.head_size, op.head_size
    pages = blocks, heads, settings.block_size // PAGE
    if settings.kv_cache_dtype == "int8":  # Counted in units of two bytes.
        groups = -(-keys // BYTE_GROUP) + -(-values // BYTE_GROUP)
        return CacheTensor((*pages, groups * (BYTE_GROUP + 2) // 2, PAGE), "bfloat16")
    dtype = cache_dtype(settings)
    keys += keys % 2 if dtype != "float32" else 0
    return CacheTensor((*pages, keys + -(-values // PAGE) * PAGE, PAGE), dtype)


def emit_attention(
    op: GroupedQuery, q: Value, k: Value, v: Value, layer: Layer, ahead: Value | None = None
) -> Value:
    fields: dict[str, Any] = layer.norms._asdict()
    if layer.stores:
        fields |= {"k": k, "v": v}
    if isinstance(op, ChunkedAttention):
        fields["chunk"] = min(op.chunk, MAX_POSITION)
    else:
        fields["window"] = min(op.window or 0, MAX_POSITION)
    if isinstance(op, SinkAttention):
        fields["sinks"] = q.builder.vector(op.sinks)
    return q.builder.emit(
        "Attention",
        layer.out,
        label=None if isinstance(op, Attention) else op.name,
        q=q,
        angles=layer.angles,
        ahead=ahead,
        heads=op.heads,
        kv_heads=op.kv_heads,
        head_size=op.head_size,
        scale=op.scale,
        soft_cap=op.soft_cap if isinstance(op, Attention) else None,
        only_picked=layer.only_picked,
        cache=layer.cache,
        **fields,
    )


def encoder_fields(op: WholeText, builder: Builder) -> dict[str, Any]:
    """The arguments of the instruction that come from the op."""
    fields = {name: getattr(op, name) for name in ("heads", "kv_heads", "head_size", "scale")}
    if isinstance(op, RangeAttention):
        return fields
    fields["radius"] = MAX_POSITION if op.radius is None else min(op.radius, MAX_POSITION)
    if (bias := op.bias) is not None:
        ends = (0, 0), (PANEL, PANEL)
        fields["bias"] = builder.derived(lambda read: np.pad(read(bias)[:, ::-1], ends, "edge"))
        fields["reach"] = bias.shape[1] // 2
    return fields


class PagedAttention:
    """`attend` runs once, at load, and writes the instruction that every step then runs."""

    def cache(self, op: Attention, blocks: int, settings: Settings) -> tuple[CacheTensor, ...]:
        return (page_tensor(op, blocks, settings),)

    def prepare(self, batch: Batch) -> tuple[NDArray[Any], ...]:
        return batch.starts, batch.cached, batch.block_table

    def attend(
        self,
        op: Attention,
        q: Value,
        k: Value,
        v: Value,
        cache: tuple[Layer],
        meta: tuple[()],
    ) -> Value:
        return emit_attention(op, q, k, v, *cache)
