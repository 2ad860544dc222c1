"""The methods that a training loop calls between its steps. `docs/training.md` describes them."""

from __future__ import annotations

from collections.abc import Iterable

from core.engine.lifecycle import SleepMode
from core.engine.shared_engine import SharedEngine
from core.loader.updates.updater import NamedTensors


class TrainingMethods:
    """Part of `LLM`."""

    _shared: SharedEngine

    def update_weights(self, named_tensors: NamedTensors) -> None:
        """Replace some or all weights, given as `named_parameters()` or `state_dict()` gives them.

        The tensors are copied. If anything is wrong with one, `ValueError` is raised and nothing
        changes. The prefix cache is emptied, and open requests go on under the new weights.
        """
        self._shared.update_weights(named_tensors)

    def stage_weights(self, named_tensors: NamedTensors) -> None:
        """Like `update_weights`, for a caller that has one tensor at a time.

        All that is staged takes effect at once: at the next request, `update_weights` or `wake_up`.
        """
        self._shared.stage_weights(named_tensors)

    def sleep(self, level: int = 1, mode: SleepMode = "abort") -> None:
        """Give the device's memory back. Level 2 also discards the host's copy of updated weights.

        `mode` is for open requests: "abort" them, "wait" for them, or "keep" them for the wake.
        """
        self._shared.sleep(level, mode)

    def wake_up(self, tags: Iterable[str] | None = None) -> bool:
        """Resume, once both "weights" and "kv_cache" have been named. Returns whether they have."""
        return self._shared.wake_up(tags)

    def is_sleeping(self) -> bool:
        return self._shared.is_sleeping
