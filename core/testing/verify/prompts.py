"""The prompts. They are made here, so that a run involves no text of the user's."""

from __future__ import annotations

import random

from core.loader.model_info import ModelInfo

SENTENCES = (
    "The ferry left the harbour at {} in the morning, with the wind against it.",
    "A baker in the next street sells {} loaves on a good day, and half as many when it rains.",
    "Nobody could remember who had planted the {} pear trees behind the school.",
    "def area(width):\n    return width * {}\n",
    "Water boils at a lower temperature on a mountain, because the air is thinner there.",
    '"Have you counted them?" she asked. "Twice," he said, "and there are {} of them."',
    "The committee met {} times before it agreed on the colour of the new bridge.",
    "Le train de {} heures est arrivé en retard, comme tous les lundis.",
    "To make the soup, chop the onions finely and let them soften for {} minutes.",
    "Light from the nearest stars takes several years to reach us.\n\n",
    'The server answered {{"status": "ok", "items": {}}} and closed the connection.',
    "In the year {} the river changed its course, and the mill was left standing in a field.",
)
STRAY_EVERY = 29
"""One token in so many is drawn from the whole vocabulary, since text has mostly low ids."""


class Prompts:
    """Prose, on which a model is as sure and as sensitive as in use. Every run has the same."""

    def __init__(self, model: ModelInfo) -> None:
        self._tokenizer, self._vocabulary = model.tokenizer, model.vocab_size
        self._random = random.Random(0)

    def make(self, length: int) -> list[int]:
        tokens = list(self._tokenizer.specials_around()[0]) if self._tokenizer else []
        while len(tokens) < length:
            tokens += self._sentence()
        for place in range(STRAY_EVERY, length, STRAY_EVERY):
            tokens[place] = self._any_token()
        return tokens[:length]

    def _sentence(self) -> list[int]:
        text = " " + self._random.choice(SENTENCES).format(self._random.randrange(2, 2000))
        tokens = self._tokenizer.encode(text, add_special_tokens=False) if self._tokenizer else []
        return [token for token in tokens if token < self._vocabulary] or [self._any_token()]

    def _any_token(self) -> int:
        return self._random.randrange(self._vocabulary)
