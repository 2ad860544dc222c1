"""What a piece of a reply adds to the message."""

from __future__ import annotations

import secrets
import string
from dataclasses import dataclass, field

ID_CHARACTERS = string.ascii_letters + string.digits


@dataclass(slots=True)
class CallDelta:
    """More of a call's arguments. Only its first delta has `id` and `name`."""

    index: int
    id: str | None
    name: str | None
    arguments: str


@dataclass(slots=True)
class Delta:
    reasoning: str = ""
    content: str = ""
    calls: list[CallDelta] = field(default_factory=list)


class DeltaWriter:
    """Gathers what the parser finds, until it is flushed."""

    def __init__(self, *, parallel: bool, short_ids: bool, separator: str, silent: bool) -> None:
        """With `silent`, only calls may come, so other text is the start of one, cut short."""
        self._silent = silent
        self._parallel = parallel
        self._short_ids = short_ids
        self._separator = separator
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._calls: list[tuple[CallDelta, list[str]]] = []
        self._count = 0
        self._gap: list[str] | None = None
        """Blanks that are content only if more content follows. None amid content."""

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
            self._calls.append((CallDelta(self._count - 1, self._new_id(), name, ""), []))

    def arguments(self, text: str) -> None:
        if text and (self._parallel or self._count == 1):
            if not self._calls:
                self._calls.append((CallDelta(self._count - 1, None, None, ""), []))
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
