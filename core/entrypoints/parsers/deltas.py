"""Message deltas: the reasoning, content and tool calls that a piece of a reply adds."""

from __future__ import annotations

import secrets
import string
from dataclasses import dataclass, field

ID_CHARACTERS = string.ascii_letters + string.digits


@dataclass(slots=True)
class ToolCallDelta:
    """A piece of a tool call's arguments. Only a call's first delta has `id` and `name`."""

    index: int
    id: str | None
    name: str | None
    arguments: str


@dataclass(slots=True)
class Delta:
    reasoning: str = ""
    content: str = ""
    calls: list[ToolCallDelta] = field(default_factory=list)


class DeltaWriter:
    """Gathers what the parser finds, until it is flushed."""

    def __init__(self, *, parallel: bool, short_ids: bool, separator: str, silent: bool) -> None:
        """`silent` drops content: if a call is forced, other text is only a truncated call."""
        self._silent = silent
        self._parallel = parallel
        self._short_ids = short_ids
        self._separator = separator
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._calls: list[tuple[ToolCallDelta, list[str]]] = []
        self._count = 0
        self._gap: list[str] | None = None
        """Whitespace that is content only if more content follows. None within content."""

    def reasoning(self, text: str) -> None:
        self._reasoning.append(text)

    def expect_calls(self) -> None:
        self._gap = []

    def content(self, text: str) -> None:
        if self._silent:
            return
        if self._gap is not None:
            if not text.strip(" \t\r\n" + (self._separator if self._count else "")):
                self._gap.append(text)
                return
            self._content += self._gap
            self._gap = None
        self._content.append(text)

    def call(self, name: str) -> None:
        self.expect_calls()
        self._count += 1
        if self._parallel or self._count == 1:
            self._calls.append((ToolCallDelta(self._count - 1, self._new_id(), name, ""), []))

    def arguments(self, text: str) -> None:
        if text and (self._parallel or self._count == 1):
            if not self._calls:
                self._calls.append((ToolCallDelta(self._count - 1, None, None, ""), []))
            self._calls[-1][1].append(text)

    def flush(self, last: bool) -> Delta:
        if last and self._gap and not self._count:
            self._content += self._gap
            self._gap = None
        delta = Delta("".join(self._reasoning), "".join(self._content))
        for call, pieces in self._calls:
            call.arguments = "".join(pieces)
            delta.calls.append(call)
        self._reasoning, self._content, self._calls = [], [], []
        return delta

    def _new_id(self) -> str:
        if self._short_ids:
            return "".join(secrets.choice(ID_CHARACTERS) for _ in range(9))
        return f"call_{secrets.token_hex(12)}"
