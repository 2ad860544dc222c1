"""Updates of the weights, sleep and waking: the rules that `LLM` and `AsyncLLM` share."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cached_property
from typing import Any, Literal, get_args

from core.engine.engine import Engine
from core.engine.pooling.engine import PoolingEngine
from core.executor.memory import return_to_system
from core.loader.model_info import ModelInfo
from core.loader.updates.updater import NamedTensors, Update, Updater, Version
from core.loader.updates.values import Copy
from core.weights.stored import Stored

SleepMode = Literal["abort", "wait", "keep"]
"""What becomes of open requests: they end, they finish first, or they go on after the wake."""

MEMORY = frozenset({"weights", "kv_cache"})
TAGS = (*sorted(MEMORY), "scheduling")


class Lifecycle(ABC):
    """A subclass carries the orders to one engine, or to several. Every method may block.

    Each order either succeeds, or raises and leaves the engines as they were.
    """

    def __init__(self, model: ModelInfo, precision: str) -> None:
        self._model, self._precision = model, precision
        self._control = threading.RLock()
        self._version = Version()
        self._staged: dict[str, Stored] = {}
        self._discarded: set[str] = set()
        """Tensors whose updates a sleep of level 2 dropped. The checkpoint's would be stale."""
        self._sleeping: frozenset[str] = frozenset()
        """The tags that the caller has yet to wake."""
        self.refusal: str | None = None
        """Why no request is taken, for as long as the engines sleep."""

    @abstractmethod
    def _update_engines(self, update: Update) -> None: ...

    @abstractmethod
    def _sleep_engines(self, mode: SleepMode) -> None: ...

    @abstractmethod
    def _wake_engines(self) -> None: ...

    @cached_property
    def _updater(self) -> Updater:
        assert self._model.tracing is not None
        return Updater(self._model.tracing, self._precision, _copy_torch)

    @property
    def is_sleeping(self) -> bool:
        return bool(self._sleeping)

    def update_weights(self, named_tensors: NamedTensors) -> None:
        with self._control:
            self._apply(self._updater.read(named_tensors))
            self._wake_if_due()

    def stage_weights(self, named_tensors: NamedTensors) -> None:
        with self._control:
            tensors = self._updater.read(named_tensors)
            self._updater.check(tensors)
            self._staged |= tensors

    def apply_staged(self) -> None:
        with self._control:
            if self._staged:
                self._apply({})
                self._wake_if_due()

    def sleep(self, level: int, mode: SleepMode) -> None:
        if level not in (1, 2):
            raise ValueError(
                f"level={level!r:.40} must be 1, or 2 to discard the updated weights too; core has "
                "no level 0, which only pauses"
            )
        if mode not in get_args(SleepMode):
            raise ValueError(f'mode={mode!r:.40} must be "abort", "wait" or "keep"')
        with self._control:
            if self.refusal is None:
                self.refusal = _asleep(MEMORY)
                try:
                    self._sleep_engines(mode)
                except BaseException:
                    self.refusal = None
                    raise
            self._sleeping, self.refusal = MEMORY, _asleep(MEMORY)
            if level == 2:
                self._discard_updates()

    def wake_up(self, tags: Iterable[str] | None) -> bool:
        """The engines load only once every tag is awake, and so only once, with the new weights."""
        woken = list(TAGS if tags is None else tags)
        if not all(tag in TAGS for tag in woken):
            raise ValueError(f"tags={tags!r:.100} must be None, or a list of some of {list(TAGS)}")
        with self._control:
            self._apply({})
            self._sleeping = self._sleeping.difference(woken)
            self._wake_if_due()
            return not self._sleeping

    def _apply(self, tensors: dict[str, Stored]) -> None:
        """If this fails, what was staged stays so: no request runs on the weights from before."""
        if given := self._staged | tensors:
            self._change_to(self._updater.version(self._version.tensors | given))
            self._discarded, self._staged = self._discarded.difference(given), {}

    def _discard_updates(self) -> None:
        if updated := self._version.tensors.keys() | self._staged.keys():
            self._change_to(self._updater.version({}))
            self._discarded, self._staged = self._discarded | updated, {}
            return_to_system()

    def _change_to(self, version: Version) -> None:
        self._update_engines(version.since(self._version))
        self._version = version

    def _wake_if_due(self) -> None:
        if self.refusal is None:
            return
        if self._sleeping:
            self.refusal = _asleep(self._sleeping)
        elif self._discarded:
            self.refusal = (
                f"sleep(level=2) discarded the updated values of {len(self._discarded)} tensors, "
                f"such as {min(self._discarded)}; pass them to update_weights again, or sleep with "
                "level=1, which keeps them"
            )
        else:
            try:
                self._wake_engines()
            except BaseException:
                self._sleeping, self.refusal = MEMORY, _asleep(MEMORY)
                raise
            self.refusal = None


def _asleep(tags: frozenset[str]) -> str:
    call = "wake_up()" if tags == MEMORY else f"wake_up(tags={sorted(tags)})"
    return f"The engine is asleep; call {call} first"


def _copy_torch(name: str, tensor: Any) -> Copy:
    from core.reference.snapshots import copy_to_host  # The caller has imported torch already.

    return copy_to_host(name, tensor)


def update_engine(engine: Engine, model: ModelInfo, update: Update) -> None:
    assert model.tracing is not None
    engine.update_weights(update.changes(model.tracing))
    if engine.asleep and not any(update.weights.values()):  # A sleep has discarded the updates.
        return_to_system()
    if isinstance(engine, PoolingEngine) and update.pooler:
        engine.pooler = update.pooler


def sleep_engine(engine: Engine) -> None:
    try:
        engine.sleep()
    except BaseException:  # For one, it refuses if the model's files have changed.
        engine.wake_up()
        raise
