"""The loop: schedule, run a step on the device, record its tokens."""

from __future__ import annotations

import math
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

from core.engine.kv_cache import BlockPool
from core.engine.overlap import Overlap
from core.engine.plan_builder import DraftTokens, plan_step
from core.engine.request import Request, Sequence
from core.engine.scheduler import Chunk, Scheduler
from core.engine.spec_decode.speculator import Speculator
from core.errors import BackendError
from core.executor.model_runner import ModelRunner, mixes
from core.outputs import FinishReason, Logprob, RequestOutput, TokenLogprobs
from core.plugin import NO_TOKEN, StepPlan, StepResult

T = TypeVar("T")
PendingOutputs = dict[Request, None]
"""One caller's ordered set of requests that have news."""
StepOutputs = tuple[list[RequestOutput], dict[str, Exception]]
"""Outputs, and the errors that ended some of their requests, by id."""

SHORT_STEP = 5 / 32
"""Of a full one. Shorter costs throughput, and longer shows as a pause between two tokens."""


class Engine:
    """Has no thread of its own: whoever waits for output runs the next step, for everyone."""

    def __init__(
        self,
        runner: ModelRunner,
        prefix_caching: bool,
        short_steps: bool = False,
        speculator: Speculator | None = None,
    ) -> None:
        self.runner = runner
        self.speculator = speculator
        self._short_steps = short_steps
        self._prefix_caching = prefix_caching
        self._requests: dict[str, Request] = {}
        self._empty_the_cache()
        self._aborts: deque[str] = deque()
        self._callers: set[int] = set()
        self._lock = threading.Lock()
        # False while the books are being changed. Ctrl-C can strike between any two lines, and
        # whoever then finds this false starts afresh rather than trust them.
        self._consistent = True
        _ENGINES.add(self)

    def run(
        self, requests: list[Request], *, streamed: bool
    ) -> Generator[list[RequestOutput], None, None]:
        """Yield the news of `requests` after each step. Leaving early aborts them.

        One that fails ends with the reason "error", and keeps the cause as `Request.error`.
        """
        inbox: PendingOutputs = {}
        unfinished = len(requests)
        try:
            self._callers.add(id(inbox))
            self.add(requests, inbox, streamed=streamed)
            while unfinished:
                outputs, _ = self.take_turn(inbox)
                if len(self._callers) > 1:
                    time.sleep(1e-4)  # Locks are not fair; let another thread have a turn.
                for output in outputs:
                    unfinished -= output.finished
                yield outputs
        finally:
            self._callers.discard(id(inbox))
            if unfinished:
                self.abort([request.id for request in requests])

    def add(self, requests: list[Request], inbox: PendingOutputs, *, streamed: bool) -> None:
        self._exclusively(lambda: self._add(requests, inbox, streamed))

    def take_turn(self, inbox: PendingOutputs) -> StepOutputs:
        """Empty the inbox, after running a step if it holds nothing yet."""
        return self._exclusively(lambda: self._take_turn(inbox))

    def abort(self, request_ids: list[str]) -> None:
        self._aborts.extend(request_ids)
        # Never wait here: the garbage collector can close a stream in the middle of a step.
        if not self._lock.locked():
            self._exclusively(lambda: None)

    def reset_prefix_cache(self) -> None:
        self._exclusively(lambda: self.scheduler.pool.forget_prefixes())

    def close(self) -> None:
        def stop() -> None:
            self._start_afresh()
            self.runner.close()

        self._exclusively(stop)

    def after_fork(self) -> None:
        """Open requests stay the parent's, as do the threads that may hold the lock for them."""
        self._lock = threading.Lock()
        self._consistent &= not self._requests
        self._callers.clear()

    def _exclusively(self, action: Callable[[], T]) -> T:
        with self._lock:
            if not self._consistent:
                self._start_afresh()
            self._consistent = False
            while self._aborts:
                if request := self._requests.get(self._aborts.popleft()):
                    self._abort(request)
            result = action()
            self._consistent = True
            return result

    def _empty_the_cache(self) -> None:
        """Trusts nothing but the requests. Their unfinished sequences queue again."""
        runner, settings = self.runner, self.runner.settings
        pool = BlockPool(
            runner.blocks, settings.block_size, self._prefix_caching, runner.prefix_allowance
        )
        share = SHORT_STEP if self._short_steps else 1
        prompt_tokens = math.ceil(settings.max_num_batched_tokens * share)
        self.scheduler = Scheduler(pool, settings, mixes(runner.capabilities), prompt_tokens)
        ahead = runner.overlaps and self.speculator is None
        self._overlap = Overlap(runner, self.scheduler) if ahead else None
        for request in self._requests.values():
            for sequence in request.sequences:
                sequence.forget_cache()
            self._queue(request)

    def _queue(self, request: Request) -> None:
        if unfinished := [each for each in request.sequences if not each.finish_reason]:
            self.scheduler.add(*unfinished)

    def _start_afresh(self) -> None:
        for request in self._requests.values():
            for sequence in request.sequences:
                sequence.finish_reason = sequence.finish_reason or "abort"
            request.unfinished = 0
            request.metrics.finished_time = time.time()
            request.inbox[request] = None
        self._empty_the_cache()
        self._requests = {}

    def _add(self, requests: list[Request], inbox: PendingOutputs, streamed: bool) -> None:
        if not self.runner.close.alive:
            raise RuntimeError("This LLM is closed; make a new one")
        for request in requests:
            request.inbox, request.streamed = inbox, streamed
            request.start()
            self._requests[request.id] = request
            self._queue(request)
            if request.error:  # Its grammar failed as it resumed.
                self._abort(request)

    def _take_turn(self, inbox: PendingOutputs) -> StepOutputs:
        if not inbox:
            self._step()
        outputs, errors = [], {}
        for request in inbox:
            outputs.append(request.take_output())
            if request.error:
                errors[request.id] = request.error
            if not request.unfinished:
                request.sequences = []  # They refer back to it; this frees them at once.
        inbox.clear()
        return outputs, errors

    def _step(self) -> None:
        if self._overlap:
            self._overlapped_step(self._overlap)
        elif self.speculator:
            self._speculative_step(self.speculator)
        else:
            self._record(*self._compute(self.scheduler.schedule()))

    def _compute(
        self, chunks: list[Chunk], drafts: DraftTokens | None = None
    ) -> tuple[StepPlan, StepResult, list[Sequence]]:
        self._consistent = True  # A step that is interrupted can simply be run again.
        plan, owners = plan_step(chunks, self.runner.settings.block_size, drafts)
        result = self.runner.run(plan)
        self._consistent = False
        self.scheduler.advance(chunks)
        return plan, result, owners

    def _speculative_step(self, speculator: Speculator) -> None:
        chunks = self.scheduler.schedule()
        room = speculator.make_room(chunks, self.scheduler)
        self._consistent = True
        drafts = speculator.proposer.propose(chunks, room)
        plan, result, owners = self._compute(chunks, drafts)
        counted, right = speculator.verify(drafts, owners, result.tokens.tolist())
        self._record(plan, result, counted)
        self.scheduler.advance(right)

    def _overlapped_step(self, overlap: Overlap) -> None:
        try:
            step = overlap.step()
        except BaseException:  # The books count on steps that may not have run.
            self._empty_the_cache()
            self._consistent = True
            raise
        self._record(*step)

    def _record(
        self, plan: StepPlan, result: StepResult, owners: Iterable[Sequence | None]
    ) -> None:
        for row, (sequence, token) in enumerate(zip(owners, result.tokens.tolist(), strict=True)):
            if sequence is None or sequence.finish_reason:
                continue
            request = sequence.request
            resolved = request.resolved
            if token == NO_TOKEN:
                self._fail_for_want_of_a_token(sequence)
                continue
            count = resolved.prompt_logprobs if sequence.unscored else resolved.logprobs
            logprobs = None if count < 0 else _logprobs(plan, result, row, sequence, count)
            if logprobs and sequence.unscored:
                sequence.score(logprobs)
                continue
            if request.metrics.first_token_time is None:
                request.metrics.first_token_time = time.time()
            if reason := sequence.append(token, logprobs):
                self._finish(sequence, reason)
                if request.error:
                    self._abort(request)
            if request.streamed:
                request.inbox[request] = None

    def _fail_for_want_of_a_token(self, sequence: Sequence) -> None:
        request = sequence.request
        request.error = request.resolved.dead_end(sequence.tokens, len(request.prompt_tokens))
        if not request.error:
            request.error = BackendError(
                f"Request {request.id} has no token with a finite logit: either the weights "
                f"hold NaN, or the model overflows {self.runner.settings.dtype}, in which case "
                'try dtype="float32"'
            )
            # A masked weight of zero does not cancel a NaN, so earlier tokens may have caught it.
            for each in request.sequences:
                self.scheduler.pool.uncache(each.blocks)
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
            request.inbox[request] = None
            del self._requests[request.id]


