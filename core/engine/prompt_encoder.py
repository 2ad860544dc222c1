"""Tokenises and truncates a prompt, with exactly one BOS token."""

from __future__ import annotations

import itertools

from core.loader.tokenizer import SEAM, Tokenizer

SLICE = 1 << 16
"""Tokenising takes a hundred times a text's memory, so a text is measured in slices this long."""
MARGIN = 64
"""How many tokens near a cut may differ from those of the whole text."""


class PromptEncoder:
    """`add_special_tokens` is as in transformers, but a text with a BOS token gets no other.

    None is for a rendered chat, which gets a BOS token if it lacks one, and nothing at its end.
    """

    def __init__(self, tokenizer: Tokenizer, add_special_tokens: bool | None) -> None:
        self._tokenizer = tokenizer
        self._start, end = tokenizer.specials_around()
        self._start_text = tokenizer.decode(self._start)
        self._adds_start = add_special_tokens is not False
        self._end = end if add_special_tokens else []

    def encode(self, text: str, keep: int | None = None, side: str = "left") -> list[int]:
        """With `keep`, truncate from one `side` to that many tokens, sparing BOS and EOS."""
        has_start = bool(self._start) and text.lstrip().startswith(self._start_text)
        start = self._start if self._adds_start and not has_start else []
        if keep is None:
            return [*start, *self._plain(text), *self._end]
        window = self.window(text, keep + MARGIN, side)
        ids = [*start, *self._plain(window), *self._end]
        if len(ids) <= keep:
            return ids
        start = self._start if start or has_start else []
        if (room := keep - len(start) - len(self._end)) < 0:
            return ids[-keep:] if side == "left" else ids[:keep]
        inner = ids[: len(ids) - len(self._end)]
        if side == "left":
            return start + inner[len(inner) - room :] + self._end
        return inner[: len(start) + room] + self._end

    def exceeds(self, text: str, limit: int) -> bool:
        """True only if a text has far more than `limit` tokens. Cuts add only a few."""
        if len(text) <= max(SLICE, 6 * limit):
            return False
        slices = (text[start : start + SLICE] for start in range(0, len(text), SLICE))
        counts = itertools.accumulate(len(self._plain(each)) for each in slices)
        return any(total > 2 * limit for total in counts)

    def window(self, text: str, tokens: int, side: str) -> str:
        """An end of `text` with at least that many tokens, cut at a space if one is near."""
        length = SLICE
        while length < len(text):
            if side == "left":
                window = text[-length:]
                window = window[max(window.find(" ", 0, SLICE // 2), 0) :]
            else:
                window = text[:length]
            if len(self._plain(window)) >= tokens:
                return window
            length *= 2
        return text

    def _plain(self, text: str) -> list[int]:
        first, *rest = text.split(SEAM)
        tokens = self._tokenizer.encode(first, add_special_tokens=False)
        for piece in rest:
            tokens += self._tokenizer.encode(piece, add_special_tokens=False)
        return tokens
