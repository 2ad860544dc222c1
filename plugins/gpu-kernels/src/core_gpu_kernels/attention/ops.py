"""Each of core's ops of attention, as a case of the one kernel."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from core.plugin import (
    Attention,
    ChunkedAttention,
    DType,
    EncoderAttention,
    LatentAttention,
    LookaheadAttention,
    RangeAttention,
    Settings,
    SinkAttention,
)
from core.reference import CachedKernel
from core_gpu_kernels.attention.work import Planner
from core_gpu_kernels.kernels.attention import (
    FAR,
    LARGEST_HEAD,
    Schedule,
    Sight,
    Work,
    attend,
    columns,
    scoring,
)
from core_gpu_kernels.kernels.head_products import by_head
from core_gpu_kernels.kernels.paging import Cache, write
from core_gpu_kernels.tuning import SMALLEST_DOT, Tile, Tuning, tiles

Tensors = tuple[Tensor, ...]

MOST_PROGRAMS = 480
"""For one KV head. Any more would leave a long context's parts too small, and too many to merge."""
SEGMENT_SLOTS = 1024
"""For batch-invariant results, the most segments of a step that are spread over programs."""


@dataclass(frozen=True)
class AttentionKernels:
    """The tiles of the defaults serve any dtype and cache."""

    tuning: Tuning
    dtype: DType = "float32"
    fp8_cache: bool = False
    batch_invariant: bool = False

    @classmethod
    def of(cls, tuning: Tuning, settings: Settings) -> AttentionKernels:
        fp8_cache = settings.kv_cache_dtype == "fp8"
        return cls(tuning, settings.dtype, fp8_cache, settings.batch_invariant)

    def offered(self) -> dict[str, CachedKernel]:
        """Those for the ops that no attention backend sees."""
        names = [f"{kind}_attention" for kind in ("sink", "chunked", "latent", "encoder", "range")]
        return {name: CachedKernel(getattr(self, name), self.planner) for name in names}

    def planner(self, op: Any) -> Planner:
        is_latent, sight = isinstance(op, LatentAttention), _sight(op)
        kv_heads, size = (1, op.latent_size) if is_latent else (op.kv_heads, op.head_size)
        if isinstance(op, LookaheadAttention) and self.batch_invariant:
            sight = sight._replace(after=FAR)  # A part that ran on would hold several segments.
        paged = not isinstance(op, EncoderAttention | RangeAttention)
        return _planner(self, op.heads // kv_heads, kv_heads, size, sight, paged)

    def written(
        self,
        op: Attention | LookaheadAttention,
        q: Tensor,
        cache: Tensors,
        meta: Tensors,
        ahead: Tensor | None = None,
    ) -> Tensor:
        """Attention to a cache that has this step's keys already."""
        cap = op.soft_cap if isinstance(op, Attention) else None
        return self._attend(op, q, cache, meta, cap=cap, reach=ahead)

    def sink_attention(
        self,
        op: SinkAttention,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor,
        cache: Tensors,
        meta: Tensors,
    ) -> Tensor:
        write(self.tuning, op.kv_heads, q, k, v, Cache(*cache), meta[0])
        return self._attend(op, q, cache, meta, sinks=sinks)

    def chunked_attention(
        self, op: ChunkedAttention, q: Tensor, k: Tensor, v: Tensor, cache: Tensors, meta: Tensors
    ) -> Tensor:
        write(self.tuning, op.kv_heads, q, k, v, Cache(*cache), meta[0])
        return self._attend(op, q, cache, meta)

    def latent_attention(
        self,
        op: LatentAttention,
        q: Tensor,
        q_rope: Tensor,
        latent: Tensor,
        k_rope: Tensor,
        key_up: Tensor,
        value_up: Tensor,
        cache: Tensors,
        meta: Tensors,
    ) -> Tensor:
        """Absorbs both matrices into the queries' side, so that all heads attend to the latents."""
        write(self.tuning, 1, q, latent, k_rope, Cache(*cache), meta[0])
        heads = op.heads, -1, op.latent_size
        absorbed = by_head(self.tuning, q, key_up.view(heads))
        mixed = self._attend(op, absorbed, cache, meta, q_rope)
        return by_head(self.tuning, mixed, value_up.view(heads).transpose(1, 2))

    def encoder_attention(
        self,
        op: EncoderAttention,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        bias: Tensor | None,
        cache: Tensors,
        meta: Tensors,
    ) -> Tensor:
        return self._attend(op, q, (k, v), meta, bias=bias)

    def range_attention(
        self,
        op: RangeAttention,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        reach: Tensor,
        cache: Tensors,
        meta: Tensors,
    ) -> Tensor:
        return self._attend(op, q, (k, v), meta, reach=reach)

    def _attend(
        self,
        op: Any,
        q: Tensor,
        source: Tensors,
        meta: Tensors,
        q_rope: Tensor | None = None,
        **terms: Any,
    ) -> Tensor:
        if (size := q.shape[1] // op.heads) > LARGEST_HEAD:
            raise NotImplementedError(f"no tile holds {size} columns, but only {LARGEST_HEAD}")
        planner, scores = self.planner(op), scoring(op.scale, _sight(op), **terms)
        schedules, heads = (planner.short, planner.long), (op.heads, planner.kv_heads)
        return attend(self.tuning, schedules, heads, scores, q, Cache(*source), Work(*meta), q_rope)


def _sight(op: Any) -> Sight:
    if isinstance(op, ChunkedAttention):
        return Sight(chunk=min(op.chunk, FAR))
    if isinstance(op, EncoderAttention):
        radius = FAR if op.radius is None else min(op.radius, FAR)
        return Sight(radius, radius)
    if isinstance(op, RangeAttention):
        return Sight(op.longest, op.longest)
    window = getattr(op, "window", None)
    return Sight(FAR if window is None else min(window - 1, FAR))


@functools.cache
def _planner(
    kernels: AttentionKernels, group: int, kv_heads: int, size: int, sight: Sight, paged: bool
) -> Planner:
    tuning = kernels.tuning

    def schedule(tile: Tile, resident: int) -> Schedule:
        tile = _fit(tile, columns(size), 4 if kernels.dtype == "float32" else 2)
        if not paged:  # No stage goes on a block table.
            tile = tile._replace(stages=tiles(tile.stages, 2))
        programs = min(max(resident * tuning.processors // kv_heads, 1), MOST_PROGRAMS)
        if kernels.batch_invariant:
            return Schedule(tile, programs, SEGMENT_SLOTS if programs > 1 else 1, tuning.segment)
        return Schedule(tile, programs, 2 * programs, None)

    short = schedule(tuning.decode, tuning.resident)
    prefill = tuning.prefill
    if kernels.fp8_cache and paged:  # Its codes are expanded in registers.
        prefill = prefill._replace(columns=prefill.columns // 2)
    # Until a GPU has shown that the two tiles round alike, the same bits take the same tile.
    long = short if kernels.batch_invariant else schedule(prefill, 1)
    return Planner(group, kv_heads, sight, paged, short, long)


def _fit(tile: Tile, columns: int, itemsize: int) -> Tile:
    """Shrink the tile for wider heads and float32, which need more registers and shared memory."""
    excess = max(columns // 128, 1) * (4 if itemsize > 2 else 1)
    rows, keys = (max(side // excess, SMALLEST_DOT) for side in tile[:2])
    stages = min(tile.stages, 2) if columns * itemsize > 1024 else tile.stages
    return Tile(rows, keys, max(tile.warps, 8) if columns > 128 else tile.warps, stages)
