"""Compiled grammars, and the matcher that gives one sequence's token bitmask at each step."""

from __future__ import annotations

import bisect
import functools
import json
import re
import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from core.engine.structured_output import limits
from core.engine.structured_output.distinct import DistinctMembers
from core.engine.structured_output.lark import link, to_lark
from core.engine.structured_output.vocabulary import (
    BYTES,
    DISTINCT,
    SPECIAL,
    index_tokens,
    outline,
    spell_tokens,
)
from core.utils.locks import ProcessLock

if TYPE_CHECKING:
    from core.loader.tokenizer import Tokenizer
    from core.sampling_params import StructuredOutputsParams

CACHED_GRAMMARS = 64


class Grammar:
    """A constraint, compiled for a model.

    It is pickled as llguidance's source, so that an engine process skips the slow translation.
    """

    def __init__(self, source: str, tokenizer: Tokenizer, size: int, ends: frozenset[int]) -> None:
        self._arguments = source, tokenizer, size, ends
        self._compiled = _compiler(tokenizer, size, ends).compile(source)
        self.may_refuse = self._compiled.has_marks
        """Whether `Matcher.admit` may refuse a token that the mask allowed."""

    @classmethod
    def of(
        cls, params: StructuredOutputsParams, tokenizer: Tokenizer, size: int, ends: frozenset[int]
    ) -> Grammar:
        """Compile for a model that has `size` logits and the EOS tokens `ends`."""
        try:
            source = _compiler(tokenizer, size, ends).prepare(to_lark(params))
            return cls(source, tokenizer, size, ends)
        except ValueError as error:
            raise ValueError(f"structured_outputs cannot be used: {error}") from None

    def __reduce__(self) -> tuple[Any, ...]:
        return Grammar, self._arguments

    def start(self) -> Matcher:
        return Matcher(self._compiled)


