"""Evens out the columns of a matrix before it is quantised, as SmoothQuant does but with no data.

Dividing a column by a factor, and multiplying its input by it, leaves the product as it was.
Rounding errs in proportion to the norms of a group's weights and of its inputs. Their product is
least when each column is as large as its input, and two things tell that an input is large: a high
gain in the layer norm that gives it, and a matrix that has learned to keep its column small.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from core.plugin import LayerNorm, Node, Pick, Weight
from core_plugin_cpu.updates import Current

Factors = NDArray[np.float32]


@dataclass(frozen=True)
class Smoothing:
    gain: Weight
    matrices: tuple[Weight, ...]

    def factors(self, current: Current) -> Factors:
        norms = [_relative(_column_norms(current(weight)), 1 / 16) for weight in self.matrices]
        # A tiny gain says little, since the norm's bias is then more.
        gains = _relative(current(self.gain).read_float32(), 1 / 4)
        factors: Factors = np.sqrt(np.min(norms, axis=0) / gains)
        return factors


def smoothing_for(source: Node, weights: Sequence[Weight]) -> Smoothing | None:
    """For the matrices that multiply `source`. None unless that is a layer norm's output."""
    if isinstance(source.op, Pick):
        source = source.inputs[0]
    return Smoothing(source.op.weight, tuple(weights)) if isinstance(source.op, LayerNorm) else None


def _column_norms(weight: Weight) -> Factors:
    pieces = (piece.read_float32() for _, piece in weight.strips())
    norms: Factors = np.sqrt(sum(np.einsum("oi,oi->i", rows, rows) for rows in pieces))
    return norms


def _relative(values: Factors, least: float) -> Factors:
    """Sizes against the median."""
    sizes = np.abs(values)
    with np.errstate(all="ignore"):
        relative: Factors = np.nan_to_num(sizes / np.median(sizes), nan=1).clip(least, 16)
    return relative
