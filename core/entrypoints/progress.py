"""A progress bar for `generate`, which appears only once the work has taken a while."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from core.engine.request import Request

DELAY = 2.0
INTERVAL = 0.25


def _tqdm(**options: Any) -> Any:
    from tqdm.auto import tqdm  # Slow to import, and short work never needs it.

    return tqdm(**options)


class Progress:
    """Counts tokens rather than prompts, so that it moves for one long request too."""

    def __init__(self, requests: list[Request], bar: bool | Callable[..., Any]) -> None:
        self._requests = requests
        self._make_bar = bar if callable(bar) else _tqdm
        self._bar: Any = None
        self._shown = 0
        self._due = time.monotonic() + DELAY if bar else float("inf")

    def update(self) -> None:
        if time.monotonic() >= self._due:
            self._draw()
            self._due = time.monotonic() + INTERVAL

    def finish(self) -> None:
        """Draw the final state. `close` does not, so an interrupted bar stays where it stopped."""
        if self._bar is not None:
            self._draw()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _draw(self) -> None:
        done = total = finished = 0
        for request in self._requests:
            whole = request.max_length * request.resolved.params.n
            left = sum(
                request.max_length - s.cached for s in request.sequences if not s.finish_reason
            )
            done, total, finished = done + whole - left, total + whole, finished + (not left)
        if self._bar is None:
            self._bar = self._make_bar(total=total, initial=done, desc="Generating", unit="tok")
            self._shown = done
        self._bar.set_postfix_str(f"{finished}/{len(self._requests)} prompts", refresh=False)
        self._bar.update(max(done - self._shown, 0))  # Preemption can lower `done`.
        self._shown = max(done, self._shown)
