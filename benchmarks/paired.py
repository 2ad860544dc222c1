"""Comparing two timings on a machine whose speed drifts."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple


class Ratio(NamedTuple):
    median: float
    low: float
    high: float

    @classmethod
    def of(cls, ratios: list[float]) -> Ratio:
        return cls(statistics.median(ratios), min(ratios), max(ratios))

    def __str__(self) -> str:
        return f"{self.median:.2f} ({self.low:.2f} to {self.high:.2f})"


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def speed_ratio(ours: Callable[[], float], base: Callable[[], float], rounds: int) -> Ratio:
    """Above 1 if `ours` is faster. Both return seconds; each goes first in half of the rounds."""
    ours(), base()
    ratios = []
    for number in range(rounds):
        times = {each: each() for each in ((ours, base) if number % 2 else (base, ours))}
        ratios.append(times[base] / times[ours])
    return Ratio.of(ratios)
