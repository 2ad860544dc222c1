"""What draft tokens add to the time of a step, learnt from the steps that run."""

from __future__ import annotations

from collections import deque

MEMORY = 6
"""About how many steps each price rests on."""
FIRST_WEIGHT = 0.5
"""For how many steps a first estimate counts."""
STALE = 64
"""After so many steps with draft tokens, one runs without, to have a time to compare with."""
FORGETTING = 1 / 16
"""How far a price returns to its first estimate in `STALE` steps. A price that noise has made too
high would otherwise stay so, since nothing is drafted at it."""
HIGHEST = 1.25
"""A draft token cannot cost much more than another sequence would. Any more is noise."""


class DraftCosts:
    """A *price* is a draft token's time, over that of a token in a step with no drafts.

    It is near 0 while reading the weights is all that takes time. It is near 1 where arithmetic
    does, or where each token goes to other experts. Kernels change with the number of rows, so
    there is a price for each power of two of the sequences, and of the draft tokens.

    Args:
        overhead: The fixed cost of a step, measured in tokens, for the first estimates.
    """

    def __init__(self, overhead: float) -> None:
        self._overhead = overhead
        self._learnt: dict[tuple[int, int], tuple[float, float]] = {}
        """How far a price lies above its first estimate, and the weight of the evidence."""
        self._plain: deque[float] = deque(maxlen=3)
        """The seconds of the latest steps of this batch that had no draft tokens."""
        self._sequences = self._steps = self._drafting_steps = 0

    @property
    def stale(self) -> bool:
        return self._drafting_steps >= STALE

    def price(self, sequences: int, drafts: int) -> float:
        excess, _ = self._learnt.get((sequences.bit_length(), drafts.bit_length()), (0, 0))
        return max(sequences / (self._overhead + sequences) + excess, 0)

    def new_batch(self) -> None:
        """Later steps have other contexts, so their times cannot be compared with those so far."""
        self._plain.clear()

    def observe(self, sequences: int, drafts: int, seconds: float) -> None:
        """Learn from a step that only decodes."""
        if sequences != self._sequences:
            self._sequences = sequences
            self.new_batch()
        if drafts and self._plain:
            self._compare(sequences, drafts, seconds / min(self._plain))
        elif not drafts and seconds > 0:  # A program's tests may have stopped the clock.
            self._plain.append(seconds)
        self._drafting_steps = self._drafting_steps + 1 if drafts else 0
        self._steps += 1
        if self._steps % STALE == 0:
            for key, (excess, weight) in self._learnt.items():
                self._learnt[key] = excess * (1 - FORGETTING), weight

    def _compare(self, sequences: int, drafts: int, slowdown: float) -> None:
        seen = min(max((slowdown - 1) * sequences / drafts, 0), HIGHEST)
        evidence = min(2 * drafts / sequences, 1) ** 2  # A few among many are lost in the noise.
        key = sequences.bit_length(), drafts.bit_length()
        excess, weight = self._learnt.get(key, (0, FIRST_WEIGHT))
        weight = min(weight + evidence, MEMORY)
        excess += (seen - self.price(sequences, drafts)) * evidence / weight
        self._learnt[key] = excess, weight
        # Untried sizes follow suit, but only half way up, so that one slow step cannot close all.
        for size in range(1, key[1] + 3):
            if self._learnt.get((key[0], size), (0, FIRST_WEIGHT))[1] == FIRST_WEIGHT:
                self._learnt[key[0], size] = min(excess, excess / 2), FIRST_WEIGHT
