"""A conversation's messages: checked, and put in the form that chat templates are written for."""

from __future__ import annotations

import difflib
from collections.abc import Mapping, Sequence
from typing import Any

import pydantic_core

from core.loader.chat_media import ImagePart, read_media

Part = str | ImagePart
Message = dict[str, Any]
"""Its "content" is a list of parts."""

TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
"""The key that holds the text, by the part's type."""
REASONING_KEYS = "reasoning", "reasoning_content", "thinking", "tool_plan"
"""Each template reads a reply's reasoning under one of these."""
STANDARD_KEYS = {"role", "content", "name", "tool_calls", "tool_call_id"}
OTHER_CONTENT = {
    "attachments", "audio", "documents", "files", "image", "image_url", "images", "message",
    "parts", "prompt", "text", "tools", "value", "video", "videos",
}  # fmt: skip
"""The keys under which other APIs put a message's content."""


def read_conversation(conversation: Any) -> list[Message]:
    if isinstance(conversation, str) or not isinstance(conversation, Sequence) or not conversation:
        raise ValueError('A conversation is a non-empty list of {"role": ..., "content": ...}')
    messages = []
    for index, message in enumerate(conversation):
        try:
            messages.append(_read(message))
        except ValueError as error:
            raise ValueError(f"messages[{index}] {error}") from None
    return messages


def images_of(messages: list[Message]) -> list[Any]:
    parts = (part for message in messages for part in message["content"])
    return [part.source for part in parts if isinstance(part, ImagePart)]


def stray_keys(message: Message) -> list[str]:
    """The non-standard keys that seem to hold content, which few templates would render."""
    return [
        key
        for key, value in message.items()
        if key not in STANDARD_KEYS
        and value
        and (
            (name := str(key).strip().lower()) in OTHER_CONTENT
            or difflib.get_close_matches(name[:20], ["content", "tool_calls"], cutoff=0.85)
        )
    ]


def _read(given: Any) -> Message:
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise ValueError(f'must be a dict with a "role" and "content", not {given!r:.200}')
    message = {key: value for key, value in given.items() if value is not None}
    may_be_empty = given["role"] == "assistant" or (given["role"] == "tool" and "content" in given)
    if "content" not in message and not may_be_empty:
        raise ValueError(f'has no "content", only {list(message)!r:.200}; put its text there')
    message["content"] = _parts(message.get("content") or message.get("refusal") or "")
    if reasoning := message.get("reasoning") or message.get("reasoning_content"):
        message |= dict.fromkeys(REASONING_KEYS, reasoning)
    calls = message.pop("tool_calls", None)
    if function := message.pop("function_call", None):  # OpenAI's older form.
        calls = calls or [{"type": "function", "function": function}]
    if calls:
        if not isinstance(calls, list | tuple):
            raise ValueError(f"has {calls!r:.200}, but its tool_calls must be a list")
        message["tool_calls"] = list(map(_call, calls))
    return message


def _parts(content: Any) -> list[Part]:
    return list(map(_part, content if isinstance(content, list | tuple) else [content]))


def _part(part: Any) -> Part:
    try:
        if image := read_media(part):
            return image
    except ValueError as error:
        raise ValueError(f"cannot be read: {error}") from None
    key = TEXT_PARTS.get(str(part.get("type", "text"))) if isinstance(part, Mapping) else None
    if not isinstance(text := part.get(key) if key else part, str):
        raise ValueError(f"has {part!r:.200}, but content must be text, or text or image parts")
    return text


def _call(call: Any) -> dict[str, Any]:
    """A tool call with its arguments parsed, since OpenAI's clients send them as JSON text."""
    call = call.model_dump() if hasattr(call, "model_dump") else call
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError(f"has a tool call with no function name: {call!r:.200}")
    arguments = function.get("arguments")
    if isinstance(arguments, str):
        try:
            arguments = pydantic_core.from_json(arguments)
        except (ValueError, TypeError):  # The model's bad JSON must not fail later turns.
            arguments = None
    function = {**function, "arguments": arguments if isinstance(arguments, Mapping) else {}}
    own = call if "function" in call else function
    return {"type": "function", **own, "function": function}