class Matcher:
    """One sequence's state in a grammar. Give each sampled token to `admit`, then to `advance`."""

    __slots__ = "_compiled", "_members", "_native", "_tokens", "allowed", "complete"

    def __init__(self, compiled: _Compiled) -> None:
        self._compiled = compiled
        self._native: LLMatcher | None = None
        self._tokens: list[int] = []
        self._members = DistinctMembers()
        self.allowed = compiled.allowed
        """A bit for each token that may continue the text, in little-endian words of 32."""
        self.complete = compiled.complete
        """Whether the text may end here."""

    def admit(self, token: int) -> bool:
        """False if an allowed token would repeat a key or an item. `allowed` then drops it.

        Finding all such tokens in advance would cost more than resampling now and then.
        """
        text = self._compiled.vocabulary.tokens[token]
        if not self._compiled.has_marks or text.startswith(SPECIAL):
            return True
        members = self._members
        for end in range(1, len(text) + 1):
            after = members.after(text[:end], self._is_marked)
            if after is None or not after.can_go_on(text[:end], self._is_marked, self._next_bytes):
                allowed = bytearray(self.allowed)
                for other in self._compiled.vocabulary.starting_with(text[:end]):
                    allowed[other // 8] &= ~(1 << other % 8)
                self.allowed = bytes(allowed)
                return False
            members = after
        self._members = members
        return True

    def advance(self, token: int) -> None:
        """Raises `ValueError` if the grammar cannot go on."""
        native = self._own()
        self._tokens.append(token)
        native.consume_token(token)
        self.allowed, self.complete = self._compiled.next_mask(native)
        if native.is_error():
            # Copies share a lexer, which fails for all once any has exhausted it. Only a failure
            # with a new one is this text's own.
            native = self._native = self._compiled.renew()
            native.consume_tokens(self._tokens)
            self.allowed, self.complete = self._compiled.next_mask(native)
        if native.is_error():
            raise ValueError(_explain(native.get_error()))

    def accepts(self, text: str | None, last: int) -> bool:
        """Whether `text` is complete, which a stop has cut from the tokens so far and `last`.

        None stands for the text of all those tokens.
        """
        vocabulary = self._compiled.vocabulary
        if text is None:
            spellings = (vocabulary.tokens[token] for token in [*self._tokens, last])
            text = b"".join(spellings).decode(errors="ignore")
        data = text.encode()
        at, tokens = 0, []
        for token in *self._tokens, last:
            spelling = vocabulary.tokens[token]
            shown = spelling.removeprefix(SPECIAL)
            if data.startswith(shown, at):
                at += len(shown)
            elif spelling == shown:
                break
            tokens.append(token)  # Even a special token that the text leaves out.
        tokens += vocabulary.as_tokens(data[at:])
        native = self._compiled.native.deep_copy()
        taken = native.try_consume_tokens(tokens)
        unread = any(not vocabulary.tokens[t].startswith(SPECIAL) for t in tokens[taken:])
        return not unread and native.is_accepting()

    def _own(self) -> LLMatcher:
        self._native = self._native or self._compiled.native.deep_copy()
        return self._native

    def _is_marked(self, text: bytes) -> bool:
        vocabulary = self._compiled.vocabulary
        tokens = [*vocabulary.as_tokens(text), vocabulary.size + len(BYTES)]
        return self._own().validate_tokens(tokens) == len(tokens)

    def _next_bytes(self, text: bytes) -> list[int]:
        vocabulary, rolls_back = self._compiled.vocabulary, self._compiled.rolls_back
        native = self._own() if rolls_back else self._own().deep_copy()
        native.consume_tokens(vocabulary.as_tokens(text))
        bits = int.from_bytes(native.compute_bitmask()[vocabulary.size // 8 :], "little")
        if rolls_back:
            native.rollback(len(text))
        if native.is_error():  # For `advance` to report.
            return list(range(len(BYTES)))
        return [byte for byte in range(len(BYTES)) if bits >> byte & 1]


class _Vocabulary:
    def __init__(self, tokens: Sequence[bytes]) -> None:
        self.index = index_tokens(tokens)
        self.size = len(tokens) + -len(tokens) % 32
        """The id of the first synthetic token."""
        self.tokens = [*tokens, *[b""] * (self.size - len(tokens)), *BYTES]

    def as_tokens(self, text: bytes) -> list[int]:
        return [self.size + byte for byte in text]

    def starting_with(self, text: bytes) -> list[int]:
        first = bisect.bisect_left(self._sorted, text, key=self.tokens.__getitem__)
        last = bisect.bisect_left(self._sorted, text + SPECIAL, key=self.tokens.__getitem__)
        return self._sorted[first:last]

    @functools.cached_property
    def _sorted(self) -> list[int]:
        return sorted(range(self.size), key=self.tokens.__getitem__)


class _Compiled:
    def __init__(self, vocabulary: _Vocabulary, source: str) -> None:
        self.vocabulary, grammars = vocabulary, json.loads(source)["grammars"]
        self.has_marks = any(DISTINCT in each["lark_grammar"] for each in grammars[1:])
        self.rolls_back = not re.search(r"(stop|max_tokens)\s*=", grammars[0]["lark_grammar"])
        """llguidance cannot take tokens back in a grammar whose rules have those options."""
        self._build = functools.partial(
            limits.with_stack, limits.STACK, _compile, vocabulary.index, source
        )
        self.native = self._build()
        self.allowed, self.complete = self.next_mask(self.native.deep_copy())

    def renew(self) -> LLMatcher:
        """A matcher at the start, with a new lexer, which texts that start later will share."""
        self.native = self._build()
        return self.native.deep_copy()

    def next_mask(self, native: LLMatcher) -> tuple[bytes, bool]:
        return native.compute_bitmask()[: self.vocabulary.size // 8], native.is_accepting()


class _Compiler:
    """Compiles for one vocabulary, and keeps the latest grammars."""

    def __init__(self, tokens: Sequence[bytes], token_ids: Mapping[str, int]) -> None:
        vocabulary, few = _Vocabulary(tokens), outline(tokens)

        @functools.lru_cache(CACHED_GRAMMARS)
        def prepare(lark: str) -> str:
            """The source for llguidance, once it is known to be safe to compile."""
            if len(lark) > limits.HARMLESS_CHARACTERS:
                return limits.in_sandbox(_try, few, lark, token_ids)
            source = limits.with_stack(limits.STACK, link, lark, token_ids)
            # A multipleOf, which is left as %json, takes a state for each remainder.
            if source.count("\\n") > limits.HARMLESS_RULES or "%json" in source:
                limits.in_sandbox(_try, few, lark, token_ids)
            return source

        self.prepare = prepare
        self.compile = functools.lru_cache(CACHED_GRAMMARS)(
            functools.partial(_Compiled, vocabulary)
        )


_lock = ProcessLock()
_compilers: weakref.WeakKeyDictionary[Tokenizer, dict[tuple[int, frozenset[int]], _Compiler]]
_compilers = weakref.WeakKeyDictionary()


def _compiler(tokenizer: Tokenizer, size: int, ends: frozenset[int]) -> _Compiler:
    with _lock.held():
        compilers = _compilers.setdefault(tokenizer, {})
        if (size, ends) not in compilers:
            ids = {name: token for token, name in tokenizer.added_tokens.items() if token < size}
            compilers[size, ends] = _Compiler(spell_tokens(tokenizer, size, ends), ids)
        return compilers[size, ends]


def _try(tokens: Sequence[bytes], lark: str, token_ids: Mapping[str, int]) -> str:
    source = link(lark, token_ids)
    _new_matcher(index_tokens(tokens), source).compute_bitmask()
    return source


def _new_matcher(index: LLTokenizer, source: str) -> LLMatcher:
    # By default, a row is too short for an object with hundreds of optional properties, and a step
    # for GBNF whose lexemes are single characters.
    bounds = LLParserLimits(max_items_in_row=20_000, step_max_items=5_000_000, verbose_errors=False)
    return LLMatcher(index, source, log_level=0, limits=bounds)


def _compile(index: LLTokenizer, source: str) -> LLMatcher:
    native = _new_matcher(index, source)
    first = native.deep_copy()
    first.compute_bitmask()
    if first.is_error():
        raise ValueError(_explain(first.get_error()))
    return native


def _explain(error: str) -> str:
    """llguidance's message on one short line, without the excerpts of the grammar."""
    if error.startswith("NoExtension"):
        return "no text can satisfy it; check its patterns, and that each rule can end"
    lines = [line.strip() for line in error.removeprefix("at 1(8): ").splitlines()]
    kept = [line for line in lines if not re.match(r"\d+ \||\^*$|<non-verbose/>", line)]
    return " ".join(
        line if len(line) < 300 else f"{line[:100]}...{line[-150:]}" for line in kept[:6]
    )
