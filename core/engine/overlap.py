"""Overlap scheduling: each step begins before the host has dealt with the last one's tokens."""

from __future__ import annotations

import itertools
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace

from core.engine.intake import Intake
from core.engine.plan_builder import (
    DraftTokens,
    add_late_rules,
    fill_history,
    fill_placeholders,
    plan_step,
)
from core.engine.request import Sequence
from core.engine.scheduler import Chunk, Scheduler
from core.engine.spec_decode.speculator import Lookahead, Speculator
from core.executor.model_runner import ModelRunner
from core.plugin import NO_TOKEN, StepPlan, StepResult
from core.plugin.step import greedy_plan


@dataclass(slots=True)
class InflightStep:
    chunks: list[Chunk]
    plan: StepPlan
    owners: list[Sequence | None]
    """The sequence of each sampled row, or None if the row is void."""
    collect: Callable[[], StepResult] | None
    """None if the step has to be split. It then runs only when its result is wanted."""
    late: dict[Sequence, int]
    """The sequences whose masks and biases the plan still lacks, and where their chunks start."""
    lookahead: Lookahead | None
    drafts: DraftTokens
    unproposed: bool = False
    """Whether the proposer has yet to see it, since it cannot take placeholders."""


class Overlap:
    """Plans the next step with a negative placeholder for each token still being sampled.

    A sequence that stops on that token has run one step in vain. Its blocks may be given away at
    once, and blocks may be shared while they are being filled, since a device runs steps in order.

    A mask that depends on the token is made while the next step runs, which then draws again.

    The lengths after a step with drafts depend on its result. So the next step waits for that, but
    still begins before the tokens are recorded.

    Placeholders reach back over one call of the worker. So a step that the runner has to split
    waits for the tokens of the last, and the next waits for its own.
    """

    def __init__(
        self,
        runner: ModelRunner,
        scheduler: Scheduler,
        intake: Intake,
        speculator: Speculator | None,
    ) -> None:
        self._runner, self._scheduler, self._intake = runner, scheduler, intake
        self._speculator = speculator
        self._next: InflightStep | None = None
        self._recorded: dict[Sequence, int] = {}
        """The true lengths of the sequences, while they hold more tokens to plan a step with."""
        self._since = 0.0
        """When the device became free for the oldest step in flight."""

    @property
    def in_flight(self) -> bool:
        return self._next is not None

    def schedule(self) -> list[Chunk]:
        return self._next.chunks if self._next else self._scheduler.schedule()

    def run(self, chunks: list[Chunk]) -> tuple[StepPlan, StepResult, list[Sequence | None]]:
        """This step's result, with its drafts verified. The step after it has begun, if it can."""
        if step := self._next:
            self._complete(step)
        else:
            self._since = time.perf_counter()
            step = self._begin(chunks, self._reserve(chunks))
        if self._speculator and (step.drafts or self._speculator.waits_for(step.owners)):
            result = self._wait_then_begin(step, self._speculator)
        else:
            result = self._begin_then_wait(step)
        return step.plan, result, step.owners

    def retract(self) -> None:
        """Take back the tokens that have not been recorded. An error may have left some."""
        for sequence, length in self._recorded.items():
            del sequence.tokens[length:]
        self._recorded = {}

    def _begin_then_wait(self, step: InflightStep) -> StepResult:
        self._advance(step)
        # A sequence's last row samples its token; earlier rows give prompt logprobs.
        placeholders = dict(zip(step.owners, itertools.count(-1, -1), strict=False))
        after = self._begin_after(step, placeholders, known=False) if step.collect else None
        self._next = after
        self.retract()
        result = self._collect(step)
        if after and not after.collect:
            after.plan = fill_placeholders(after.plan, result.tokens)
        elif after and (after.late or after.plan.return_logits):  # The host may apply penalties.
            after.plan = fill_history(after.plan, result.tokens)
        return result

    def _wait_then_begin(self, step: InflightStep, speculator: Speculator) -> StepResult:
        result = self._collect(step)
        if step.drafts and NO_TOKEN in result.tokens:
            # The NaN of a draft token, even a rejected one, may have spread to those before it.
            again = self._launch(step.chunks, step.lookahead, {})
            step.plan, step.owners, step.drafts = again.plan, again.owners, {}
            result = self._result(again)
        tokens = result.tokens.tolist()
        step.owners = speculator.verify(step.drafts, step.owners, tokens)
        self._advance(step)
        sampled = dict(zip(step.owners, tokens, strict=True))
        for sequence, token in zip(step.owners, tokens, strict=True):
            if sequence and (token == NO_TOKEN or token in sequence.request.resolved.stop_reasons):
                sampled.pop(sequence, None)
        self._next = self._begin_after(step, sampled, known=True)
        self.retract()
        return result

    def _advance(self, step: InflightStep) -> None:
        """Count the step's chunks as computed, and the drafts that it has accepted."""
        self._recorded = {sequence: len(sequence.tokens) for sequence, _ in step.chunks}
        self._scheduler.advance(step.chunks)
        if step.drafts:
            rows = Counter(step.owners)
            accepted = [(sequence, rows[sequence] - 1) for sequence in step.drafts]
            for sequence, count in accepted:
                sequence.tokens.extend(step.drafts[sequence][:count])
            self._scheduler.advance(accepted)
        if self._speculator:
            self._speculator.release(self._scheduler.cache)

    def _begin_after(
        self, step: InflightStep, tokens: Mapping[Sequence | None, int], known: bool
    ) -> InflightStep | None:
        """The sequences go on with `tokens`, which are placeholders unless they are `known`."""
        sampling = [s for s, _ in step.chunks if s.cached == len(s.tokens) and not s.finish_reason]
        late = {sequence for sequence in sampling if sequence.request.resolved.reads_tokens}
        if self._intake.due or (late and not self._runner.redraws):
            return None
        undoable = {
            s: s.cached - count
            for s, count in (step.chunks if late else ())
            if s in late and (grammar := s.request.resolved.grammar) and grammar.may_refuse
        }
        for sequence in sampling:
            if sequence in tokens and sequence.cached + 1 < sequence.request.max_length:
                sequence.tokens.append(tokens[sequence])
        # Preempting can wait: the sequences that end with this step may leave enough room.
        if not (chunks := self._scheduler.schedule(may_preempt=False, undoable=undoable)):
            return None
        if known or not (self._speculator and self._speculator.proposer.reads_tokens):
            return self._begin(chunks, self._reserve(chunks), late)
        return replace(self._begin(chunks, None, late), unproposed=True)

    def _reserve(self, chunks: list[Chunk]) -> Lookahead | None:
        return self._speculator.reserve(chunks, self._scheduler) if self._speculator else None

    def _begin(
        self, chunks: list[Chunk], lookahead: Lookahead | None, late: Collection[Sequence] = ()
    ) -> InflightStep:
        if lookahead is None or not self._speculator:
            return self._launch(chunks, None, {}, late)
        return self._launch(
            chunks, lookahead, self._speculator.proposer.propose(chunks, lookahead), late
        )

    def _launch(
        self,
        chunks: list[Chunk],
        lookahead: Lookahead | None,
        drafts: DraftTokens,
        late: Collection[Sequence] = (),
    ) -> InflightStep:
        size = self._runner.settings.block_size
        plan, owners = plan_step(chunks, size, drafts if lookahead else None, late)
        plan.inputs = self._intake.inputs(chunks, plan.batch)
        starts = {s: s.cached for s, _ in chunks if s in late} if late else {}
        collect = None
        if not self._runner.splits(plan):
            collect = self._runner.begin(_with_cheapest_draws(plan) if starts else plan)
        return InflightStep(chunks, plan, [*owners], collect, starts, lookahead, drafts)

    def _complete(self, step: InflightStep) -> None:
        """Do for a step that began early what had to wait until the last one was recorded."""
        if not (step.late or step.drafts or step.unproposed):
            return
        # A sequence whose grammar refused its token has gone back, to sample it again.
        void = {
            s for s, _ in step.chunks if s.finish_reason or s.cached < step.late.get(s, s.cached)
        }
        if void:
            step.chunks = [chunk for chunk in step.chunks if chunk[0] not in void]
            step.owners = [None if sequence in void else sequence for sequence in step.owners]
            step.drafts = {s: tokens for s, tokens in step.drafts.items() if s not in void}
        if step.late and any(step.owners):
            step.plan = add_late_rules(step.plan, step.owners, step.late, step.drafts)
            if step.collect:
                step.collect = self._runner.redraw(step.plan)
        if step.unproposed and self._speculator:
            self._speculator.proposer.propose(step.chunks, {})

    def _result(self, step: InflightStep) -> StepResult:
        return step.collect() if step.collect else self._runner.run(step.plan)

    def _collect(self, step: InflightStep) -> StepResult:
        """A step's time runs from the end of the last, so drafts pay for the gap that they make."""
        result, began = self._result(step), self._since
        self._since = time.perf_counter()
        # A step whose sequences have all ended may have lain until the next request came.
        live = any(not sequence.finish_reason for sequence, _ in step.chunks)
        if self._speculator and step.lookahead is not None and live:
            drafted = sum(step.lookahead.values())
            self._speculator.proposer.ended(len(step.chunks), drafted, self._since - began)
        return result


def _with_cheapest_draws(plan: StepPlan) -> StepPlan:
    """For a step whose draws `redraw` is to replace."""
    greedy = greedy_plan(plan.batch, plan.rows)
    return replace(greedy, return_logits=plan.return_logits, inputs=plan.inputs)
