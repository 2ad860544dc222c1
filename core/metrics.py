"""What `LLM.get_metrics` returns: vLLM's classes, for the series that the server also has."""

from __future__ import annotations

from dataclasses import dataclass

__all__ = ["Counter", "Gauge", "Histogram", "Metric", "Vector"]

SECONDS = [round(step * 10**power, 6) for power in range(-3, 4) for step in (1, 1.5, 2.5, 5, 7.5)]
TOKENS = [step * 10**power for power in range(7) for step in (1, 2, 5)]
"""The upper bounds of the buckets of histograms."""


@dataclass
class Metric:
    name: str
    labels: dict[str, str]


@dataclass
class Counter(Metric):
    value: int


@dataclass
class Gauge(Metric):
    value: float


@dataclass
class Vector(Metric):
    """A counter for each position."""

    values: list[int]


@dataclass
class Histogram(Metric):
    count: int
    sum: float
    buckets: dict[str, int]
    """How many values were at most each bound, of which the last is "+Inf"."""
