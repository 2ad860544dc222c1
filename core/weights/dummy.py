"""Random weights in place of a checkpoint's, for measuring speed without a download."""

from __future__ import annotations

import zlib
from dataclasses import dataclass

import numpy as np

from core.weights.checkpoint import Checkpoint
from core.weights.dtypes import STORAGE, DType
from core.weights.stored import Stored
from core.weights.weight import Weight

INIT_STD = 0.02
"""The standard deviation that transformers initialises with. It keeps float16 logits finite."""


@dataclass(frozen=True)
class DummyCheckpoint(Checkpoint):
    """Makes up whatever tensor is asked for, from its name alone, so all ranks agree."""

    dtype: DType = "float32"

    def _take(self, leaf: str, shape: tuple[int, ...]) -> Weight:
        name = self.prefix + leaf
        is_gain = leaf.endswith(("weight", "scale", "scalar")) and len(shape) == 1
        # Each row is the one before it, moved along by one. So only the first row and the last
        # column are kept, and the rest takes memory only as a worker reads each strip.
        generator = np.random.default_rng(zlib.crc32(name.encode()))
        values = generator.normal(is_gain, INIT_STD, sum(shape)).astype("<f4")
        data = values.view("<u4") >> 16 if self.dtype == "bfloat16" else values
        source = data.astype(STORAGE[self.dtype]).tobytes()
        self.taken[name] = Stored(source, 0, self.dtype, shape, (1,) * len(shape))
        return Weight(name, self.dtype, self.taken[name])
