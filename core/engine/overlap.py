"""Overlap scheduling: each step begins before the last ends, so the device never idles."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import NamedTuple

from core.engine.intake import Intake
from core.engine.plan_builder import plan_step
from core.engine.request import Sequence
from core.engine.scheduler import Chunk, Scheduler
from core.executor.model_runner import ModelRunner
from core.plugin import StepPlan, StepResult


class InflightStep(NamedTuple):
    chunks: list[Chunk]
    plan: StepPlan
    owners: list[Sequence]
    collect: Callable[[], StepResult]


class Overlap:
    """Plans the next step with a negative placeholder for each token still being sampled.

    A sequence that stops on that token has run one step in vain. Its blocks may be given away at
    once, and blocks may be shared while they are being filled, since a device runs steps in order.
    """

    def __init__(self, runner: ModelRunner, scheduler: Scheduler, intake: Intake) -> None:
        self._runner, self._scheduler, self._intake = runner, scheduler, intake
        self._next: InflightStep | None = None

    @property
    def in_flight(self) -> bool:
        return self._next is not None

    def schedule(self) -> list[Chunk]:
        return self._next.chunks if self._next else self._scheduler.schedule()

    def run(self, chunks: list[Chunk]) -> tuple[StepPlan, StepResult, list[Sequence]]:
        """Begin the step after this one, and then wait for this one's result."""
        flight = self._next or self._begin(chunks)
        self._scheduler.advance(flight.chunks)
        self._next = None if self._intake.due else self._begin_after(flight)
        return flight.plan, flight.collect(), flight.owners

    def _begin_after(self, flight: InflightStep) -> InflightStep | None:
        # A sequence's last row samples its token; earlier rows give prompt logprobs.
        placeholders = dict(zip(flight.owners, itertools.count(-1, -1), strict=False))
        sampling = [s for s in placeholders if s.cached == len(s.tokens) and not s.finish_reason]
        if any(sequence.request.resolved.reads_tokens for sequence in sampling):
            return None
        continuing = [s for s in sampling if s.cached + 1 < s.request.max_length]
        for sequence in continuing:
            sequence.tokens.append(placeholders[sequence])
        # Preempting can wait: the sequences that end with this step may leave enough room.
        chunks = self._scheduler.schedule(may_preempt=False)
        after = self._begin(chunks) if chunks else None
        for sequence in continuing:
            sequence.tokens.pop()
        return after

    def _begin(self, chunks: list[Chunk]) -> InflightStep:
        plan, owners = plan_step(chunks, self._runner.settings.block_size)
        plan.inputs = self._intake.inputs(chunks, plan.batch)
        return InflightStep(chunks, plan, owners, self._runner.begin(plan))
