"""N-gram drafting (prompt look-up): propose what followed the last match of a sequence's end."""

from __future__ import annotations

from collections import Counter
from operator import itemgetter

from core.engine.plan_builder import DraftTokens
from core.engine.request import Sequence
from core.engine.scheduler import Chunk
from core.engine.spec_decode.costs import DraftCosts
from core.engine.spec_decode.matches import Matcher
from core.engine.spec_decode.speculator import Lookahead

ACCEPTED_MARGIN, REJECTED_MARGIN = 1.15, 1.5
"""A draft token counts as so many times its price, since chances and prices are estimates."""
LOWEST_CHANCE = 0.2
"""A token that is less likely to be accepted is not drafted at any price."""
PATIENCE = 5
"""For every so many looks in a row that draft nothing, one more step is skipped between looks."""
LONGEST_REST = 4
"""The most steps between two looks."""
WAIT_COST = 0.1
"""A guess at the share of a step for which a device idles, if the next waits for its tokens."""
ONSET_MEMORY = 16
"""About how many looks the gain from waiting rests on."""


class NgramProposer:
    """Drafts only as many tokens as are likely to pay for themselves.

    Args:
        overhead: A first estimate of the fixed cost of a step, measured in tokens.
    """

    reads_tokens = False

    def __init__(self, shortest: int, longest: int, overhead: float) -> None:
        self._matcher, self._costs = Matcher(shortest, longest), DraftCosts(overhead)
        self._idle_looks = self._rest = 0
        self._wait_gain = 0.0
        """The steps saved of late, for each look that follows one in vain, by knowing the token."""

    def expects_drafts(self) -> bool:
        """Behind a placeholder, a new match is seen a step late. In an edit, that is often."""
        return self._wait_gain > WAIT_COST and self._rest <= 0

    def rests(self, chunks: list[Chunk]) -> bool:
        for _, count in chunks:
            if count > 1:  # A prefill leaves no arithmetic to spare, and may begin a new text.
                self._idle_looks = self._rest = 0
                self._costs.new_batch()
                return True
        self._rest -= 1
        return self._rest >= 0

    def wanted(self, chunks: list[Chunk], limits: Lookahead) -> Lookahead:
        if self._costs.stale:
            return {}
        offers = [
            (chance, sequence)
            for sequence, most in limits.items()
            for chance in self._matcher.chances(sequence, most, LOWEST_CHANCE)
        ]
        offers.sort(key=itemgetter(0), reverse=True)
        count, speed = self._best_count(offers, len(chunks))
        if self._idle_looks:
            gain = min(speed - 1, offers[0][0]) if count else 0
            self._wait_gain += (gain - self._wait_gain) / ONSET_MEMORY
        if count:
            self._idle_looks = 0
            return Counter(sequence for _, sequence in offers[:count])
        self._idle_looks += 1
        self._rest = min(self._idle_looks // PATIENCE, LONGEST_REST)
        return {}

    def propose(self, chunks: list[Chunk], lookahead: Lookahead) -> DraftTokens:
        return {each: self._matcher.following(each, count) for each, count in lookahead.items()}

    def ended(self, sequences: int, drafts: int, seconds: float) -> None:
        self._costs.observe(sequences, drafts, seconds)

    def _best_count(
        self, offers: list[tuple[float, Sequence]], sequences: int
    ) -> tuple[int, float]:
        """How many of the likeliest tokens give the best speed, and that over a plain step's."""
        drafting = set()
        best, best_speed, accepted = 0, 1.0, 0.0
        for count, (chance, sequence) in enumerate(offers, 1):
            drafting.add(sequence)
            accepted += chance
            price = self._costs.price(sequences, count)
            # An accepted token saves its own row of a later step. It saves the rest of that step
            # only if the other sequences get ahead too, since a batch ends with its slowest.
            worth = min(price + (1 - price) * (len(drafting) / sequences) ** 2, 1)
            cost = price * (ACCEPTED_MARGIN * accepted + REJECTED_MARGIN * (count - accepted))
            if (speed := (sequences + worth * accepted) / (sequences + cost)) > best_speed:
                best, best_speed = count, speed
        return best, best_speed