_ENGINES: weakref.WeakSet[Engine] = weakref.WeakSet()


def _after_fork() -> None:
    for engine in _ENGINES:
        engine.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def _logprobs(
    plan: StepPlan, result: StepResult, row: int, sequence: Sequence, count: int
) -> TokenLogprobs:
    resolved, scores, token = sequence.request.resolved, result.scores, int(result.tokens[row])
    if scores is None:
        raise BackendError("The worker returned no scores, though a draw asked for logprobs")
    if mode := (resolved.prompt_logprobs_mode if sequence.unscored else resolved.logprobs_mode):
        from core.engine.logprobs_mode import rescore  # It brings in torch.

        rescore(result, plan, row, mode)
    position, tokenizer = sequence.unscored or len(sequence.tokens), resolved.tokenizer
    before = sequence.tokens[max(position - 3, 0) : position]

    def entry(token: int, logprob: float, rank: int) -> Logprob:
        return Logprob(logprob, rank, tokenizer.piece(token, before) if tokenizer else None)

    entries = {token: entry(token, float(scores.logprobs[row]), int(scores.ranks[row]))}
    top = scores.top_tokens[row, :count].tolist(), scores.top_logprobs[row, :count].tolist()
    for rank, (other, logprob) in enumerate(zip(*top, strict=True), 1):
        if other != token:
            entries[other] = entry(other, logprob, rank)
    return entries
