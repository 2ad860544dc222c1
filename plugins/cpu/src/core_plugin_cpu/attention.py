"""The attention backend: the KV cache's page size, and the native attention instruction."""

from __future__ import annotations

from typing import Any, NamedTuple

from numpy.typing import NDArray

from core.plugin import Attention, Batch, CacheTensor, Settings
from core_plugin_cpu.builder import Value
from core_plugin_cpu.native import NONE, Opcode

PAGE = 16
"""Positions in a page, and so the unit of block sizes. `csrc/layout.h` describes a page."""
BYTE_GROUP = 32
"""The dimensions that share a 16-bit scale, in an int8 cache."""


class HeadNorms(NamedTuple):
    """Vector ids of the per-head RMS norm weights for q and k, applied before RoPE; or NONE."""

    q_norm: int = NONE
    k_norm: int = NONE
    epsilon: float = 0.0


class Layer(NamedTuple):
    """What `attend` is given in place of a cache."""

    out: Value
    cache_offset: int
    """Byte offset of this layer's pages within each block."""
    angles: Value | None
    """RoPE angles. If given, the attention kernel rotates q and k itself."""
    norms: HeadNorms
    only_picked: bool
    """Whether only the rows that need logits are ever read."""
    byte_cache: bool


class PagedAttention:
    """`attend` runs once, at load, and writes the instruction that every step then runs."""

    def cache(self, op: Attention, blocks: int, settings: Settings) -> tuple[CacheTensor, ...]:
        keys = op.head_size + (op.head_size % 2 if settings.dtype != "float32" else 0)
        values = -(-op.head_size // PAGE) * PAGE
        pages = settings.block_size // PAGE
        if settings.kv_cache_dtype == "int8":  # Counted in units of two bytes.
            each = -(-op.head_size // BYTE_GROUP) * (BYTE_GROUP + 2)
            return (CacheTensor((blocks, op.kv_heads, pages, each, PAGE), "bfloat16"),)
        return (CacheTensor((blocks, op.kv_heads, pages, keys + values, PAGE), settings.dtype),)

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
        (layer,) = cache
        return q.builder.emit(
            Opcode.ATTENTION,
            *(layer.out, q, k, v, layer.angles),
            heads=op.heads,
            kv_heads=op.kv_heads,
            head_size=op.head_size,
            window=min(op.window or 0, 2**30),
            scale=op.scale,
            amount=op.soft_cap or 0.0,
            only_picked=layer.only_picked,
            byte_cache=layer.byte_cache,
            cache_offset=layer.cache_offset,
            **layer.norms._asdict(),
        )
