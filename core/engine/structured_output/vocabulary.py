"""A model's tokens, as llguidance needs them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

from llguidance import LLTokenizer, TokenizerWrapper

if TYPE_CHECKING:
    from core.loader.tokenizer import Tokenizer

SPECIAL = b"\xff"
"""Begins a token that is no text: a grammar allows it only by its name or its id."""
DISTINCT = "<|core:distinct|>"
"""A synthetic token, which a grammar allows after a bracket whose members must all differ."""
BYTES = [bytes([byte]) for byte in range(0xF5)]
"""Every byte that can occur in UTF-8."""
SYNTHETIC = [*BYTES, SPECIAL + DISTINCT.encode(), *[b""] * (255 - len(BYTES)), SPECIAL + b"<[end]>"]
"""Tokens that follow the model's, from a whole word of the mask on, and are never sampled.

With the bytes, any text can be tried on a grammar. The last is llguidance's EOS token: which of the
model's tokens end a text depends on the request, and a grammar may name those like any other.
"""


def spell_tokens(tokenizer: Tokenizer, size: int, eos_token_ids: frozenset[int]) -> list[bytes]:
    """The bytes of each of the model's ids; none for those that the tokenizer lacks.

    llguidance could read tokenizer.json itself, but only some kinds, and holding the GIL.
    """
    tokens = [tokenizer.token_bytes(token) for token in range(size)]
    added = tokenizer.added_tokens
    for token in tokenizer.special_ids | eos_token_ids:
        if token < size:
            name = added[token].encode() if token in added else tokens[token]
            tokens[token] = SPECIAL + (name or b"<[%d]>" % token)
    return tokens


def outline(tokens: Sequence[bytes]) -> list[bytes]:
    """Enough of a vocabulary to compile any grammar that the whole can, and quick to index."""
    return [token if token.startswith(SPECIAL) else b"" for token in tokens]


def index_tokens(tokens: Sequence[bytes], slices: list[str] | None = None) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Tokens(tokens)), slices=slices)


class _Tokens:
    """What `TokenizerWrapper` reads."""

    bos_token_id = None

    def __init__(self, tokens: Sequence[bytes]) -> None:
        self.tokens = [*tokens, *[b""] * (-len(tokens) % 32), *SYNTHETIC]
        self.eos_token_id = len(self.tokens) - 1

    def __call__(self, text: bytes) -> NoReturn:
        raise AssertionError("llguidance encodes text only to force tokens, which is turned off")
