"""Enforces what no grammar can: distinct keys in an object, and items under `uniqueItems`.

The text is scanned as it grows. The grammar tells which brackets open such a container.
"""

from __future__ import annotations

import bisect
import json
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

WHOLE_ESCAPE = re.compile(rb"\\(?:[^u]|u(?![dD][89abAB])....|u....\\u....)", re.DOTALL)
BLANKS = b" \t\r\n"
ZERO_TO_ANY_POWER = re.compile(rb"-?0(?:\.0+)?[eE]")
MAX_SEARCH = 1000
"""States to try in the search for a valid continuation. After that, one is assumed to exist."""


def identity(value: Any) -> bytes:
    """Equal for the values that JSON Schema calls equal, such as 1 and 1.0."""

    def number(text: str) -> int | float:
        return int(parsed) if (parsed := float(text)).is_integer() else parsed

    value = json.loads(json.dumps(value), parse_float=number)
    text = json.dumps(value, ensure_ascii=False, sort_keys=True, separators=(",", ":"))
    return text.encode(errors="surrogatepass")


class Container(NamedTuple):
    seen: tuple[bytes, ...] | None
    """Its keys or items so far, sorted; None if they may repeat."""
    member: bytes | None
    """The key or item being written, without blanks or needless escapes; None between them."""

    def is_at_risk(self) -> bool:
        """Whether the member may yet turn out to repeat another."""
        if not self.seen or self.member is None:
            return False
        if self.member[-1:].isdigit() and self.finished() is None:  # Such as 1.0 after 1.
            return True
        place = bisect.bisect_left(self.seen, self.member)
        return place < len(self.seen) and self.seen[place].startswith(self.member)

    def finished(self) -> Container | None:
        """The container with its member complete; None if that member repeats another."""
        if not self.member or self.seen is None:
            return self
        spellings = {self.member}
        if self.member[:1] != b'"':
            try:
                spellings.add(identity(json.loads(self.member)))
            except (ValueError, RecursionError):  # A whitespace_pattern may not be JSON's.
                spellings = {self.member}
        if not spellings.isdisjoint(self.seen):
            return None
        return Container(tuple(sorted([*self.seen, *spellings])), None)


class DistinctMembers(NamedTuple):
    """The scanner's state. It is empty outside any container whose members must differ."""

    containers: tuple[Container, ...] = ()
    escape: bytes | None = None
    """In a string, as much of an escape as has been written; else None."""

    def after(self, text: bytes, is_marked: Callable[[bytes], bool]) -> DistinctMembers | None:
        """The state after the last byte of `text`; None if that completes a repeated member.

        `is_marked(text)` says whether a bracket there opens a container of distinct members.
        """
        byte, containers = text[-1:], self.containers
        if self.escape is not None:
            return self._in_string(self.escape, byte)
        if byte in b"[{":
            marked = is_marked(text)
            if not (marked or containers):
                return self
            new = Container((), b"") if marked else Container(None, None)
            return DistinctMembers((*_extended(containers, byte), new))
        if not containers:
            return self
        if byte not in b",]}" + BLANKS:
            seen, member = containers[-1]
            if member and ZERO_TO_ANY_POWER.fullmatch(member + byte) and b"0" in (seen or ()):
                return None
            return DistinctMembers(_extended(containers, byte), b"" if byte == b'"' else None)
        if (inner := containers[-1].finished()) is None:
            return None
        if byte in BLANKS:
            return DistinctMembers((*containers[:-1], inner))
        outer = _extended(containers[:-1], byte)
        if byte != b",":
            return _value_ended(outer)
        reopened = inner if inner.seen is None else inner._replace(member=b"")
        return DistinctMembers((*outer, reopened))

    def _in_string(self, escape: bytes, byte: bytes) -> DistinctMembers | None:
        if not escape and byte != b"\\":
            containers = _extended(self.containers, byte)
            return _value_ended(containers) if byte == b'"' else DistinctMembers(containers, b"")
        if not WHOLE_ESCAPE.fullmatch(escape := escape + byte):
            return DistinctMembers(self.containers, escape)
        character = identity(json.loads(b'"%b"' % escape))[1:-1]
        return DistinctMembers(_extended(self.containers, character), b"")

    def can_go_on(
        self,
        text: bytes,
        is_marked: Callable[[bytes], bool],
        next_bytes: Callable[[bytes], Iterable[int]],
    ) -> bool:
        """False if the grammar leaves no way but to repeat a member, as in an enum that is used up.

        `text` led here, and `next_bytes(text)` gives what the grammar allows after it.
        """
        if not self._is_at_risk():
            return True
        pending = [(self, text)]
        for _ in range(MAX_SEARCH):
            if not pending:
                return False
            state, text = pending.pop()
            for byte in next_bytes(text):
                if state.escape is None and byte in BLANKS:
                    continue
                longer = text + bytes([byte])
                if (after := state.after(longer, is_marked)) is not None:
                    if not after._is_at_risk():
                        return True
                    pending.append((after, longer))
        return True

    def _is_at_risk(self) -> bool:
        return any(container.is_at_risk() for container in self.containers)


def _extended(containers: tuple[Container, ...], text: bytes) -> tuple[Container, ...]:
    return tuple(
        each if each.member is None else Container(each.seen, each.member + text)
        for each in containers
    )


def _value_ended(containers: tuple[Container, ...]) -> DistinctMembers | None:
    if not containers:
        return DistinctMembers()
    inner = containers[-1].finished()
    return None if inner is None else DistinctMembers((*containers[:-1], inner))
