"""Hands a matrix's rows to the native library, which packs them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from core.plugin import Weight
from core_plugin_cpu.codings import Coding
from core_plugin_cpu.given import given_rows
from core_plugin_cpu.native import FORMATS, STRIP, Engine
from core_plugin_cpu.smoothing import Factors
from core_plugin_cpu.updates import Current, as_loaded

WHOLE = 1 << 20
"""Up to so many weights are packed at once. Cutting them would take longer than packing does."""


def _pieces(weight: Weight) -> Iterable[tuple[int, Weight]]:
    return weight.strips() if weight.size > WHOLE else [(0, weight)]


@dataclass(frozen=True)
class Strips:
    """The strips of a matrix, from `first` on, that some weights share equally."""

    engine: Engine
    matrix: int
    coding: Coding
    first: int
    weights: Sequence[Weight]

    @property
    def stop(self) -> int:
        return self.first - (-self.weights[0].shape[0] // self._run)

    @property
    def _run(self) -> int:
        return STRIP // len(self.weights)

    def pack(self, current: Current = as_loaded, factors: Factors | None = None) -> None:
        """A few megabytes at a time, so that it takes little more than the packed weights."""
        for each in zip(*(_pieces(current(weight)) for weight in self.weights), strict=True):
            pieces = [piece for _, piece in each]
            alike = len({piece.dtype for piece in pieces}) == 1 and factors is None
            shares = [self._rows(piece, alike, factors) for piece in pieces]
            strips = shares[0] if len(shares) == 1 else np.concatenate(shares, axis=1)
            first, format = self.first + each[0][0] // self._run, pieces[0].dtype
            data = strips.ctypes.data, strips.nbytes, FORMATS[format if alike else "float32"]
            self.engine.call("cpu_pack", self.matrix, first, *data)

    def _rows(self, piece: Weight, as_stored: bool, factors: Factors | None) -> NDArray[Any]:
        """[strips, rows of each, columns], padded with zeros."""
        if self.coding.bits and not self.coding.rotated:
            rows = given_rows(piece, self.coding)
        else:
            rows = piece.view() if as_stored else piece.read_float32()
        if factors is not None:
            rows = rows / factors
        if missing := -len(rows) % self._run:
            rows = np.pad(rows, ((0, missing), (0, 0)))
        return rows.reshape(-1, self._run, rows.shape[1])
