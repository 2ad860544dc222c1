"""Incremental detokenisation, and cutting the text at a stop string."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from core.engine.stop_strings import StopStrings
from core.loader.tokenizer import Tokenizer
from core.sampling_params import SamplingParams

INCOMPLETE = "\ufffd"
CONTEXT_TOKENS = 4
"""Enough tokens to hold any one character, even at a byte a token."""
MAX_INCOMPLETE = 64


class Detokenizer:
    """Gives each token's new text, holding back the bytes of a character until it is whole.

    A token's text depends on what precedes it (a leading space, the rest of a character), so a
    short window is decoded each time and compared with what was already given out.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], skip_special: bool) -> None:
        self._decode = tokenizer.decode
        self._skipped = tokenizer.special_ids if skip_special else frozenset()
        self._window: list[int] = []
        self._given = ""
        self._start_after([token for token in prompt[-64:] if token not in self._skipped])

    def push(self, token: int) -> str:
        if token in self._skipped:
            return ""
        self._window.append(token)
        text = self._decode(self._window)
        whole = text.rstrip(INCOMPLETE)
        if len(text) - len(whole) > MAX_INCOMPLETE:
            whole = text[:-1]  # These bytes are invalid; only the last may yet begin a character.
        if len(whole) <= len(self._given) and self._given.startswith(whole):
            return ""
        known = len(self._given)
        while not whole.startswith(self._given[:known]):  # A bad byte can spoil its neighbours.
            known -= 1
        self._given = whole
        if len(self._window) > 4 * CONTEXT_TOKENS and len(text) - len(whole) <= 1:
            self._restart(self._window, held_back=len(text) - len(whole))
        return whole[known:]

    def _start_after(self, prompt: list[int]) -> None:
        """A prompt of ids may end inside a character, which then belongs to the output."""
        for begun in range(min(CONTEXT_TOKENS, len(prompt) + 1)):
            self._restart(prompt[: len(prompt) - begun])
            if not self._given.endswith(INCOMPLETE):
                break
        if begun:
            self._window += prompt[-begun:]
            if (text := self._decode(self._window)).startswith(self._given):
                self._given = text  # In case the prompt really does end in U+FFFD.

    def _restart(self, tokens: list[int], held_back: int = 0) -> None:
        """Keep a few tokens as the window, starting at a character's first byte if possible."""
        windows = [tokens[-length:] for length in range(CONTEXT_TOKENS, 2 * CONTEXT_TOKENS)]
        self._window = min(windows, key=lambda window: self._decode(window).count(INCOMPLETE))
        text = self._decode(self._window)
        self._given = text[: len(text) - held_back]


class ContentFinder(Protocol):
    """Follows a reply that may begin with reasoning, to which stop strings do not apply."""

    @property
    def undecided(self) -> int:
        """How many of the last characters may yet turn out to be content."""

    def push(self, text: str) -> str | None:
        """None until the content begins; then as much of it as has come."""


class OutputText:
    """A sequence's text, cut at the first stop string."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        params: SamplingParams,
        stops: StopStrings | None,
        finder: ContentFinder | None = None,
    ) -> None:
        self._detokenizer = Detokenizer(tokenizer, prompt, params.skip_special_tokens)
        self._params, self._stops, self._finder = params, stops, finder
        self._state = stops.start if stops else None
        self._tokens = 0
        self._taken: list[str] = []
        self._untaken: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._taken + self._untaken)

    def catch_up(self, output: Sequence[int], start: int, stop: int) -> str | None:
        """Decode what is new in `output[start:stop]`. Returns the stop string that it completes."""
        for token in output[start + self._tokens : stop]:
            self._untaken.append(piece := self._detokenizer.push(token))
            self._tokens += 1
            if self._stops and (match := self._search(self._stops, token, piece)):
                return match
        return None

    def take(self, last: bool) -> str:
        """The new text, less any suffix that may turn out to begin a stop string."""
        text, held = "".join(self._untaken), 0
        if self._state and not last:
            held = self._finder.undecided if self._finder else 0
            held += 0 if self._params.include_stop_str_in_output else self._state.length
        end = max(len(text) - held, 0)
        self._taken.append(text[:end])
        self._untaken = [text[end:]]
        return text[:end]

    def _search(self, stops: StopStrings, token: int, piece: str) -> str | None:
        if self._finder:
            if (content := self._finder.push(piece)) is None:
                return None
            piece, self._finder = content, None
        state = self._state or stops.start
        piece = stops.symbols.get(token, piece)
        for done, character in enumerate(piece, 1):
            state = state.after.get(character) or stops.step(state, character)
            if state.match and self._tokens > self._params.min_tokens:
                kept = self._params.include_stop_str_in_output
                excess = len(piece) - done + (0 if kept else stops.shown(state.match))
                text = "".join(self._untaken)
                self._untaken = [text[: len(text) - excess]]
                return stops.spellings[state.match]
        self._state = state
        return None
