"""From a grammar over characters to Lark, with the longest lexemes that lose no sentence.

llguidance's lexer takes all the text that it can and gives none back, so `[a-z]+ "s"` as two
lexemes would never end. With a lexeme for each character nothing is lost, but masks take far
longer. So each part without recursion starts as one lexeme, and is split only where the lexer
might run past the end of a lexeme that the text needed.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from core.engine.structured_output import charsets
from core.engine.structured_output.builder import LarkBuilder, counted

MAX_WORK = 500_000
"""States to visit in the search for conflicts. After that, every lexeme is split."""


@dataclass(eq=False)
class Characters:
    members: charsets.Charset


@dataclass(eq=False)
class Series:
    items: list[Node]


@dataclass(eq=False)
class Choice:
    items: list[Node]


@dataclass(eq=False)
class Repeat:
    item: Node
    least: int
    most: int | None


@dataclass(eq=False)
class Reference:
    name: str


@dataclass(eq=False)
class Token:
    lark: str


Node = Characters | Series | Choice | Repeat | Reference | Token


class Lexeme(NamedTuple):
    """A node without recursion. Each set has a bit for each ASCII character, and one for others."""

    terminal: str
    is_long: bool = False
    """Whether it can match more than one character."""
    nullable: bool = False
    first: int = 0
    alphabet: int = 0
    onward: int = 0
    """Characters with which a complete match may go on."""


def to_lark(rules: dict[str, Node]) -> str:
    if (lark := _Writer(rules).lark()) is None:
        raise ValueError("no text can satisfy it; check that each rule can end")
    return lark


class _Writer:
    def __init__(self, rules: dict[str, Node]) -> None:
        self._rules, self._builder = rules, LarkBuilder()
        self._root = Reference("root")
        self._lexemes: dict[Node, Lexeme | None] = {}
        self._split: set[Node] = set()
        self._work = 0
        self._names: dict[str, str] = {}

    def lark(self) -> str | None:
        while conflicts := self._conflicts():
            self._split |= conflicts
        return self._builder.lark(self._write(self._root))

    def _body(self, reference: Reference) -> Node:
        if reference.name not in self._rules:
            raise ValueError(f"rule {reference.name!r:.100} not found; define it")
        return self._rules[reference.name]

    def _whole(self, node: Node) -> Lexeme | None:
        """The node's lexeme, unless it has to be a rule."""
        return None if node in self._split else self._lexeme(node)

    def _write(self, node: Node) -> str:
        builder = self._builder
        if lexeme := self._whole(node):
            return lexeme.terminal
        match node:
            case Series(items):
                return builder.rule([" ".join(map(self._write, items))])
            case Choice(items):
                return builder.rule(map(self._write, items))
            case Repeat(item, least, most):
                return builder.repeat(self._write(item), least, most)
            case Reference(name):
                if name not in self._names:
                    self._names[name] = builder.declare()
                    builder.define(self._names[name], [self._write(self._body(node))])
                return self._names[name]
        assert isinstance(node, Token)
        return builder.rule([node.lark])

    def _lexeme(self, node: Node) -> Lexeme | None:
        if node not in self._lexemes:
            self._lexemes[node] = None  # What a recursive reference to it finds.
            self._lexemes[node] = self._measure(node)
        return self._lexemes[node]

    def _measure(self, node: Node) -> Lexeme | None:
        builder = self._builder
        if isinstance(node, Token):
            return None
        if isinstance(node, Reference):
            return self._lexeme(self._body(node))
        if isinstance(node, Characters):
            bits = _union((2 << min(hi, 128)) - (1 << min(lo, 128)) for lo, hi in node.members)
            terminal = builder.regex(charsets.plain_regex(node.members))
            return Lexeme(terminal, first=bits, alphabet=bits)
        found = [self._lexeme(n) for n in ([node.item] if isinstance(node, Repeat) else node.items)]
        parts = [part for part in found if part]
        if len(parts) < len(found):
            return None
        names = [part.terminal for part in parts]
        if isinstance(node, Repeat):
            once = parts[0]._replace(nullable=parts[0].nullable or not node.least)
            whole = once if node.most == 1 else _then(once, parts[0]._replace(nullable=True))
            terminal = builder.terminal(names[0] + counted(node.least, node.most))
            return whole._replace(terminal=terminal)
        if len(parts) <= 1:
            return parts[0] if parts else Lexeme(builder.regex(""), nullable=True)
        join, sign = (_then, " ") if isinstance(node, Series) else (_or, " | ")
        return functools.reduce(join, parts)._replace(terminal=builder.terminal(sign.join(names)))

    def _conflicts(self) -> set[Node]:
        """The long lexemes that could run past their own end, or past that of another."""
        automaton = _Automaton(self)
        long = {node for edges in automaton.edges.values() for node, it, _ in edges if it.is_long}
        conflicts: set[Node] = set()
        pending, seen = [frozenset({0})], set()
        while pending and long:
            if (states := pending.pop()) in seen:
                continue
            seen.add(states)
            if self._work + automaton.work > MAX_WORK:
                conflicts = long
                break
            for rivals in _overlapping(automaton.expected(states)):
                pending.append(frozenset(target for _, _, target in rivals))
                lexemes = {lexeme for _, lexeme, _ in rivals}
                following = automaton.expected(pending[-1]) if rivals[0][1].onward else []
                onward = rivals[0][1].onward & _union(lexeme.first for _, lexeme, _ in following)
                if len(lexemes) > 1 or onward:
                    conflicts |= {node for node, lexeme, _ in rivals if lexeme.is_long}
        self._work += automaton.work
        return conflicts


