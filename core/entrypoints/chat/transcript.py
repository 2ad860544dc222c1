"""Gathers a conversation that comes as blocks or items into the messages that templates take."""

from __future__ import annotations

from typing import Any

from core.loader.chat_messages import Part


class Transcript:
    """The assistant's reasoning, text and calls join into one message until another role speaks."""

    def __init__(self) -> None:
        self._messages: list[dict[str, Any]] = []

    def say(self, role: str, parts: list[Part]) -> None:
        if role == "assistant":
            self._reply()["content"] += parts
        else:
            self._messages.append({"role": role, "content": parts})

    def think(self, text: str) -> None:
        if text:
            self._reply().setdefault("reasoning", []).append(text)

    def call(self, id: str, name: str, arguments: str | dict[str, Any]) -> None:
        call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._reply().setdefault("tool_calls", []).append(call)

    def result(self, id: str, parts: list[Part]) -> None:
        self._messages.append({"role": "tool", "tool_call_id": id, "content": parts})

    def messages(self) -> list[dict[str, Any]]:
        return [
            each | {"reasoning": "\n".join(each["reasoning"])} if "reasoning" in each else each
            for each in self._messages
        ]

    def _reply(self) -> dict[str, Any]:
        if not self._messages or self._messages[-1]["role"] != "assistant":
            self._messages.append({"role": "assistant", "content": []})
        return self._messages[-1]
