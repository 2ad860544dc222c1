"""The engine of a pooling model. Its step pools hidden states where the usual one samples."""

from __future__ import annotations

from array import array
from typing import cast

import numpy as np

from core.engine.engine import Engine, Executed, Scheduled
from core.engine.kv_cache import KvCacheManager
from core.engine.plan_builder import INT, TokenSpan, batch_of
from core.engine.pooling.request import PoolingRequest
from core.engine.pooling.scheduler import EncoderScheduler
from core.engine.request import Sequence
from core.engine.scheduler import Chunk, Scheduler
from core.errors import BackendError
from core.executor.model_runner import ModelRunner, allows_mixed_batches
from core.loader.pooling.model import HIDDEN
from core.models.encoder import SEGMENT
from core.models.pooler import Floats, Pooler
from core.plugin import Batch, Graph, StepPlan
from core.plugin.step import greedy_plan


class PoolingEngine(Engine):
    def __init__(
        self,
        runner: ModelRunner,
        graph: Graph,
        pooler: Pooler,
        prefix_caching: bool,
        step_tokens: int,
    ) -> None:
        """An encoder's step has up to `step_tokens` tokens, unless one text alone has more."""
        self.pooler, self._row, self._step_tokens = pooler, pooler.row, step_tokens
        self._is_encoder, self._has_segments = graph.is_encoder, SEGMENT in graph.inputs
        # The KV cache holds no hidden states, so a cached prefix could not be pooled.
        super().__init__(runner, prefix_caching and self._row == -1 and not self._is_encoder)

    def run(self, scheduled: Scheduled) -> Executed:
        plan = self._plan(scheduled.chunks)
        return Executed(plan, self.runner.run(plan), [])

    def update(self, scheduled: Scheduled, executed: Executed | None) -> None:
        assert executed is not None
        chunks, result = scheduled.chunks, executed.result
        values = result.logits if self._row is not None else (result.outputs or {}).get(HIDDEN)
        if values is None and (self._row is None or len(executed.plan.rows)):
            raise BackendError("The plugin's worker returned no hidden states; upgrade the plugin")
        at = 0
        for sequence, count in chunks:
            request = cast(PoolingRequest, sequence.request)
            if not sequence.cached:  # It may have been preempted.
                request.states.clear()
            rows = count if self._row is None else int(self._has_row(sequence, count))
            if values is not None and rows:
                own, at = values[at : at + rows], at + rows
                request.states.append(own if count == sequence.uncomputed else own.copy())
        self.scheduler.advance(chunks)
        for sequence, _ in chunks:
            if not sequence.uncomputed:
                self._pool(sequence)

    def _make_scheduler(self, cache: KvCacheManager) -> Scheduler:
        if not self._is_encoder:
            return super()._make_scheduler(cache)
        settings, mixed = self.runner.settings, allows_mixed_batches(self.runner.capabilities)
        budget = min(self._step_tokens, settings.max_num_batched_tokens)
        return EncoderScheduler(cache, settings, mixed, budget)

    def _may_overlap(self) -> bool:
        return False

    def _has_row(self, sequence: Sequence, count: int) -> bool:
        """Whether this chunk holds the one token that the pooler reads."""
        return count == sequence.uncomputed if self._row else not sequence.cached

    def _plan(self, chunks: list[Chunk]) -> StepPlan:
        batch, rows, start = self._batch(chunks), array("i"), 0
        segments = np.zeros((len(batch.tokens), 1), np.float32) if self._has_segments else None
        for sequence, count in chunks:
            if self._row is not None and self._has_row(sequence, count):
                rows.append(start + self._row % count)
            if segments is not None and (second := cast(PoolingRequest, sequence.request).second):
                segments[start + second : start + count] = 1
            start += count
        plan = greedy_plan(batch, np.array(rows, INT))
        plan.return_logits = self._row is not None
        plan.inputs = None if segments is None else {SEGMENT: segments}
        return plan

    def _batch(self, chunks: list[Chunk]) -> Batch:
        size = self.runner.settings.block_size
        if not self._is_encoder:
            spans = [TokenSpan(s, s.cached, s.tokens[s.cached : s.cached + n]) for s, n in chunks]
            return batch_of(spans, size)
        tokens, starts = array("i"), array("i", [0])
        for sequence, _ in chunks:
            tokens += sequence.tokens
            starts.append(len(tokens))
        blocks = -(-max([count for _, count in chunks]) // size)
        cached, table = np.zeros(len(chunks), INT), np.zeros((len(chunks), blocks), INT)
        return Batch(np.frombuffer(tokens, INT), np.frombuffer(starts, INT), cached, table, size)

    def _pool(self, sequence: Sequence) -> None:
        request = cast(PoolingRequest, sequence.request)
        parts, request.states = request.states, []
        states: Floats = parts[0] if len(parts) == 1 else np.concatenate(parts)
        with np.errstate(all="ignore"):
            result = self.pooler(states, request.unpooled, request.dimensions, request.activate)
        if np.isfinite(result).all():
            request.result = result
            self._finish(sequence, "stop")
            return
        request.error = BackendError(
            f"Request {request.id} has a result that is not finite: either the weights hold NaN, "
            f"or the model overflows {self.runner.settings.dtype}, in which case try "
            'dtype="float32"'
        )
        self.scheduler.cache.uncache(sequence.blocks)
        self._abort(request)
