"""The streaming reasoning parser, for `<think>...</think>` at the start of a reply."""

from __future__ import annotations

from collections.abc import Callable

from core.entrypoints.parsers.deltas import DeltaWriter
from core.entrypoints.parsers.dialect import Dialect
from core.entrypoints.parsers.formats import END_THINK, THINK, Thinking
from core.entrypoints.parsers.reader import Markers, Read, Reader

ONLY_THE_END = Markers([END_THINK])
GAPS = "\n\n", "\n"
"""Dropped after the reasoning, since chat templates write this whitespace themselves."""


def parse_reasoning(
    reader: Reader,
    writer: DeltaWriter,
    dialect: Dialect,
    thinking: Thinking,
    is_only_calls: Callable[[str], bool],
) -> Read[None]:
    blanks = yield from reader.span()
    if not (yield from reader.accept(THINK)):
        if thinking is Thinking.IF_OPENED:
            writer.content(blanks)
            return
        writer.reasoning(blanks)
    while marker := (yield from reader.until(dialect.in_reasoning, writer.reasoning)):
        if marker in dialect.openers:
            yield from _call_in_reasoning(reader, writer, dialect, is_only_calls)
            return
        if reader.take(len(marker)) == END_THINK:
            yield from reader.accept(*GAPS)
            return


def _call_in_reasoning(
    reader: Reader, writer: DeltaWriter, dialect: Dialect, is_only_calls: Callable[[str], bool]
) -> Read[None]:
    """A tool call within the reasoning counts as a call only if nothing follows it."""
    held: list[str] = []
    reader.take(len((yield from reader.until(ONLY_THE_END, held.append))))
    yield from reader.accept(*GAPS)
    blanks = yield from reader.span()
    text = "".join(held)
    if (yield from reader.ahead()) or not is_only_calls(text):
        writer.reasoning(dialect.hidden.pattern.sub("", text))
        reader.put_back(blanks)
    else:
        reader.put_back(text)


class ReasoningEnd:
    """Tells the engine where a reply's content begins, as `parse_reasoning` will find it."""

    def __init__(self, thinking: Thinking) -> None:
        self._opened = thinking is Thinking.YES
        self._tail = ""

    @property
    def undecided(self) -> int:
        return 0 if self._opened else len(self._tail)

    def push(self, text: str) -> str | None:
        self._tail += text
        if not self._opened:
            start = self._tail.lstrip(" \t\r\n")[: len(THINK)]
            if start != THINK:
                return None if THINK.startswith(start) else self._tail
            self._opened = True
        _, ended, content = self._tail.partition(END_THINK)
        if not ended:
            self._tail = self._tail[-len(END_THINK) :]
        elif content not in ("", "\n"):
            return content.removeprefix("\n").removeprefix("\n")
        return None
