"""Splits a streamed reply into reasoning, content and tool calls."""

from __future__ import annotations

from core.entrypoints.parsers.deltas import Delta, DeltaWriter
from core.entrypoints.parsers.dialect import Dialect
from core.entrypoints.parsers.formats import PLAIN, Thinking
from core.entrypoints.parsers.reader import Markers, Read, Reader
from core.entrypoints.parsers.reasoning_parser import parse_reasoning
from core.entrypoints.parsers.tool_parser import ExpectedCalls, ToolCallParser

NOTHING = Markers(())


class ReplyParser:
    """However a reply is cut into pieces, their deltas join to the same message.

    Content that is `constrained` by the user is passed on exactly, whatever markers it spells.
    """

    def __init__(
        self,
        dialect: Dialect,
        thinking: Thinking,
        expected: ExpectedCalls | None,
        constrained: bool,
    ) -> None:
        form = expected.format if expected else PLAIN
        self._dialect, self._expected = dialect, expected
        self._reader = Reader()
        self._writer = DeltaWriter(
            parallel=expected is None or expected.parallel,
            short_ids=form.short_ids,
            separator=form.separator,
            silent=expected is not None and expected.forced,
        )
        self._cut_short = False
        plain = thinking is Thinking.NO and expected is None and not dialect.needs_special_tokens
        self._steps = None if plain else self._reply(thinking, constrained)

    def push(self, text: str, last: bool, cut_short: bool = False) -> Delta:
        """What `text` adds. Anything that may yet prove to be markup waits for a later push."""
        if self._steps is None:
            return Delta(content=text)
        self._cut_short = cut_short
        self._reader.feed(text, last)
        next(self._steps, None)
        return self._writer.flush(last)

    def _reply(self, thinking: Thinking, constrained: bool) -> Read[None]:
        reader, writer, dialect = self._reader, self._writer, self._dialect
        expected = self._expected
        if expected:
            writer.expect_calls()
        if thinking is not Thinking.NO:
            yield from parse_reasoning(reader, writer, dialect, thinking, self._is_only_calls)
        if expected and (not constrained or (yield from reader.sees(expected.format.opener))):
            calls = ToolCallParser(reader, writer, dialect, expected)
            while marker := (yield from reader.until(dialect.in_content, writer.content)):
                reader.release()
                reader.take(len(marker))
                if marker in dialect.openers:
                    yield from calls.after(marker)
        hidden = NOTHING if constrained else dialect.hidden
        while marker := (yield from reader.until(hidden, writer.content)):
            reader.take(len(marker))

    def _is_only_calls(self, text: str) -> bool:
        if self._cut_short or not self._expected or self._expected.strict:
            return False
        trial = ReplyParser(self._dialect, Thinking.NO, self._expected, constrained=False)
        delta = trial.push(text, last=True)
        return bool(delta.calls) and not delta.content.strip()
