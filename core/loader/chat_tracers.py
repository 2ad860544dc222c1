"""Finding out, by a trial rendering, which parts of a conversation a chat template leaves out."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from core.loader.chat_messages import Message

TRACER = "core7c1f0e9a{}z"
"""Added to each part of a conversation in a trial rendering, to see whether that part arrives."""
TRACERS = re.compile(TRACER.format(r"(\d+)"), re.IGNORECASE)
PRINTED_PART = re.compile(TRACER.format(r"\d+") + r"""['"]\}\]""")
"""The end of a list of parts, which a template has printed in place of their text."""


class Lost(ValueError):
    """The template rendered, but not all that it was given."""


class Traced:
    """A copy of a conversation with a tracer in each message, call, tool and document."""

    def __init__(
        self, messages: list[Message], tools: list[Any], variables: dict[str, Any]
    ) -> None:
        self._parts: list[str] = []
        self.messages = [self._message(f"messages[{n}]", each) for n, each in enumerate(messages)]
        self.tools = [self._function(f"tools[{n}]", tool) for n, tool in enumerate(tools)]
        self.variables = variables
        if isinstance(documents := variables.get("documents"), list | tuple):
            traced = [self._document(f"documents[{n}]", each) for n, each in enumerate(documents)]
            self.variables = variables | {"documents": traced}

    def check(self, text: str, as_parts: bool) -> None:
        if as_parts and PRINTED_PART.search(text):
            raise Lost("The chat template reads content as a string; leave the content format auto")
        arrived = set(TRACERS.findall(text))
        for number, part in enumerate(self._parts):
            if str(number) not in arrived:
                raise Lost(
                    f"The chat template leaves out {part}, so the model would never see it; "
                    "put it in a user's message, or pass another chat template"
                )

    def _tracer(self, part: str) -> str:
        self._parts.append(part)
        return TRACER.format(len(self._parts) - 1)

    def _message(self, part: str, message: Message) -> Message:
        role, texts = message["role"], []
        for text in message["content"]:
            tracer = self._tracer(f"{part}, whose role is {role!r:.40}") if text.strip() else ""
            # Templates cut the reasoning out of earlier replies, so either end of one will do.
            texts.append(tracer * (role == "assistant") + text + tracer)
        traced = message | {"content": texts}
        if calls := message.get("tool_calls"):
            traced["tool_calls"] = [self._function(f"{part}.tool_calls", call) for call in calls]
        return traced

    def _function(self, part: str, holder: Mapping[str, Any]) -> dict[str, Any]:
        """A tool or a call, in OpenAI's form or flat. One with no name is the template's own."""
        traced, inner = dict(holder), holder.get("function")
        named = inner if isinstance(inner, Mapping) else holder
        if isinstance(named.get("name"), str):
            name = {"name": named["name"] + self._tracer(part)}
            traced |= (name if "name" in holder else {}) | (
                {} if named is holder else {"function": {**named, **name}}
            )
        return traced

    def _document(self, part: str, document: Any) -> Any:
        """In its longest text, since a template may well skip a title."""
        if not isinstance(document, Mapping):
            return f"{document}{self._tracer(part)}"
        texts = {key: value for key, value in document.items() if isinstance(value, str)}
        key = max(
            texts, key=lambda key: (key in ("text", "content"), len(texts[key])), default="text"
        )
        return {**document, key: f"{document.get(key, '')}{self._tracer(part)}"}
