"""The worker as the test bench shows it to core."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from core.plugin import Buckets, Capabilities, Footprint, Graph, Settings, Worker
from core.testing.conformance.device import Skip

SHORT_CONTEXT = 1024


class WorkerProxy:
    """Skips a check whose window pools the worker lacks, and can hide most of its buckets.

    `windows` need pools of their own. With `limits`, a context and the most sequences and tokens
    of a step, only the buckets that reach them remain, and the smallest for decoding.
    """

    def __init__(
        self, worker: Worker, windows: Collection[int], limits: tuple[int, int, int] | None
    ) -> None:
        self._worker, self._windows, self._limits = worker, windows, limits

    def __getattr__(self, name: str) -> Any:
        return getattr(self._worker, name)

    def capabilities(self) -> Capabilities:
        declared = self._worker.capabilities()
        if not (declared.buckets and self._limits):
            return declared
        rows = min(declared.max_scored_rows, self._limits[2])
        return replace(
            declared, buckets=_few(declared.buckets, *self._limits), max_scored_rows=rows
        )

    def load(self, graph: Graph, settings: Settings) -> Footprint:
        footprint = self._worker.load(graph, settings)
        if not all(window in footprint.windows for window in self._windows):
            raise Skip("Footprint.windows does not list the windows, so they share one pool")
        return footprint


def _few(buckets: Buckets, context: int, sequences: int, tokens: int) -> Buckets:
    def reaching(sizes: tuple[int, ...], limit: int) -> int:
        return min((size for size in sizes if size >= limit), default=max(sizes, default=limit))

    def ends(sizes: tuple[int, ...], limit: int) -> tuple[int, ...]:
        return reaching(sizes, SHORT_CONTEXT), reaching(sizes, limit)

    decodes = buckets.decode_sequences
    few = replace(
        buckets,
        prefill_tokens=tuple(
            reaching(buckets.prefill_tokens, n) for n in (min(tokens, context), tokens)
        ),
        prefill_context=(reaching(buckets.prefill_context, context),),
        decode_sequences=(min(decodes, default=1), reaching(decodes, sequences)),
    )
    if context <= SHORT_CONTEXT:
        return few
    # Short steps must not pay for a long context, nor every power of two for a compile.
    read = context * sequences if buckets.summed_context else context
    return replace(
        few,
        prefill_context=few.prefill_context
        if tokens >= context
        else ends(buckets.prefill_context, context),
        decode_context=ends(buckets.decode_context, read),
    )
