"""Reads the blocks and tools of a request to /v1/messages as a chat."""

from __future__ import annotations

import json
import reprlib
from typing import Any

from core.entrypoints.anthropic.protocol import ClientTool, ClientToolChoice, CountTokens
from core.entrypoints.chat import ChatInput, ToolChoice, Transcript, function_tool
from core.entrypoints.serving.errors import ApiError, located
from core.entrypoints.serving.sampled_body import MAX_MESSAGES
from core.entrypoints.serving.sealed import unseal
from core.entrypoints.serving.served_model import ServedModel
from core.loader.chat_media import read_media
from core.loader.chat_messages import Part

BILLING_HEADER = "x-anthropic-billing-header:"
"""Claude Code's first system block, which is for Anthropic and would defeat the prefix cache."""
NEEDS = {
    "text": "text",
    "thinking": "thinking, and the role assistant",
    "tool_use": "id, name, an object as input, and the role assistant",
    "tool_result": "tool_use_id, and the role user",
}


def chat_input(body: CountTokens, model: ServedModel) -> ChatInput:
    reader = _Reader(body)
    messages = reader.transcript.messages()
    last = messages[-1] if messages else {}
    is_prefilled = body.messages[-1]["role"] == last.get("role") == "assistant"
    is_prefilled &= not last.get("tool_calls")
    is_continued = is_prefilled and any(last["content"])
    if is_prefilled and not is_continued and "reasoning" in last:
        message = "Thinking cannot be continued; end the last message with text, or leave it out"
        raise ApiError(400, message, "messages")
    thinking = {"enable_thinking": body.thinking.type != "disabled"} if body.thinking else {}
    options = model.chat_options(
        body.output_config.effort,
        thinking | body.chat_template_kwargs,
        tools=reader.tools() or None,
        add_generation_prompt=not is_continued,
        continue_final_message=is_continued,
        mm_processor_kwargs=body.mm_processor_kwargs,
    )
    if is_prefilled and not is_continued:
        messages.pop()
    return ChatInput(messages, options, _tool_choice(body.tool_choice))


class _Reader:
    def __init__(self, body: CountTokens) -> None:
        self.transcript = Transcript()
        self._tools: list[ClientTool] = []
        self._shown: dict[str, bool] = {}
        """The tools that the conversation has loaded or removed, by name."""
        if body.tool_choice.name:
            self._shown[body.tool_choice.name] = True
        contents = [each.get("content") for each in body.messages if isinstance(each, dict)]
        if sum(len(_blocks(each)) for each in (body.system, *contents)) > 2 * MAX_MESSAGES:
            raise ApiError(400, f"There are over {2 * MAX_MESSAGES} blocks; drop some", "messages")
        for index, tool in enumerate(body.tools):
            with located("tools", index):
                self._add_tool(tool)
        with located("system", 0):
            self._add_message("system", body.system or [])
        for index, message in enumerate(body.messages):
            with located("messages", index):
                match message:
                    case {"role": "user" | "assistant" | "system" as role, "content": content}:
                        if message.get("tool_calls"):
                            raise ValueError('tool_calls is not read; send "tool_use" blocks')
                        self._add_message(role, content)
                    case _:
                        raise ValueError(
                            "a message needs content, and the role user, assistant or system, "
                            f"not {reprlib.repr(message)}"
                        )

    def tools(self) -> list[dict[str, Any]]:
        """A template takes one list of tools, so it gets those in force at the end."""
        shown = [each for each in self._tools if self._shown.get(each.name, not each.defer_loading)]
        return [
            function_tool(each.name, _description(each), each.input_schema, each.strict)
            for each in shown
        ]

    def _add_tool(self, tool: dict[str, Any]) -> None:
        if (kind := tool.get("type")) not in (None, "custom"):
            raise ValueError(
                f"a tool of the type {kind!r:.100} is not supported; "
                "offer only tools with a name and an input_schema, which the client runs"
            )
        self._tools.append(ClientTool.read(tool))

    def _add_message(self, role: str, content: Any) -> None:
        transcript, parts = self.transcript, []
        for block in _blocks(content):
            match role, block:
                case "assistant", {"type": "thinking", "thinking": str(text)}:
                    transcript.think(text or unseal(block.get("signature")))
                case "assistant", {"type": "redacted_thinking"}:
                    pass  # Only a model of Anthropic's could read it.
                case "assistant", {"type": "tool_use", "id": str(), "name": str(), "input": dict()}:
                    transcript.call(block["id"], block["name"], block["input"])
                case "user", {"type": "tool_result", "tool_use_id": str(id)}:
                    result = [*map(self._part, _blocks(block.get("content") or ""))]
                    if block.get("is_error"):
                        first = result[0]
                        result[:1] = (
                            [f"Error: {first}"] if isinstance(first, str) else ["Error:", first]
                        )
                    transcript.result(id, result)
                case "system", {"type": "tool_addition", "tool": {"definition": dict(tool)}}:
                    self._add_tool(tool)
                    self._shown[self._tools[-1].name] = True
                case "system", {
                    "type": "tool_addition" | "tool_removal",
                    "tool": {"name": str(name)},
                }:
                    self._shown[name] = block["type"] == "tool_addition"
                case _:
                    part = self._part(block)
                    if not (role == "system" and str(part).startswith(BILLING_HEADER)):
                        parts.append(part)
        if parts or (role == "user" and not content):
            transcript.say(role, parts)

    def _part(self, block: Any) -> Part:
        if image := read_media(block):
            return image
        match block:
            case str(text) | {"type": "text", "text": str(text)}:
                return text
            case {"type": "tool_reference", "tool_name": str(name)}:
                self._shown[name] = True
                return f"The tool {name} is now available."
            case {"type": str(kind)} if kind in NEEDS:
                raise ValueError(f"a {kind} block needs {NEEDS[kind]}, not {reprlib.repr(block)}")
            case {"type": str(kind)}:
                raise ValueError(
                    f"a block of the type {kind!r:.100} is not supported; "
                    "send only text, image, thinking, tool_use and tool_result"
                )
        raise ValueError(f"content is text or a list of blocks, not {reprlib.repr(block)}")


def _blocks(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [content]


def _description(tool: ClientTool) -> str | None:
    examples = [f"Example: {json.dumps(each, ensure_ascii=False)}" for each in tool.input_examples]
    return "\n".join([tool.description or "", *examples]).lstrip() if examples else tool.description


def _tool_choice(choice: ClientToolChoice) -> ToolChoice:
    parallel = not choice.disable_parallel_tool_use
    if choice.type == "tool":
        return ToolChoice("named", [choice.name or ""])
    return ToolChoice("required" if choice.type == "any" else choice.type, parallel=parallel)
