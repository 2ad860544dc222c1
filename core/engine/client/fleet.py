"""Keeps all replicas on the same weights, and all awake or all asleep."""

from __future__ import annotations

import logging
import threading
import time
from concurrent.futures import wait

from core.engine.client.messages import Order
from core.engine.client.replica import Replica
from core.engine.client.router import ReplicaState, Router
from core.engine.lifecycle import Lifecycle, SleepMode
from core.loader.model_info import ModelInfo
from core.loader.updates.updater import Update

log = logging.getLogger(__name__)

AS_LOADED = Order(None, asleep=False)
PATIENCE = 0.01
"""Seconds between looks at whether requests have finished, or a replica has come up."""


class Fleet(Lifecycle):
    """An order holds if any replica follows it. The others are restarted, and follow it then."""

    def __init__(self, model: ModelInfo, precision: str, router: Router) -> None:
        self._router = router
        self._standing = AS_LOADED
        """What brings a replica that has just started level with the others."""
        self._membership = threading.Lock()
        """No replica joins while an order is under way, or it would miss that order."""
        super().__init__(model, precision)

    @property
    def refusal(self) -> str | None:
        return self._router.refusal

    @refusal.setter
    def refusal(self, reason: str | None) -> None:
        self._router.refusal = reason

    def join(self, index: int, state: ReplicaState) -> None:
        """Call this on the thread that listens to the replica. It serves once it is level."""
        followed = AS_LOADED
        while True:
            with self._membership:
                if (order := self._standing) is followed:
                    self._router.replica_up(index, state)
                    return
            state.replica.follow(order)
            followed = order

    def _update_engines(self, update: Update) -> None:
        self._give(Order(update, self._standing.asleep))

    def _sleep_engines(self, mode: SleepMode) -> None:
        self._router.check()
        if mode == "abort":
            self._router.abort_all()
        while mode == "wait" and self._router.is_busy:
            time.sleep(PATIENCE)
        self._give(Order(None, asleep=True))

    def _wake_engines(self) -> None:
        self._give(Order(None, asleep=False))

    def _give(self, order: Order) -> None:
        while True:
            self._router.check()
            with self._membership:
                if self._try_on(self._router.replicas, order):
                    self._standing = self._standing.then(order)
                    self._router.forget_prefixes()
                    return
            time.sleep(PATIENCE)

    def _try_on(self, replicas: list[Replica], order: Order) -> bool:
        """False if there is no replica, since all are restarting."""
        answers = {replica: replica.order(order) for replica in replicas}
        wait(answers.values())
        errors = {each: error for each, answer in answers.items() if (error := answer.exception())}
        if errors and len(errors) == len(replicas):
            raise next(iter(errors.values()))
        for replica, error in errors.items():
            log.error("%s cannot follow the others, and is restarted: %s", replica.name, error)
            replica.interrupt()
            while replica in self._router.replicas:  # Until then, it might be given a request.
                time.sleep(PATIENCE)
        return bool(replicas)