Edge = tuple[Node, Lexeme, int]


class _Automaton:
    """Which lexemes may follow which. A rule returns to all its callers, so it allows too much."""

    def __init__(self, writer: _Writer) -> None:
        self.edges: dict[int, list[Edge]] = defaultdict(list)
        self.work = 0
        self._writer = writer
        self._jumps: dict[int, list[int]] = defaultdict(list)
        self._states = itertools.count(2)
        self._ends: dict[str, tuple[int, int]] = {}
        self._connect(writer._root, 0, 1)

    def expected(self, states: Iterable[int]) -> list[Edge]:
        reached, pending = set(states), list(states)
        while pending:
            new = set(self._jumps[pending.pop()]) - reached
            reached |= new
            pending += new
        edges = [edge for state in reached for edge in self.edges[state]]
        self.work += len(reached) + len(edges)
        return edges

    def _connect(self, node: Node, start: int, end: int) -> None:
        jumps = self._jumps
        if lexeme := self._writer._whole(node):
            self.edges[start].append((node, lexeme, end))
            jumps[start] += [end] * lexeme.nullable
        elif isinstance(node, Choice):
            for item in node.items:
                self._connect(item, start, end)
        elif isinstance(node, Series):
            states = [start, *itertools.islice(self._states, len(node.items) - 1), end]
            for item, pair in zip(node.items, itertools.pairwise(states), strict=True):
                self._connect(item, *pair)
        elif isinstance(node, Repeat):
            before, after = itertools.islice(self._states, 2)
            jumps[start] += [before] if node.least else [before, end]
            jumps[after] += [end] if node.most == 1 else [before, end]
            self._connect(node.item, before, after)
        elif isinstance(node, Reference):
            if node.name not in self._ends:
                self._ends[node.name] = next(self._states), next(self._states)
                self._connect(self._writer._body(node), *self._ends[node.name])
            jumps[start].append(self._ends[node.name][0])
            jumps[self._ends[node.name][1]].append(end)
        else:  # A token ends any lexeme.
            self.edges[start].append((node, Lexeme("", first=1 << 129), end))


def _overlapping(edges: list[Edge]) -> list[list[Edge]]:
    """Group the lexemes, so that no character can begin lexemes of two groups."""
    groups: dict[int, list[Edge]] = {}
    for edge in edges:
        first, members = edge[1].first, [edge]
        for other in [other for other in groups if other & first]:
            first, members = first | other, groups.pop(other) + members
        if first:
            groups[first] = members
    return list(groups.values())


def _union(sets: Iterable[int]) -> int:
    return functools.reduce(operator.or_, sets, 0)


def _then(one: Lexeme, other: Lexeme) -> Lexeme:
    alphabet, onward = one.alphabet | other.alphabet, other.onward
    if other.nullable:
        onward |= one.onward | other.first
    is_ambiguous = (one.onward | one.first * one.nullable) & other.first
    first = one.first | other.first * one.nullable
    nullable = one.nullable and other.nullable
    return Lexeme("", True, nullable, first, alphabet, alphabet if is_ambiguous else onward)


def _or(one: Lexeme, other: Lexeme) -> Lexeme:
    alphabet, is_long = one.alphabet | other.alphabet, one.is_long or other.is_long
    onward = alphabet if is_long and one.first & other.first else one.onward | other.onward
    nullable = one.nullable or other.nullable
    return Lexeme("", is_long, nullable, one.first | other.first, alphabet, onward)
