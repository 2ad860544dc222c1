"""The engine's step: schedule, run, update."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from core.engine.intake import Intake
from core.engine.kv_cache import KvCacheManager
from core.engine.logprobs import read_logprobs
from core.engine.overlap import Overlap
from core.engine.pace import Pace
from core.engine.plan_builder import DraftTokens, plan_step
from core.engine.request import PendingOutputs, Request, Sequence
from core.engine.scheduler import Chunk, Scheduler
from core.engine.spec_decode.speculator import Lookahead, Speculator
from core.errors import BackendError
from core.executor.model_runner import ModelRunner, allows_mixed_batches
from core.outputs import FinishReason, RequestOutput
from core.plugin import NO_TOKEN, StepPlan, StepResult, Weight

if TYPE_CHECKING:
    from core.engine.adapter_turns import AdapterTurns
    from core.engine.image_encoder import ImageEncoder

SHORT_STEP = 5 / 32
"""While clients stream, a step is capped at this fraction of `max_num_batched_tokens`, so that a
prefill adds little inter-token latency. A `Pace` lowers the cap where that costs little."""


class Scheduled(NamedTuple):
    chunks: list[Chunk]
    lookahead: Lookahead | None
    """How many draft tokens each decoding sequence has cache slots for. None in a plain step."""


class Executed(NamedTuple):
    plan: StepPlan
    result: StepResult
    owners: list[Sequence] | list[Sequence | None]
    """The sequence of each sampled row, or None if the row is void."""
    drafts: DraftTokens | None = None


class Engine:
    """Owns the open requests. It is not thread-safe; see `SharedEngine`."""

    def __init__(
        self,
        runner: ModelRunner,
        prefix_caching: bool,
        short_steps: bool = False,
        speculator: Speculator | None = None,
        pace: Pace | None = None,
        adapters: AdapterTurns | None = None,
        images: ImageEncoder | None = None,
    ) -> None:
        self.runner = runner
        self.pace = pace
        self.speculator = speculator
        self.requests: dict[str, Request] = {}
        self.asleep = False
        self._adapters, self._images = adapters, images
        self._short_steps = short_steps
        self._prefix_caching = prefix_caching
        self._make_cache()

    @property
    def busy(self) -> bool:
        """Whether a step has anything to do."""
        return bool(self.requests) and not self.asleep

    @property
    def queued(self) -> int:
        return self.scheduler.queued + self._intake.queued

    def step(self) -> int:
        """Returns how many tokens it computed."""
        scheduled = self.schedule()
        executed = self.run(scheduled)
        self.update(scheduled, executed)
        return len(executed.plan.batch.tokens) if executed else 0

    def schedule(self) -> Scheduled:
        """Choose the step's tokens and allocate their blocks, preempting if need be."""
        if not (self._overlap and self._overlap.in_flight):
            for request in self._intake.advance():
                self._abort(request)
        if self._overlap:  # It reserves slots for drafts as it begins a step.
            return Scheduled(self._overlap.schedule(), None)
        if not (chunks := self.scheduler.schedule()):
            return Scheduled(chunks, None)
        lookahead = self.speculator.reserve(chunks, self.scheduler) if self.speculator else None
        return Scheduled(chunks, lookahead)

    def run(self, scheduled: Scheduled) -> Executed | None:
        """Encode a tile, run the model and sample. After an error, `cancel` suffices."""
        self._intake.encode()
        if not scheduled.chunks:  # All requests are waiting for their images.
            return None
        if self._overlap:
            return Executed(*self._overlap.run(scheduled.chunks))
        chunks, lookahead = scheduled
        if lookahead is None or not self.speculator:
            return self._execute(chunks, None)
        drafts = self.speculator.proposer.propose(chunks, lookahead)
        began = time.perf_counter()
        executed = self._execute(chunks, drafts if lookahead else None)
        seconds = time.perf_counter() - began
        self.speculator.proposer.ended(len(chunks), sum(lookahead.values()), seconds)
        if drafts and NO_TOKEN in executed.result.tokens:
            # The NaN of a draft token, even a rejected one, may have spread to those before it.
            return self._execute(chunks, {})
        return executed

    def update(self, scheduled: Scheduled, executed: Executed | None) -> None:
        """Append the sampled tokens, and finish the sequences that stop."""
        if executed is None:
            return
        plan, result, owners, drafts = executed
        if not self._overlap:  # An overlapped step advanced as it began, to schedule the next.
            self.scheduler.advance(scheduled.chunks)
        if self.speculator and drafts:
            verified = self.speculator.verify(drafts, owners, result.tokens.tolist())
            self._record(plan, result, verified, drafts)
        else:
            self._record(plan, result, owners)
        if self.speculator and scheduled.lookahead:
            self.speculator.release(self.scheduler.cache)

    def cancel(self) -> None:
        """Forget a step whose `run` raised, so that it can be scheduled again."""
        if self._overlap:  # The scheduler has counted on steps that may not have run.
            self._reset_kv_cache()
        elif self.speculator:
            self.speculator.release(self.scheduler.cache)

    def add(self, requests: list[Request], pending: PendingOutputs, *, streamed: bool) -> None:
        for request in requests:
            request.pending, request.streamed = pending, streamed
            request.start()
            self.requests[request.id] = request
            request.error = request.error or self._oversized_run(request)
            if request.error:  # Or its grammar failed as it resumed.
                self._abort(request)
            else:
                self._enqueue(request)

    def abort(self, request_ids: Iterable[str]) -> None:
        for request_id in request_ids:
            if request := self.requests.get(request_id):
                self._abort(request)

    def abort_all(self) -> None:
        """Safe even if the scheduler's state is half updated, since it is replaced."""
        for request in self.requests.values():
            for sequence in request.sequences:
                sequence.finish_reason = sequence.finish_reason or "abort"
            request.unfinished = 0
            request.metrics.finished_time = time.time()
            request.pending[request] = None
        self._reset_kv_cache()
        self.requests = {}

    def reset_prefix_cache(self) -> None:
        self.scheduler.cache.reset_prefix_cache()

    def update_weights(self, changes: Mapping[Weight, Weight]) -> None:
        """Open requests keep their tokens, and go on from a cache that the new weights compute."""
        try:
            self.runner.replace_weights(changes)
        finally:
            if self._images:
                self._images.cache.clear()
            self._reset_kv_cache()

    def sleep(self) -> None:
        """Give the device's memory back. Open requests wait, and are recomputed once it wakes."""
        self.asleep = True
        self._reset_kv_cache()
        self.runner.sleep()

    def wake_up(self) -> None:
        self.runner.wake_up()
        self.asleep = False

    def close(self) -> None:
        self.abort_all()
        self.runner.close()

    def _execute(self, chunks: list[Chunk], drafts: DraftTokens | None) -> Executed:
        plan, owners = plan_step(chunks, self.runner.settings.block_size, drafts)
        plan.inputs = self._intake.inputs(chunks, plan.batch)
        if not self.pace:
            return Executed(plan, self.runner.run(plan), owners, drafts)
        with self.pace.timing(len(plan.batch.tokens), len(owners)):
            return Executed(plan, self.runner.run(plan), owners, drafts)

    def _reset_kv_cache(self) -> None:
        """Make a new cache manager and scheduler, in which unfinished sequences queue again."""
        if self._overlap:
            self._overlap.retract()
        preemptions = self.scheduler.preemptions
        self._make_cache()
        self.scheduler.preemptions = preemptions
        for request in self.requests.values():
            for sequence in request.sequences:
                sequence.forget_cache()
            self._enqueue(request)

    def _make_cache(self) -> None:
        runner = self.runner
        cache = KvCacheManager(runner.cache_sizes, runner.settings, self._prefix_caching)
        self.scheduler = self._make_scheduler(cache)
        self._intake = Intake(self.scheduler, self._adapters, self._images)
        self._overlap = (
            Overlap(runner, self.scheduler, self._intake, self.speculator)
            if self._may_overlap()
            else None
        )

    def _make_scheduler(self, cache: KvCacheManager) -> Scheduler:
        settings, mixed = self.runner.settings, allows_mixed_batches(self.runner.capabilities)
        share = SHORT_STEP if self._short_steps else 1
        prefill_budget = math.ceil(settings.max_num_batched_tokens * share)
        return Scheduler(cache, settings, mixed, prefill_budget, self.pace)

    def _may_overlap(self) -> bool:
        return self.runner.overlaps

    def _enqueue(self, request: Request) -> None:
        if request.open_sequences:
            self._intake.add(request)

    def _oversized_run(self, request: Request) -> ValueError | None:
        settings, longest = self.runner.settings, max(map(len, request.unbroken), default=0)
        lead = f"This model computes the {longest} tokens of an image in one step"
        if longest > settings.max_num_batched_tokens:
            return ValueError(f"{lead}; raise max_num_batched_tokens to that many")
        if longest > settings.max_scored_rows and request.prompt_logprobs is not None:
            return ValueError(f"{lead}, and this device cannot score so many; omit prompt_logprobs")
        return None

    def _record(
        self,
        plan: StepPlan,
        result: StepResult,
        owners: Iterable[Sequence | None],
        drafts: DraftTokens | None = None,
    ) -> None:
        for row, (sequence, token) in enumerate(zip(owners, result.tokens.tolist(), strict=True)):
            if sequence is None or sequence.finish_reason:
                continue
            if drafts and sequence in drafts and sequence.uncomputed:
                # An accepted token joins the prefix cache before the next can end the sequence.
                self.scheduler.advance([(sequence, 1)])
            request = sequence.request
            resolved = request.resolved
            if token == NO_TOKEN:
                self._fail_without_token(sequence)
                continue
            count = resolved.prompt_logprobs if sequence.unscored else resolved.logprobs
            logprobs = None if count < 0 else read_logprobs(plan, result, row, sequence, count)
            if logprobs and sequence.unscored:
                sequence.score(logprobs)
                continue
            if request.metrics.first_token_time is None:
                request.metrics.first_token_time = time.time()
            if reason := sequence.append(token, logprobs):
                self._finish(sequence, reason)
                if request.error:
                    self._abort(request)
            if request.streamed and sequence.has_output:  # A refused token gives none.
                request.pending[request] = None

    def _fail_without_token(self, sequence: Sequence) -> None:
        request = sequence.request
        request.error = request.resolved.dead_end(sequence.tokens, len(request.prompt_tokens))
        if not request.error:
            settings = self.runner.settings
            narrowest, remedy = str(settings.dtype), 'dtype="float32"'
            if settings.kv_cache_dtype == "float16":
                narrowest, remedy = "its float16 KV cache", f"{remedy} with no kv_cache_dtype"
            request.error = BackendError(
                f"Request {request.id} has no token with a finite logit: either the weights "
                f"hold NaN, or the model overflows {narrowest}, in which case try {remedy}"
            )
            # A masked weight of zero does not cancel a NaN, so earlier tokens may have caught it.
            for each in request.sequences:
                self.scheduler.cache.uncache(each.blocks)
        self._abort(request)

    def _abort(self, request: Request) -> None:
        for sequence in request.sequences:
            if not sequence.finish_reason:
                self._finish(sequence, "error" if request.error else "abort")

    def _finish(self, sequence: Sequence, reason: FinishReason) -> None:
        sequence.finish_reason = reason
        self.scheduler.remove(sequence)
        request = sequence.request
        if reason == "error":
            sequence.stop_reason = str(request.error)
        request.unfinished -= 1
        if not request.unfinished:
            request.metrics.finished_time = time.time()
            request.pending[request] = None
            del self.requests[request.id]
            self._intake.remove(request)


def take_outputs(pending: PendingOutputs) -> tuple[list[RequestOutput], dict[str, Exception]]:
    """Empty one caller's pending requests into their new outputs, and errors by request id."""
    outputs, errors = [], {}
    for request in pending:
        outputs.append(request.take_output())
        if request.error:
            errors[request.id] = request.error
        if not request.unfinished:
            request.sequences = []  # Breaks the reference cycle, so that both are freed at once.
    pending.clear()
    return outputs, errors
