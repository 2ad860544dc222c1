"""The workers of one engine, by name: the model's, and beside it a draft model's and a tower's."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from core.executor.distributed_worker import DistributedWorker
from core.plugin import Worker

MODEL, DRAFT, TOWER = "model", "draft", "tower"


class Workers:
    """The other workers are never sharded. They share the device of the model's first rank."""

    def __init__(self, worker: Worker, new_worker: Callable[[], Worker]) -> None:
        self._by_name, self._new_worker = {MODEL: worker}, new_worker

    def __getitem__(self, name: str) -> Worker:
        """Makes the worker when it is first asked for."""
        if name not in self._by_name:
            main = None if name == MODEL else self[MODEL]
            self._by_name[name] = (
                main.beside(name) if isinstance(main, DistributedWorker) else self._new_worker()
            )
        return self._by_name[name]

    def close(self) -> None:
        with contextlib.ExitStack() as stack:  # Closes all, last first, even if one fails.
            for worker in self._by_name.values():
                stack.callback(worker.close)

    def discard(self) -> None:
        """Close the workers, so that new ones take their names."""
        try:
            self.close()
        finally:
            self._by_name = {}
