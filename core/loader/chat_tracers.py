"""Finding out, by a trial rendering, which parts of a conversation a chat template leaves out."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from core.loader.chat_messages import Message

TRACER = "core7c1f0e9a{}z"
"""A marker added to each part of a conversation, to see whether that part reaches the prompt."""
TRACERS = re.compile(TRACER.format(r"(\d+)"), re.IGNORECASE)
PRINTED_PART = re.compile(TRACER.format(r"\d+") + r"""['"]\}\]""")
"""Matches where a template has printed the repr of a list of parts in place of their text."""
ARGUMENT = "core7c1f0e9aArgument"
"""Added to a call's arguments, to see whether a template that expects JSON text prints a dict."""


class ContentDropped(ValueError):
    """The template rendered, but left out part of the conversation."""


class TracedChat:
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
            raise ContentDropped(
                "The chat template reads content as a string; leave the content format auto"
            )
        if f"'{ARGUMENT}': " in text:
            raise ContentDropped("The chat template prints a call's arguments as a Python dict")
        arrived = set(TRACERS.findall(text))
        for number, part in enumerate(self._parts):
            if str(number) not in arrived:
                raise ContentDropped(
                    f"The chat template leaves out {part}, so the model would never see it; "
                    "put it in a user's message, or pass another chat template"
                )

    def _tracer(self, part: str) -> str:
        self._parts.append(part)
        return TRACER.format(len(self._parts) - 1)

    def _message(self, part: str, message: Message) -> Message:
        role, texts = message["role"], []
        for text in message["content"]:
            if not isinstance(text, str):  # Images are counted by their placeholders instead.
                texts.append(text)
                continue
            tracer = self._tracer(f"{part}, whose role is {role!r:.40}") if text.strip() else ""
            # Templates strip reasoning from earlier replies, so mark both ends and accept either.
            texts.append(tracer * (role == "assistant") + text + tracer)
        traced = message | {"content": texts}
        if calls := message.get("tool_calls"):
            traced["tool_calls"] = [self._call(f"{part}.tool_calls", call) for call in calls]
        return traced

    def _call(self, part: str, call: Mapping[str, Any]) -> dict[str, Any]:
        traced = self._function(part, call)
        if arguments := traced["function"]["arguments"]:
            traced["function"] |= {"arguments": {**arguments, ARGUMENT: "1"}}
        return traced

    def _function(self, part: str, holder: Mapping[str, Any]) -> dict[str, Any]:
        """Mark the name of a tool or a call, nested or flat. A nameless one is not checked."""
        traced, inner = dict(holder), holder.get("function")
        named = inner if isinstance(inner, Mapping) else holder
        if isinstance(named.get("name"), str):
            name = {"name": named["name"] + self._tracer(part)}
            traced |= name if "name" in holder else {}
            traced |= {} if named is holder else {"function": {**named, **name}}
        return traced

    def _document(self, part: str, document: Any) -> Any:
        """Mark a document's main text, since a template may well skip its title."""
        if not isinstance(document, Mapping):
            return f"{document}{self._tracer(part)}"
        texts = {key: value for key, value in document.items() if isinstance(value, str)}
        key = max(
            texts, key=lambda key: (key in ("text", "content"), len(texts[key])), default="text"
        )
        return {**document, key: f"{document.get(key, '')}{self._tracer(part)}"}
