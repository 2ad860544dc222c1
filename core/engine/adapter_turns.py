"""Shares the worker's LoRA slots among any number of adapters."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from core.engine.request import Request, Sequence
from core.graph.ops.lora import ADAPTER
from core.plugin.step import Batch, Floats

if TYPE_CHECKING:
    from core.loader.adapters import Adapter


@dataclass(slots=True)
class Group:
    """Requests of one adapter, in their order of arrival."""

    requests: dict[Request, None] = field(default_factory=dict)
    priorities: Counter[int] = field(default_factory=Counter)

    @property
    def priority(self) -> int:
        return min(self.priorities)

    def add(self, request: Request) -> None:
        self.requests[request] = None
        self.priorities[request.priority] += 1

    def remove(self, request: Request) -> None:
        del self.requests[request]
        self.priorities[request.priority] -= 1
        if not self.priorities[request.priority]:
            del self.priorities[request.priority]


class Turn(NamedTuple):
    started: list[Request]
    """They may be scheduled now, unless they have an `error`."""
    stopped: list[Request]
    """They have lost their slot to more urgent requests, and wait for another turn."""


class AdapterTurns:
    """A request reaches the scheduler only while its adapter holds a slot.

    A turn serves all the requests that wait for an adapter, which keeps the batches of an offline
    job full. An adapter that finds no idle slot closes the emptiest one to later requests, so it
    waits only for those that are in that slot already.
    """

    def __init__(self, slots: int, load: Callable[[Adapter, int], object]) -> None:
        """`load` fills a slot, counted from 1. Its `ValueError` fails the adapter's requests."""
        self._count, self._load = slots, load
        self._slots: dict[Adapter, int] = {}  # Least recently used first.
        self._holding: dict[Adapter, Group] = {}
        self._waiting: dict[Adapter, Group] = {}
        self.due = False
        """Whether `next_turn` may have something to do."""

    @property
    def queued(self) -> int:
        return sum(len(group.requests) for group in self._waiting.values())

    def add(self, request: Request) -> None:
        _join(self._waiting, [request])
        self.due = True

    def remove(self, request: Request) -> None:
        if (adapter := request.adapter) is None:
            return
        for groups in self._waiting, self._holding:
            if adapter in groups and request in groups[adapter].requests:
                groups[adapter].remove(request)
                if not groups[adapter].requests:
                    del groups[adapter]
                    self.due = bool(self._waiting)

    def clear(self) -> None:
        """Forget all requests. The slots keep their adapters."""
        self._holding, self._waiting, self.due = {}, {}, False

    def next_turn(self) -> Turn:
        turn, closed = Turn([], []), set["Adapter"]()
        # Stopped requests count only from the next turn, or they could stop what this one starts.
        priorities = {adapter: group.priority for adapter, group in self._waiting.items()}
        for adapter, priority in sorted(priorities.items(), key=lambda item: item[1]):
            if len(closed) == self._count:
                break
            if adapter in closed:
                continue
            if adapter not in self._holding and len(self._holding) == self._count:
                victim = self._victim(priority, closed)
                if self._holding[victim].priority <= priority:
                    closed.add(victim)
                    continue
                stopped = self._holding.pop(victim).requests
                _join(self._waiting, stopped)
                turn.stopped.extend(stopped)
            turn.started.extend(self._start(adapter))
        self.due = bool(turn.stopped)
        return turn

    def inputs(self, sequences: list[Sequence], batch: Batch) -> dict[str, Floats]:
        if not self._holding:
            return {}
        slots = [self._slots[a] if (a := each.request.adapter) else 0 for each in sequences]
        return {ADAPTER: np.repeat(np.array(slots, np.float32), np.diff(batch.starts))[:, None]}

    def _victim(self, priority: int, closed: set[Adapter]) -> Adapter:
        """An adapter that `priority` outranks if there is any, and then the least busy."""
        held = {adapter: group for adapter, group in self._holding.items() if adapter not in closed}
        return min(held, key=lambda a: (held[a].priority <= priority, len(held[a].requests)))

    def _start(self, adapter: Adapter) -> Iterable[Request]:
        requests = self._waiting.pop(adapter).requests
        slot = self._slots.pop(adapter, None)
        if slot is None:
            if len(self._slots) == self._count:
                idle = (each for each in self._slots if each not in self._holding)
                del self._slots[min(idle, key=lambda each: each in self._waiting)]
            slot = min(set(range(1, self._count + 1)).difference(self._slots.values()))
            try:
                self._load(adapter, slot)
            except ValueError as error:
                for request in requests:
                    request.error = error
                return requests
        self._slots[adapter] = slot
        _join(self._holding, requests)
        return requests


def _join(groups: dict[Adapter, Group], requests: Iterable[Request]) -> None:
    for request in requests:
        assert request.adapter is not None
        groups.setdefault(request.adapter, Group()).add(request)
