"""Logprobs in the API's three formats: completions, chat and `prompt_logprobs`."""

from __future__ import annotations

import codecs
import math
from collections.abc import Iterable, Sequence
from typing import Any

from core.loader.tokenizer import Tokenizer
from core.outputs import Logprob, TokenLogprobs

FLOOR = -9999.0
"""Stands for a logprob of minus infinity, which JSON cannot write."""


def finite(logprob: float) -> float:
    return FLOOR if math.isnan(logprob) else min(max(logprob, FLOOR), -FLOOR)


class TokenFormatter:
    """Shows a token in logprobs: as its text or as `token_id:N`, and as bytes."""

    def __init__(self, tokenizer: Tokenizer | None, as_ids: bool) -> None:
        self._tokenizer = tokenizer
        self._as_ids = as_ids

    def text(self, token: int, entries: TokenLogprobs | None) -> str:
        """`entries` are the logprobs at the token's position; None for a prompt's first token."""
        if self._as_ids or self._tokenizer is None:
            return f"token_id:{token}"
        return (entries[token].decoded_token or "") if entries else self._tokenizer.piece(token, [])

    def bytes(self, token: int) -> bytes:
        return self._tokenizer.token_bytes(token) if self._tokenizer else b""

    def is_special(self, token: int) -> bool:
        return self._tokenizer is not None and token in self._tokenizer.special_ids


class Offsets:
    """Where each token of one choice begins in its text, in characters."""

    def __init__(self, formatter: TokenFormatter, skip_special: bool) -> None:
        self._formatter = formatter
        self._skip_special = skip_special
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._at = 0

    def of_prompt(self, tokens: Iterable[int], text: str) -> list[int]:
        """A tokenizer may add what the text lacks: a BOS token, or a leading space."""
        offsets = []
        for token in tokens:
            offsets.append(self._at)
            piece = self._decoder.decode(self._formatter.bytes(token))
            if not text.startswith(piece, self._at):
                piece = "" if self._formatter.is_special(token) else piece.removeprefix(" ")
            self._at = min(self._at + len(piece), len(text))
        self._at = len(text)
        return offsets

    def of_output(self, tokens: Iterable[int]) -> list[int]:
        offsets = []
        for token in tokens:
            offsets.append(self._at)
            if not (self._skip_special and self._formatter.is_special(token)):
                self._at += len(self._decoder.decode(self._formatter.bytes(token)))
        return offsets


def for_completion(
    formatter: TokenFormatter,
    tokens: Sequence[int],
    positions: Sequence[TokenLogprobs | None],
    offsets: list[int],
    count: int,
) -> dict[str, Any]:
    def top(token: int, entries: TokenLogprobs) -> dict[str, float]:
        best: dict[str, float] = {}
        for other, entry in entries.items():
            if other == token or count < 0 or entry.rank <= count:
                text = formatter.text(other, entries)  # If two share a text, the likelier wins.
                best[text] = max(finite(entry.logprob), best.get(text, FLOOR))
        return best

    pairs = list(zip(tokens, positions, strict=True))
    return {
        "tokens": [formatter.text(token, entries) for token, entries in pairs],
        "token_logprobs": [entries and finite(entries[token].logprob) for token, entries in pairs],
        "top_logprobs": [entries and top(token, entries) for token, entries in pairs],
        "text_offset": offsets,
    }


def for_chat(
    formatter: TokenFormatter, tokens: Sequence[int], positions: Sequence[TokenLogprobs], count: int
) -> dict[str, Any]:
    def shown(token: int, entries: TokenLogprobs) -> dict[str, Any]:
        return {
            "token": formatter.text(token, entries),
            "logprob": finite(entries[token].logprob),
            "bytes": list(formatter.bytes(token)),
        }

    def top(entries: TokenLogprobs) -> list[dict[str, Any]]:
        ranked = sorted(entries, key=lambda token: entries[token].rank)
        return [shown(token, entries) for token in (ranked if count < 0 else ranked[:count])]

    pairs = zip(tokens, positions, strict=True)
    return {"content": [shown(token, each) | {"top_logprobs": top(each)} for token, each in pairs]}


def for_prompt(positions: Sequence[TokenLogprobs | None] | None) -> list[Any] | None:
    """The format of vLLM's `prompt_logprobs`."""

    def shown(entry: Logprob) -> dict[str, Any]:
        logprob = finite(entry.logprob)
        return {"logprob": logprob, "rank": entry.rank, "decoded_token": entry.decoded_token}

    if positions is None:
        return None
    return [each and {token: shown(entry) for token, entry in each.items()} for each in positions]
