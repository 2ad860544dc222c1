"""Keeps an engine sound under a user's threads, forks and Ctrl-C."""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator
from typing import TypeVar

from core.engine.engine import Engine, take_outputs
from core.engine.lifecycle import Lifecycle, SleepMode, sleep_engine, update_engine
from core.engine.request import PendingOutputs, Request
from core.errors import BackendError
from core.loader.model_info import ModelInfo
from core.loader.updates.updater import Update
from core.outputs import RequestOutput

T = TypeVar("T")


class SharedEngine(Lifecycle):
    """Has no thread of its own: whichever caller waits for output runs the next step for all."""

    def __init__(self, engine: Engine, model: ModelInfo) -> None:
        super().__init__(model, engine.runner.settings.dtype)
        self._engine = engine
        self._aborts: deque[str] = deque()
        self._callers: set[int] = set()
        self._lock = threading.Lock()
        # False while the engine's state is mid-update. If Ctrl-C leaves it false, the next caller
        # aborts all requests and resets the cache.
        self._consistent = True
        _ENGINES.add(self)

    def generate(
        self, requests: list[Request], *, streamed: bool
    ) -> Generator[list[RequestOutput], None, None]:
        """Yield the new outputs of `requests` after each step. Leaving early aborts them."""
        pending: PendingOutputs = {}
        unfinished = len(requests)
        try:
            self._callers.add(id(pending))
            self.submit(requests, pending, streamed=streamed)
            while unfinished:
                outputs = self.collect(pending)
                if len(self._callers) > 1:
                    time.sleep(1e-4)  # Locks are not fair, so let another thread take this one.
                unfinished -= sum(output.finished for output in outputs)
                yield outputs
        finally:
            self._callers.discard(id(pending))
            if unfinished:
                self.leave([request.id for request in requests])

    def submit(self, requests: list[Request], pending: PendingOutputs, *, streamed: bool) -> None:
        """Start requests, whose outputs will gather in `pending`."""
        self.apply_staged()
        self.locked(lambda: self._add(requests, pending, streamed))

    def collect(self, pending: PendingOutputs) -> list[RequestOutput]:
        """Take the outputs that have gathered, after running a step if there are none."""
        outputs = self.locked(lambda: self._next_outputs(pending))
        if outputs is None:
            raise BackendError(self.refusal)
        return outputs

    def leave(self, request_ids: list[str]) -> None:
        """Abort requests whose outputs nobody will collect."""
        self.abort(request_ids)

    def abort(self, request_ids: list[str]) -> None:
        self._aborts.extend(request_ids)
        # Never wait here: the garbage collector can close a stream in the middle of a step.
        if not self._lock.locked():
            self.locked(lambda: None)

    def locked(self, action: Callable[[], T]) -> T:
        """Call `action` with the engine to itself, after any recovery and aborts that are due."""
        with self._lock:
            if not self._consistent:
                self._engine.abort_all()
            self._consistent = False
            while self._aborts:
                self._engine.abort([self._aborts.popleft()])
            result = action()
            self._consistent = True
            return result

    def after_fork(self) -> None:
        """Open requests stay the parent's, as do the threads that may hold the lock."""
        self._lock, self._control = threading.Lock(), threading.RLock()
        self._consistent &= not self._engine.requests
        self._callers.clear()

    def _update_engines(self, update: Update) -> None:
        self._attempt(lambda: update_engine(self._engine, self._model, update))

    def _sleep_engines(self, mode: SleepMode) -> None:
        if mode == "abort":
            self.locked(lambda: self._engine.abort(list(self._engine.requests)))
        while mode == "wait" and self._engine.busy:
            self.locked(lambda: self._step() if self._engine.busy else None)
        self._attempt(lambda: sleep_engine(self._engine))

    def _wake_engines(self) -> None:
        self._attempt(self._engine.wake_up)

    def _attempt(self, action: Callable[[], object]) -> None:
        """Like `locked`, for an action whose refusal leaves the other callers' requests sound."""

        def attempt() -> None:
            self._check_open()
            try:
                action()
            except (ValueError, BackendError):
                self._consistent = True
                raise

        self.locked(attempt)

    def _check_open(self) -> None:
        if not self._engine.runner.close.alive:
            raise RuntimeError("This LLM is closed; make a new one")

    def _add(self, requests: list[Request], pending: PendingOutputs, streamed: bool) -> None:
        self._check_open()
        if self.refusal:
            self._consistent = True
            raise BackendError(self.refusal)
        self._engine.add(requests, pending, streamed=streamed)

    def _next_outputs(self, pending: PendingOutputs) -> list[RequestOutput] | None:
        """None if there are none, and the engine is asleep."""
        if not pending:
            if self._engine.asleep:
                return None
            self._step()
        return self._take(pending) if pending else []

    def _take(self, pending: PendingOutputs) -> list[RequestOutput]:
        return take_outputs(pending)[0]

    def _step(self) -> None:
        scheduled = self._engine.schedule()
        try:
            executed = self._engine.run(scheduled)
        except BaseException:  # Most interrupts strike here, and cost other callers nothing.
            self._engine.cancel()
            self._consistent = True
            raise
        self._engine.update(scheduled, executed)


_ENGINES: weakref.WeakSet[SharedEngine] = weakref.WeakSet()


def _after_fork() -> None:
    for engine in _ENGINES:
        engine.after_fork()


os.register_at_fork(after_in_child=_after_fork)
