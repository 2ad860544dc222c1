"""Paged attention by our Triton kernels, or by a vendor's library that matches the reference."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from core.plugin import Attention, Batch, CacheTensor, Graph, LookaheadAttention, Settings
from core.reference import TorchAttention, check_attention
from core_gpu_kernels.attention.libraries import Library, Sequences
from core_gpu_kernels.attention.ops import AttentionKernels, Tensors
from core_gpu_kernels.attention.work import Planner, cache_slots
from core_gpu_kernels.kernels.attention import Work
from core_gpu_kernels.kernels.paging import Cache, write
from core_gpu_kernels.tuning import Tuning

log = logging.getLogger(__name__)

Arrays = tuple[NDArray[Any], ...]

CHECKED_WINDOW = 7
"""The sliding window for kernel checks: a model's own is longer than the check's context."""


class PagedAttention:
    """The cache is that of `TorchAttention`: K and V, and in FP8 their scales.

    Args:
        tuning: The launch settings, or a function that gives them once the device has started.
        libraries: What `select` may choose from, the best first.
    """

    def __init__(
        self, tuning: Tuning | Callable[[], Tuning], libraries: Sequence[Library] = ()
    ) -> None:
        self._given, self._libraries = tuning, libraries
        self._adapter: Callable[..., Tensor] | None = None
        self.description = "Triton attention"

    @functools.cached_property
    def tuning(self) -> Tuning:
        return self._given() if callable(self._given) else self._given

    @functools.cached_property
    def _kernels(self) -> AttentionKernels:
        return AttentionKernels(self.tuning)

    def select(self, graph: Graph, settings: Settings, device: str) -> None:
        """Take the first library that is installed and matches the reference on every layer.

        No library is batch invariant. Call this inside the device's scope, before any step.
        """
        self._kernels = AttentionKernels.of(self.tuning, settings)
        self._adapter, self.description = None, "Triton attention"
        ops = dict.fromkeys(
            replace(op, window=op.window and min(op.window, CHECKED_WINDOW))
            for op in graph.attentions.values()
        )
        for library in self._libraries if ops and not settings.batch_invariant else ():
            if not library.suits(settings):
                continue
            try:
                function = library.find()
            except Exception as error:  # Built for another torch, it may raise anything.
                log.warning("Not using %s: importing it raised %r", library.name, error)
                continue
            if function is None:
                continue
            if settings.kv_cache_dtype != "auto":
                log.warning("Not using %s: it cannot read an FP8 cache's scales", library.name)
                continue
            self._adapter = functools.partial(library.adapter, function)
            faults = (check_attention(self, op, settings, device) for op in ops)
            if not (fault := next(filter(None, faults), None)):
                self.description = library.name
                return
            self._adapter = None
            log.warning("Not using %s: it %s", library.name, fault)

    def cache(self, op: Attention, blocks: int, settings: Settings) -> tuple[CacheTensor, ...]:
        return TorchAttention().cache(op, blocks, settings)

    def preparer(self, op: Attention | LookaheadAttention) -> Callable[[Batch], Arrays]:
        planner = self._kernels.planner(op)
        return LibraryPlanner(planner) if self._adapter and isinstance(op, Attention) else planner

    def attend(
        self, op: Attention, q: Tensor, k: Tensor, v: Tensor, cache: Tensors, meta: Tensors
    ) -> Tensor:
        return self.rope_attend(op, q, k, v, cache, meta, None, None)

    def rope_attend(
        self,
        op: Attention,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cache: Tensors,
        meta: Tensors,
        cos: Tensor | None,
        sin: Tensor | None,
    ) -> Tensor:
        q = write(self.tuning, op.kv_heads, q, k, v, Cache(*cache), meta[0], cos, sin)
        return self.attend_written(op, q, cache, meta)

    def attend_written(self, op: Attention, q: Tensor, cache: Tensors, meta: Tensors) -> Tensor:
        if self._adapter is None or len(meta) == len(Work._fields):
            return self._kernels.written(op, q, cache, meta)
        heads = q.view(q.shape[0], op.heads, op.head_size)
        return self._adapter(op, heads, *cache, Sequences(*meta[1:])).reshape(q.shape)

    def attend_ahead(
        self,
        op: LookaheadAttention,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        ahead: Tensor,
        cache: Tensors,
        meta: Tensors,
    ) -> Tensor:
        """No vendor's library has this mask."""
        write(self.tuning, op.kv_heads, q, k, v, Cache(*cache), meta[0])
        return self._kernels.written(op, q, cache, meta, ahead)


@dataclass(frozen=True)
class LibraryPlanner:
    """A library's launches depend on the batch, so it gets only the steps that no graph holds."""

    padded: Planner

    def __call__(self, batch: Batch) -> Arrays:
        if batch.shape:
            return self.padded(batch)
        lengths = np.diff(batch.starts) + batch.cached
        return cache_slots(batch), batch.starts, lengths, batch.block_table
