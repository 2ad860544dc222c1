"""Telling a fault from rounding, given the error of each row and the error that rounding makes."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from core.graph import ops
from core.plugin import Node
from core.plugin.step import Floats
from core.testing.verify.steps import Mask

MARGIN = 3.0
"""A sound device errs up to so many times as much as the reference does when it rounds."""
RUN, SHORTEST_RUN = 32, 8
"""The median error is taken over runs of about so many rows. A shorter one proves nothing."""


@dataclass(frozen=True)
class Tolerance:
    """Rounding errors have a long tail, so a run of rows has a tighter limit than one row."""

    typical: float
    """The limit on the median of a run."""
    worst: float | None
    """The limit on a single row. There is none where a near tie may choose another expert."""
    local: Floats | None = None
    """For each row, a limit that takes the place of `typical` where it is higher."""

    @classmethod
    def around(cls, noise: Floats, margin: float = MARGIN, *, routed: bool = False) -> Tolerance:
        """`noise` has, for each row, the error that rounding alone makes."""
        limits = margin * noise
        return cls(float(np.median(limits)), None if routed else 2 * float(limits.max()), limits)

    def exceeded(self, errors: Floats, decodes: Mask) -> Mask:
        """The rows that are wrong. Prefills and decodes run apart, as they do on a device."""
        wrong: Mask = ~np.isfinite(errors)
        if self.worst is not None:
            wrong |= errors > self.worst
        for phase in np.flatnonzero(decodes), np.flatnonzero(~decodes):
            if len(phase) < SHORTEST_RUN:
                continue
            for run in np.array_split(phase, max(len(phase) // RUN, 1)):
                local = 0 if self.local is None else float(np.median(self.local[run]))
                if np.median(errors[run]) > (limit := max(self.typical, local)):
                    wrong[run] |= errors[run] > limit
        return wrong


def relative_errors(found: Floats, expected: Floats) -> Floats:
    """Each row's distance over its length, or over the median length if that is more."""
    with np.errstate(all="ignore"):
        lengths = np.linalg.norm(expected, axis=1)
        scales = np.maximum(lengths, max(np.median(lengths), np.float32(1e-30)))
        errors: Floats = np.linalg.norm(found - expected, axis=1) / scales
    return np.where(np.isfinite(errors), errors, np.float32(np.inf))


def is_routed(nodes: Iterable[Node]) -> bool:
    return any(isinstance(node.op, ops.Experts | ops.Route) for node in nodes)
