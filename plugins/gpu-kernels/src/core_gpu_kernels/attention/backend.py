"""Paged attention by our Triton kernels, or by a vendor's library that matches the reference."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray
from torch import Tensor

from core.plugin import Attention, Batch, CacheTensor, Graph, LookaheadAttention, Settings
from core.reference import TorchAttention, check_attention
from core_gpu_kernels.attention.libraries import Library
from core_gpu_kernels.kernels.attention import attend
from core_gpu_kernels.kernels.paging import Sequences, write
from core_gpu_kernels.tuning import Tuning

log = logging.getLogger(__name__)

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
        self._batch_invariant = False
        self._adapter: Callable[..., Tensor] | None = None
        self.description = "Triton attention"

    @functools.cached_property
    def tuning(self) -> Tuning:
        return self._given() if callable(self._given) else self._given

    def select(self, graph: Graph, settings: Settings, device: str) -> None:
        """Take the first library that is installed and matches the reference on every layer.

        No library is batch invariant. Call this inside the device's scope, before any step.
        """
        self._batch_invariant = settings.batch_invariant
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

    def prepare(self, batch: Batch) -> tuple[NDArray[Any], ...]:
        starts = batch.starts
        return starts, starts[1:] - starts[:-1] + batch.cached, batch.block_table

    def attend(
        self,
        op: Attention,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cache: tuple[Tensor, ...],
        meta: tuple[Tensor, ...],
    ) -> Tensor:
        return self.rope_attend(op, q, k, v, cache, meta, None, None)

    def rope_attend(
        self,
        op: Attention,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cache: tuple[Tensor, ...],
        meta: tuple[Tensor, ...],
        cos: Tensor | None,
        sin: Tensor | None,
    ) -> Tensor:
        sequences = Sequences(*meta)
        q, out = write(self.tuning, op, q, k, v, cache, sequences, cos, sin)
        if self._adapter is None:
            attend(self.tuning, self._batch_invariant, op, q, cache, sequences, out)
            return out
        heads = (q.shape[0], op.heads, op.head_size)
        result = self._adapter(op, q.view(heads), *cache, sequences, out.view(heads))
        return result.reshape(out.shape)

    def attend_ahead(
        self,
        op: LookaheadAttention,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        ahead: Tensor,
        cache: tuple[Tensor, ...],
        meta: tuple[Tensor, ...],
    ) -> Tensor:
        """No vendor's library has this mask."""
        causal, sequences = op.causal, Sequences(*meta)
        q, out = write(self.tuning, causal, q, k, v, cache, sequences, None, None)
        attend(
            self.tuning, self._batch_invariant, causal, q, cache, sequences, out, ahead.contiguous()
        )
        return out
