"""The streaming tool-call parser, for every format of --tool-call-parser.

Text is held until it is known to be a call, and is content if it turns out otherwise. From then
on the call's arguments are passed on as the model writes them, well formed or not.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from core.entrypoints.parsers import json_values
from core.entrypoints.parsers.deltas import DeltaWriter
from core.entrypoints.parsers.dialect import Dialect
from core.entrypoints.parsers.formats import ARGS, CALL_ID, INLINE_NAME, ToolCallFormat
from core.entrypoints.parsers.reader import Read, Reader, Sink

ARGUMENT_KEYS = ("arguments", "parameters")


@dataclass(frozen=True)
class ExpectedCalls:
    """The tool calls that a reply may contain."""

    format: ToolCallFormat
    names: Mapping[str, str]
    """Each tool's name, by its spellings as a JSON string."""
    parallel: bool
    strict: bool
    """Whether a grammar enforces calls. It skips reasoning, and a bare call before its name."""
    forced: bool


@dataclass
class _PartialCall:
    name: str | None = None
    early_arguments: str | None = None
    has_arguments: bool = False
    announced: bool = False


class ToolCallParser:
    def __init__(
        self, reader: Reader, writer: DeltaWriter, dialect: Dialect, expected: ExpectedCalls
    ) -> None:
        self._reader = reader
        self._writer = writer
        self._dialect = dialect
        self._expected = expected
        self._format = expected.format

    def after(self, opener: str) -> Read[None]:
        """Read what follows `opener`, which is all that the reader holds."""
        reader = self._reader
        if opener == "{":
            yield from self._object(bare=True)
        else:
            yield from reader.span()
            first = yield from reader.ahead()
            if first == "{":
                yield from self._objects()
            elif first == "[" and not (yield from reader.sees(opener)):
                yield from self._array()
            elif self._format.listed:
                yield from self._inline()
        self._writer.content(self._dialect.hidden.pattern.sub("", reader.release()))

    def _objects(self) -> Read[None]:
        reader = self._reader
        while (yield from reader.accept("{")) and (yield from self._object(bare=False)):
            if not self._format.closer or (yield from self._close(self._format.closer)):
                return

    def _array(self) -> Read[None]:
        reader = self._reader
        reader.take(1)
        yield from reader.span()
        while (yield from reader.accept("{")) and (yield from self._object(bare=False)):
            if not (yield from self._close(",")):
                if (yield from self._close("]")) and self._format.closer:
                    yield from self._close(self._format.closer)
                return
            yield from reader.span()

    def _close(self, markup: str) -> Read[bool]:
        """Drop the markup that follows a call, or as much of it as a truncated reply has."""
        reader = self._reader
        yield from reader.span()
        found = yield from reader.sees(markup, or_its_start=True)
        if found:
            reader.take(len(markup))
            reader.release()
        return found

    def _inline(self) -> Read[None]:
        """`name[ARGS]{...}`. Some models add `[CALL_ID]id` to the name, or leave `[ARGS]` out."""
        reader = self._reader
        name = yield from reader.span(INLINE_NAME)
        yield from reader.span()
        if name and (yield from reader.accept(CALL_ID)):
            yield from reader.span()
            yield from reader.span(INLINE_NAME)
            yield from reader.span()
        if name and ((yield from reader.accept(ARGS)) or (yield from reader.ahead()) == "{"):
            self._writer.call(name)
            yield from reader.span()
            if (yield from reader.ahead()) in ("{", '"'):
                yield from self._arguments(self._writer.arguments)
            elif (yield from reader.ahead()):
                self._writer.arguments("{}")
            reader.release()

    def _object(self, bare: bool) -> Read[bool]:
        """Read an object whose brace is consumed. Returns whether it was a call."""
        reader, call = self._reader, _PartialCall()
        while (yield from self._member(call, bare)):
            if call.announced:
                reader.release()
            yield from reader.span()
            if not (yield from reader.accept(",")):
                break
        if closed := (yield from reader.accept("}")):
            self._announce(call)
        if call.announced:
            cut = not closed and not (yield from reader.ahead())
            if closed or cut:
                reader.release()
            if not (cut or call.has_arguments):
                self._writer.arguments("{}")
        return call.announced

    def _member(self, call: _PartialCall, bare: bool) -> Read[bool]:
        """Read `"key": value`. False if it is malformed, or shows that this is no call."""
        reader = self._reader
        unsure = bare and not call.announced
        yield from reader.span()
        if unsure:  # Give up at the first character that no call could have.
            late = self._expected.strict and call.name is None
            keys = ("name", "type", *(() if late else ARGUMENT_KEYS))
            key = (yield from reader.accept(*(f'"{key}"' for key in keys))).strip('"')
        else:
            key = yield from self._string()
        if not key:
            return False
        yield from reader.span()
        if not (yield from reader.accept(":")):
            return False
        yield from reader.span()

        if key == "name" and call.name is None:
            if unsure:
                names = self._expected.names
                call.name = names.get((yield from reader.accept(*names)))
            else:
                call.name = (yield from self._string()) or None
            if call.has_arguments or not bare:
                self._announce(call)
            return call.name is not None
        if key in ARGUMENT_KEYS and not call.has_arguments:
            if not (yield from reader.ahead()):
                return False
            call.has_arguments = True
            self._announce(call)
            if call.announced:
                whole = yield from self._arguments(self._writer.arguments)
                reader.release()
                return whole
            pieces: list[str] = []
            whole = yield from self._arguments(pieces.append)
            call.early_arguments = "".join(pieces)
            return whole
        if unsure:
            return key == "type" and bool((yield from reader.accept('"function"')))
        return (yield from json_values.value(reader, self._dialect.in_value, lambda _: None))

    def _announce(self, call: _PartialCall) -> None:
        if call.name is not None and not call.announced:
            call.announced = True
            self._reader.release()
            self._writer.call(call.name)
            self._writer.arguments(call.early_arguments or "")

    def _arguments(self, sink: Sink) -> Read[bool]:
        """An object, or a string that holds one. Null and the empty string mean no arguments."""
        reader = self._reader
        if (yield from reader.accept("null", '""')):
            sink("{}")
            return True
        if (yield from reader.accept('"')):
            return (yield from json_values.string(reader, sink, decode=True))
        return (yield from json_values.value(reader, self._dialect.in_value, sink))

    def _string(self) -> Read[str]:
        """A whole string's value, or "" if there is none."""
        pieces: list[str] = []
        if not (yield from self._reader.accept('"')):
            return ""
        whole = yield from json_values.string(self._reader, pieces.append, decode=True)
        return "".join(pieces) if whole else ""
