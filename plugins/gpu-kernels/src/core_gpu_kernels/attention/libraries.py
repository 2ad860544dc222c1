"""Vendors' attention kernels. They read our KV cache, after our kernel has written to it."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from core.plugin import Attention, Settings


class Sequences(NamedTuple):
    """An unpadded step's sequences, on the device, as int32."""

    starts: Tensor
    lengths: Tensor
    """Each sequence's context length, this step's tokens included."""
    table: Tensor


class Library(NamedTuple):
    name: str
    modules: tuple[str, ...]
    """The modules that hold the function in the library's releases, newest first."""
    function: str
    adapter: Callable[..., Tensor]
    """Takes the function, the op, q, the keys, the values and the sequences."""
    block_multiple: int = 1

    def suits(self, settings: Settings) -> bool:
        return settings.dtype != "float32" and settings.block_size % self.block_multiple == 0

    def find(self) -> Any:
        """The function, or None if it is not installed. A broken installation raises."""
        for name in self.modules:
            try:
                return getattr(importlib.import_module(name), self.function)
            except ModuleNotFoundError as error:
                if not f"{name}.".startswith(f"{error.name}."):
                    raise
        return None


def _common(op: Attention, q: Tensor, sequences: Sequences) -> dict[str, Any]:
    return {
        "cu_seqlens_q": sequences.starts,
        "max_seqlen_q": q.shape[0] - sequences.lengths.shape[0] + 1,  # A bound, from the shapes.
        "softmax_scale": op.scale,
        "causal": True,
        "window_size": (-1, -1) if op.window is None else (op.window - 1, 0),
        "softcap": op.soft_cap or 0.0,
    }


def _flash_attention_3(
    function: Any, op: Attention, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences
) -> Tensor:
    _, lengths, table = sequences
    result: Tensor = function(
        q, k, v, cache_seqlens=lengths, page_table=table, **_common(op, q, sequences)
    )
    return result


def _flash_attention_2(
    function: Any, op: Attention, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences
) -> Tensor:
    _, lengths, table = sequences
    result: Tensor = function(
        q,
        k,
        v,
        cu_seqlens_k=torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0)),
        max_seqlen_k=table.shape[1] * k.shape[1],
        block_table=table,
        **_common(op, q, sequences),
    )
    return result


def _aiter(
    function: Any, op: Attention, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences
) -> Tensor:
    _, lengths, table = sequences
    out = q.new_empty(q.shape)
    function(
        q=q,
        k=k,
        v=v,
        out=out,
        seqused_k=lengths,
        max_seqlen_k=table.shape[1] * k.shape[1],
        block_table=table,
        q_descale=None,
        k_descale=None,
        v_descale=None,
        **_common(op, q, sequences),
    )
    return out


FLASH_ATTENTION_3 = Library(
    "FlashAttention 3",
    ("flash_attn_3.flash_attn_interface", "flash_attn_interface"),
    "flash_attn_with_kvcache",
    _flash_attention_3,
)
FLASH_ATTENTION_2 = Library(
    "FlashAttention 2",
    ("flash_attn.flash_attn_interface",),
    "flash_attn_varlen_func",
    _flash_attention_2,
    block_multiple=256,
)
AITER = Library(
    "AITER",
    ("aiter.ops.triton.attention.unified_attention", "aiter.ops.triton.unified_attention"),
    "unified_attention",
    _aiter,
)
