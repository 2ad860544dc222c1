"""The attention ops. Only `Attention` goes to every attention backend.

Every other kind is a class of its own, since an `attend` that predates a field would ignore it.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from core.graph.ops.base import ByHead, Op, Paged, WholeSequence
from core.weights.weight import Weight


@dataclass(frozen=True)
class GroupedQuery(Op):
    """The base of the ops on (q, k, v). Query head h reads KV head `h // (heads // kv_heads)`."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    split = ByHead(("heads", "kv_heads", "kv_heads"))

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.heads} heads cannot share {self.kv_heads} KV heads evenly")

    def _keys_and_values(self, window: int | None) -> Paged:
        return Paged((self.kv_heads * self.head_size,) * 2, window)


@dataclass(frozen=True)
class Attention(GroupedQuery):
    """Causal attention of (q, k, v), which also writes k and v to this node's own cache.

    With a window, a token sees that many positions, its own included. With a `soft_cap`, each
    score, once scaled and before it is masked, becomes `soft_cap * tanh(score / soft_cap)`.
    """

    window: int | None = None
    soft_cap: float | None = None

    @property
    def name(self) -> Literal["attention", "window_attention", "capped_attention"]:
        if self.soft_cap is not None:  # With a window or without.
            return "capped_attention"
        return "attention" if self.window is None else "window_attention"

    @property
    def cache(self) -> Paged:
        return self._keys_and_values(self.window)


@dataclass(frozen=True)
class SinkAttention(GroupedQuery):
    """Like `Attention`, but each head's softmax has one more score, its sink, with no value."""

    sinks: Weight
    """[heads]. They are not multiplied by `scale`."""
    window: int | None = None
    name = "sink_attention"

    @property
    def cache(self) -> Paged:
        return self._keys_and_values(self.window)


@dataclass(frozen=True)
class ChunkedAttention(GroupedQuery):
    """Like `Attention`, but a token sees only the positions with its own `position // chunk`."""

    chunk: int
    name = "chunked_attention"

    @property
    def cache(self) -> Paged:
        return self._keys_and_values(self.chunk)


@dataclass(frozen=True)
class LookaheadAttention(GroupedQuery):
    """Like `Attention`, of (q, k, v, ahead), but a token also sees the next `ahead` positions.

    `ahead` has one column, and those positions are in the same step. A window bounds only the
    earlier positions: a token at p sees those above `p - window`, up to `p + ahead`.
    """

    window: int | None = None
    name = "lookahead_attention"
    split = ByHead(("heads", "kv_heads", "kv_heads", None))

    @property
    def cache(self) -> Paged:
        return self._keys_and_values(self.window)

    @property
    def causal(self) -> Attention:
        """What it is where `ahead` is 0."""
        return Attention(self.heads, self.kv_heads, self.head_size, self.scale, self.window)


@dataclass(frozen=True)
class RangeAttention(GroupedQuery):
    """Attention of (q, k, v, reach), in which row r sees the rows from `r - before` to `r + after`.

    Those two are the columns of `reach`. The rows are all of r's own sequence.
    """

    longest: int
    """The most rows that any row sees."""
    name = "range_attention"
    split = ByHead(("heads", "kv_heads", "kv_heads", None))

    @property
    def cache(self) -> WholeSequence:
        return WholeSequence()


@dataclass(frozen=True)
class EncoderAttention(GroupedQuery):
    """Attention in which a token sees both the earlier and the later tokens of its sequence."""

    radius: int | None = None
    """If set, a token sees only so many positions on each side."""
    bias: Weight | None = None
    """[heads, 2r + 1]. Column r + d is added to the scaled score of a key that lies d positions
    after its query. A key that is further than r away takes the nearest column.
    """
    name = "encoder_attention"

    @property
    def cache(self) -> WholeSequence:
        return WholeSequence()


@dataclass(frozen=True)
class LatentAttention(Op):
    """Multi-head latent attention (MLA) of (q, q_rope, latent, k_rope). It caches the last two.

    Head h has the key `key_up[h] @ latent` and the value `value_up[h] @ latent`, and scores
    `scale * (q[h] . key + q_rope[h] . k_rope)`. RoPE has already been applied to its inputs.
    """

    heads: int
    rope_size: int
    scale: float
    key_up: Weight
    """[heads * key_size, latent_size]."""
    value_up: Weight
    """[heads * value_size, latent_size]."""
    name = "latent_attention"
    split = ByHead(("heads", "heads", None, None))

    @property
    def latent_size(self) -> int:
        return self.key_up.shape[1]

    @property
    def key_size(self) -> int:
        return self.key_up.shape[0] // self.heads

    @property
    def value_size(self) -> int:
        return self.value_up.shape[0] // self.heads

    @property
    def cache(self) -> Paged:
        return Paged((self.latent_size, self.rope_size))
