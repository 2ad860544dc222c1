"""How a worker asks for static shapes."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Buckets:
    """The sizes that a worker with static shapes compiles. An empty tuple means powers of two."""

    default_max_model_len: int | None = None
    """Unless the user sets `max_model_len`, a longer context is cut to this, with a warning."""
    prefill_tokens: tuple[int, ...] = ()
    prefill_context: tuple[int, ...] = ()
    """Context lengths in tokens, including the chunk that is being prefilled."""
    decode_sequences: tuple[int, ...] = ()
    decode_context: tuple[int, ...] = ()
    decode_only: bool = False
    """Pad only the decode steps that fit a bucket. Other steps run unpadded, and may be mixed."""
    summed_context: bool = False
    """`decode_context` is the sum over a step's sequences, for attention over one flat list of
    blocks. Each sequence counts its whole blocks, shared or not. A step that exceeds the largest
    bucket is split into several.
    """
