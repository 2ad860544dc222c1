"""Replaces each image's placeholder in a prompt with its tokens, and finds where they are."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from core.loader.images.family import Family, Layout
from core.loader.tokenizer import SEAM, Tokenizer

Prompt = str | list[int]
P = TypeVar("P", str, list[int], Prompt)
CUT = "truncate_prompt_tokens would cut into an image; keep more tokens, or send fewer images"


class Placeholders:
    def __init__(self, tokenizer: Tokenizer, image_token: int, family: Family) -> None:
        self._tokenizer, self.image_token = tokenizer, image_token
        self._image_text = tokenizer.decode([image_token])
        self.text = family.placeholder or self._image_text
        self.in_chat = family.in_chat.format(self.text)
        """What a chat template writes for an image."""
        self._has_margins = family.has_margins
        token = tokenizer.token_id(self.text)
        if token is None or self._plain(self._image_text) != [image_token]:
            raise ValueError("The tokenizer lacks the tokens for images; use the model's own")
        self.token = token
        spellings = "|".join(map(re.escape, {self.text, self._image_text}))
        self._first_letters = re.compile(f"(?={spellings}).")

    def as_text(self, text: str) -> str:
        """Break up any token for images that a text spells, so that it is read as plain text."""
        return self._first_letters.sub(rf"\g<0>{SEAM}", text)

    def are_bare(self, prompt: Prompt, images: int) -> bool:
        """True if there is a placeholder for each image, and False if they may be expanded."""
        placeholders, image_tokens = self._counts(prompt)
        if placeholders == images and (self.token == self.image_token or not image_tokens):
            return True
        if image_tokens <= images:
            raise self._mismatch(prompt, images)
        return False

    def expanded(self, prompt: P, layouts: Sequence[Layout]) -> P:
        if not isinstance(prompt, str):
            return self._in_tokens(prompt, layouts)
        first, *rest = prompt.split(self.text)
        return first + "".join(self._spelt(a) + b for a, b in zip(layouts, rest, strict=True))

    def check_expanded(self, prompt: Prompt, layouts: Sequence[Layout]) -> None:
        """The prompt must have each image's tokens, spaced as the processor spaces them."""
        if self._counts(prompt)[1] != sum(layout.tokens for layout in layouts):
            raise self._mismatch(prompt, len(layouts))
        if isinstance(prompt, str):
            prompt = self._plain(prompt[prompt.find(self._image_text) :])
        for found, layout in zip(self.positions(prompt, layouts), layouts, strict=True):
            expected = self._find(self._plain(self._spelt(layout)))
            if not np.array_equal(np.diff(found), np.diff(expected)):
                raise self._mismatch(prompt, len(layouts))

    def positions(self, tokens: list[int], layouts: Sequence[Layout]) -> list[NDArray[np.int32]]:
        """Those of each image's tokens in an expanded prompt."""
        found, counts = self._find(tokens), [layout.tokens for layout in layouts]
        if len(found) < sum(counts):
            raise ValueError(CUT)
        if len(found) > sum(counts):  # The tokenizer has found one that is spelt otherwise.
            raise self._mismatch(tokens, len(layouts))
        return np.split(found, np.cumsum(counts[:-1], dtype=int)) if counts else []

    def _counts(self, prompt: Prompt) -> tuple[int, int]:
        if isinstance(prompt, str):
            return prompt.count(self.text), prompt.count(self._image_text)
        return prompt.count(self.token), prompt.count(self.image_token)

    def _mismatch(self, prompt: Prompt, images: int) -> ValueError:
        if (count := self._counts(prompt)[0]) == images:
            return ValueError(f"The prompt has {self._image_text}; write {self.text} for an image")
        return ValueError(
            f"The prompt has {count} of the placeholder {self.text} for {images} image(s); "
            "write it once for each image"
        )

    def _in_tokens(self, tokens: Sequence[int], layouts: Sequence[Layout]) -> list[int]:
        """The white space around a placeholder joins that of its text, as in a whole prompt."""
        places = [at for at, token in enumerate(tokens) if token == self.token]
        texts = dict(zip(places, map(self._spelt, layouts), strict=True))
        for near in [at + step for at in places for step in (-1, 1)] if self._has_margins else ():
            text = self._tokenizer.token_text(tokens[near]) if 0 <= near < len(tokens) else ""
            if text.isspace():
                texts[near] = text
        expanded: list[int] = []
        for is_text, run in itertools.groupby(range(len(tokens)), texts.__contains__):
            if is_text:
                expanded += self._plain("".join(texts[at] for at in run))
            else:
                expanded += (tokens[at] for at in run)
        return expanded

    def _find(self, tokens: Sequence[int]) -> NDArray[np.int32]:
        return np.flatnonzero(np.asarray(tokens) == self.image_token).astype(np.int32)

    def _spelt(self, layout: Layout) -> str:
        return layout.text.replace("{0}", self._image_text)

    def _plain(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)
