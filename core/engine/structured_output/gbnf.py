"""A parser for GBNF, the grammar notation of llama.cpp."""

from __future__ import annotations

import functools
import re

from core.engine.structured_output import charsets
from core.engine.structured_output.builder import parse_quantifier
from core.engine.structured_output.lexemes import (
    Characters,
    Choice,
    Node,
    Reference,
    Repeat,
    Series,
    Token,
    to_lark,
)
from core.engine.structured_output.limits import HARMLESS_CHARACTERS, in_sandbox

FIRST_RULE = re.compile(r"^[ \t]*[^#\s].*", re.MULTILINE)
WORD = re.compile(
    r'(?:\s|#.*)*(?:(?P<rule>[\w-]+)\s*::=|(?P<name>[\w-]+)|(?P<text>"(?:\\.|[^"\\])*")'
    r"|(?P<set>\[(?:\\.|[^]\\])*\])|(?P<token>!?<[^<>\s]+>)"
    r"|(?P<count>[*+?]|\{\s*(?:\d+\s*(?:,\s*\d*\s*)?|,\s*\d+\s*)\})|(?P<sign>.|\Z))"
)
CHARACTER = re.compile(r"\\(?:x\w\w|u\w{4}|U\w{8}|.)|.", re.DOTALL)
ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}


def is_gbnf(text: str) -> bool:
    rule = FIRST_RULE.search(text)
    return bool(rule and re.match(r"\s*[\w-]+\s*::=", rule[0]))


@functools.lru_cache(maxsize=32)
def gbnf_to_lark(text: str) -> str:
    return _convert(text) if len(text) <= HARMLESS_CHARACTERS else in_sandbox(_convert, text)


def _convert(text: str) -> str:
    try:
        return to_lark(_Parser(text).rules())
    except RecursionError:
        raise ValueError("the GBNF grammar nests its rules or groups too deeply") from None
    except ValueError as error:
        raise ValueError(f"the GBNF grammar is not valid: {error}") from None


class _Parser:
    """A rule runs up to the next one's name, so lines may be broken anywhere."""

    def __init__(self, text: str) -> None:
        self._text, self._end = text, 0
        self._next()

    def _next(self) -> None:
        word = WORD.match(self._text, self._end)
        assert word and word.lastgroup
        self._kind, self._word, self._end = word.lastgroup, word[word.lastgroup], word.end()

    def _unexpected(self, what: str) -> ValueError:
        line = self._text.count("\n", 0, self._end) + 1
        return ValueError(f"line {line} has {self._word or 'no more'!r:.50} where {what} belongs")

    def rules(self) -> dict[str, Node]:
        rules = {}
        while self._word:
            if self._kind != "rule":
                raise self._unexpected("a rule")
            name = self._word
            self._next()
            rules[name] = self._choice()
        return rules

    def _choice(self) -> Node:
        options = [self._series()]
        while self._word == "|":
            self._next()
            options.append(self._series())
        return options[0] if len(options) == 1 else Choice(options)

    def _series(self) -> Node:
        items: list[Node] = []
        while self._kind != "rule" and self._word not in ("", "|", ")"):
            if self._kind == "count" and items:
                items[-1] = _repeated(items[-1], self._word)
            else:
                items.append(self._item())
            self._next()
        return items[0] if len(items) == 1 else Series(items)

    def _item(self) -> Node:
        kind, word = self._kind, self._word
        if kind == "name":
            return Reference(word)
        if kind == "token":
            return Token(word.replace("!<[", "<[^"))
        if kind == "text":
            codes = map(_code, CHARACTER.findall(word[1:-1]))
            return Series([Characters(((code, code),)) for code in codes])
        if kind == "set":
            return Characters(_members(word[1:-1]))
        if word == ".":
            return Characters(charsets.ALL)
        if word != "(":
            raise self._unexpected("a name, a string, a class or a group")
        self._next()
        group = self._choice()
        if self._word != ")":
            raise self._unexpected("a closing parenthesis")
        return group


def _repeated(node: Node, count: str) -> Node:
    least, most = parse_quantifier(count)
    if most is not None and most < least:
        raise ValueError(f"{count} has its larger number first")
    return Series([]) if most == 0 else Repeat(node, least, most)


def _code(character: str) -> int:
    if len(character) > 2:
        if (code := int(character[2:], 16)) > charsets.LAST:
            raise ValueError(f"{character} is no character")
        return code
    if len(character) == 2 and character[1].isalnum() and character[1] not in ESCAPES:
        raise ValueError(f"{character} is no escape")
    return ord(ESCAPES.get(character[1:], character[-1]))


def _members(inside: str) -> charsets.Charset:
    pending, ranges = CHARACTER.findall(inside.removeprefix("^"))[::-1], []
    while pending:
        low = high = _code(pending.pop())
        if len(pending) > 1 and pending[-1] == "-":
            pending.pop()
            high = _code(pending.pop())
        ranges.append((low, high))
    members = charsets.charset(ranges)
    return charsets.complement(members) if inside.startswith("^") else members
