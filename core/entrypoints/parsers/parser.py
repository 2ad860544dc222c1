"""Splitting one reply, a piece at a time."""

from __future__ import annotations

from core.entrypoints.parsers.deltas import Delta, DeltaWriter
from core.entrypoints.parsers.dialect import Dialect
from core.entrypoints.parsers.formats import END_THINK, PLAIN, THINK, Thinking
from core.entrypoints.parsers.reader import Markers, Read, Reader
from core.entrypoints.parsers.tool_calls import CallReader, Expected

NOTHING = Markers(())
ONLY_THE_END = Markers([END_THINK])
GAPS = "\n\n", "\n"
"""After the reasoning. The templates put these there themselves."""


class ReplyParser:
    """However a reply is cut into pieces, their deltas join to the same message.

    Content that is `constrained` by the user is passed on exactly, whatever markers it spells.
    """

    def __init__(
        self, dialect: Dialect, thinking: Thinking, expected: Expected | None, constrained: bool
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
        self._steps = None if plain else self._reply(thinking, expected, constrained)

    def push(self, text: str, last: bool, cut_short: bool = False) -> Delta:
        """What `text` adds. Anything that may yet prove to be markup waits for a later push."""
        if self._steps is None:
            return Delta(content=text)
        self._cut_short = cut_short
        self._reader.feed(text, last)
        next(self._steps, None)
        return self._writer.flush(last)

    def _reply(
        self, thinking: Thinking, expected: Expected | None, constrained: bool
    ) -> Read[None]:
        reader, writer, dialect = self._reader, self._writer, self._dialect
        if expected:
            writer.expect_calls()
        if thinking is not Thinking.NO:
            yield from self._reasoning(thinking)
        if expected and (not constrained or (yield from reader.sees(expected.format.opener))):
            calls = CallReader(reader, writer, dialect, expected)
            while marker := (yield from reader.until(dialect.in_content, writer.content)):
                reader.release()
                reader.take(len(marker))
                if marker in dialect.openers:
                    yield from calls.after(marker)
        hidden = NOTHING if constrained else dialect.hidden
        while marker := (yield from reader.until(hidden, writer.content)):
            reader.take(len(marker))

    def _reasoning(self, thinking: Thinking) -> Read[None]:
        reader, writer = self._reader, self._writer
        blanks = yield from reader.span()
        if not (yield from reader.accept(THINK)):
            if thinking is Thinking.IF_OPENED:
                writer.content(blanks)
                return
            writer.reasoning(blanks)
        while marker := (yield from reader.until(self._dialect.in_reasoning, writer.reasoning)):
            if marker in self._dialect.openers:
                yield from self._call_in_reasoning()
                return
            if reader.take(len(marker)) == END_THINK:
                yield from reader.accept(*GAPS)
                return

    def _call_in_reasoning(self) -> Read[None]:
        """It is a call if the model says nothing after it, and else only a thought."""
        reader, held = self._reader, list[str]()
        reader.take(len((yield from reader.until(ONLY_THE_END, held.append))))
        yield from reader.accept(*GAPS)
        blanks = yield from reader.span()
        text = "".join(held)
        if (yield from reader.ahead()) or self._cut_short or not self._is_only_calls(text):
            self._writer.reasoning(self._dialect.hidden.pattern.sub("", text))
            reader.put_back(blanks)
        else:
            reader.put_back(text)

    def _is_only_calls(self, text: str) -> bool:
        if not self._expected or self._expected.strict:
            return False
        trial = ReplyParser(self._dialect, Thinking.NO, self._expected, constrained=False)
        delta = trial.push(text, last=True)
        return bool(delta.calls) and not delta.content.strip()


class ReasoningEnd:
    """Tells the engine where a reply's content begins, as `ReplyParser` will find it."""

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
