"""How many tokens a step may hold while clients wait for their next token."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterator

STRETCH = 6
"""A step may take this many times as long as the shortest. What every step costs, such as reading
the weights, then takes at most one part in this many of the time."""
GRAIN = 16
"""Budgets are multiples of this, which fills the tiles of matrix products."""
FEWEST = 32
"""With fewer rows, products are less efficient than any timing of larger steps predicts."""


class Pace:
    """Predicts a step's time from the best times seen, since noise only ever adds to a time.

    A step bound by reading weights takes little longer than the shortest, so it is never cut. Small
    steps cannot make the budget shrink further, since they never have the best time for a token.
    """

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock = clock
        self._shortest = self._per_token = math.inf

    @property
    def budget(self) -> int | None:
        """The tokens that fit in `STRETCH` shortest steps. None until a step has been timed."""
        if self._shortest == math.inf:
            return None
        tokens = STRETCH * self._shortest / self._per_token
        return max(math.ceil(tokens / GRAIN) * GRAIN, FEWEST)

    @contextlib.contextmanager
    def timing(self, tokens: int, sampled: int) -> Iterator[None]:
        """Time a step. One that samples no row does not count: it has not read the output head."""
        began = self._clock()
        yield
        if sampled and (seconds := self._clock() - began) > 0:
            self._shortest = min(self._shortest, seconds)
            self._per_token = min(self._per_token, seconds / tokens)
