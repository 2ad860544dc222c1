"""A test sequence, with the output that is expected for each of its tokens."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from core.testing.conformance.maths import Array
from core.testing.harness import Chunk


@dataclass(eq=False)
class BenchSeq:
    tokens: list[int]
    blocks: list[int]
    expected: Array
    positions: Array
    """Each token's. A sequence reaches far by leaving gaps, which no chunk may span."""
    named: Mapping[str, Array]
    """Its named inputs, with a row for each token. Any other is zeros."""
    cached: int = 0
    """How many of `tokens` have run."""
    slots: tuple[int, int] | None = None
    """The slots of recurrent state that its next step reads and writes. Each step swaps them."""
    window_blocks: dict[int, list[int]] | None = None

    @property
    def left(self) -> int:
        return len(self.tokens) - self.cached

    def chunk(self, count: int) -> Chunk:
        tokens, first = self.tokens[self.cached : self.cached + count], self.positions[self.cached]
        return Chunk(tokens, self.blocks, int(first), self.slots, self.window_blocks)

    def input(self, label: str, count: int, width: int) -> Array:
        """A named input for the next `count` tokens."""
        if label not in self.named:
            return np.zeros((count, width), np.float32)
        return self.named[label][self.cached : self.cached + count].astype(np.float32)
