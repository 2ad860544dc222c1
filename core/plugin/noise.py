"""Randomness as a pure function of seed and position, so that no device needs a generator."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from core.plugin.step import Floats, Ints

DRAW_CHUNK = 256
"""Sampling first picks a chunk of this many consecutive token ids, then a token within it."""


def noise_count(vocab_size: int) -> int:
    """Noise values needed to sample a token: one per chunk, then one per offset in a chunk."""
    return -(-vocab_size // DRAW_CHUNK) + DRAW_CHUNK


class PhiloxGenerator:
    """Philox4x64-10 with the key (seed, 0) and the counters (1, position, 0, 0), (2, ...), ..."""

    @functools.cached_property  # A worker that makes these numbers itself never loads numpy.random.
    def _philox(self) -> tuple[np.random.Philox, Any]:
        philox = np.random.Philox(key=0)
        return philox, philox.state  # Resetting the state is far cheaper than a new Philox.

    def noise(self, seeds: NDArray[np.uint64], positions: Ints, count: int) -> Floats:
        philox, fresh = self._philox
        words = np.empty((len(seeds), count), np.uint64)
        for row, (seed, position) in enumerate(zip(seeds, positions, strict=True)):
            fresh["state"]["key"][0] = seed
            fresh["state"]["counter"][1] = position
            philox.state = fresh
            words[row] = philox.random_raw(count)
        uniform = ((words >> np.uint64(40)) + 0.5) / 2**24
        gumbel: Floats = (-np.log(-np.log(uniform))).astype(np.float32)
        return gumbel
