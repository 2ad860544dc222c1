"""Reads the items and tools of a request to /v1/responses as a chat."""

from __future__ import annotations

import reprlib
from typing import Any

from core.entrypoints.chat import ChatInput, ToolChoice, Transcript, function_tool
from core.entrypoints.openai.responses.protocol import Responses, ResponsesFunction
from core.entrypoints.parsers.tools import MAX_TOOLS
from core.entrypoints.serving.errors import ApiError, located
from core.entrypoints.serving.sampled_body import MAX_MESSAGES
from core.entrypoints.serving.sealed import unseal
from core.entrypoints.serving.served_model import ServedModel
from core.loader.chat_media import read_media
from core.loader.chat_messages import Part

NEEDS = {
    "message": "content, and the role user, assistant, system or developer",
    "function_call": "the strings call_id, name and arguments",
    "function_call_output": "call_id and output",
    "additional_tools": "a list of tools",
}
MAX_NAMESPACE = 256
"""Characters. The name is repeated in that of each of its tools."""
HINTS = {"web_search": '. In Codex, set web_search = "disabled"'}


class Conversation:
    def __init__(self, body: Responses, model: ServedModel) -> None:
        self.namespaced: dict[str, dict[str, str]] = {}
        """The namespace and name of each tool that is in one, by the name that the model sees."""
        self._tools: list[dict[str, Any]] = []
        self._transcript = Transcript()
        for index, tool in enumerate(body.tools):
            with located("tools", index):
                self._add_tool(tool)
        if body.instructions:
            self._transcript.say("system", [body.instructions])
        for index, item in enumerate(items := _items(body)):
            with located("input", index):
                self._add_item(item)
        messages = self._transcript.messages()
        is_continued = bool(items) and _is_unfinished(items[-1], messages)
        options = model.chat_options(
            body.reasoning.effort,
            body.chat_template_kwargs,
            tools=self._tools or None,
            add_generation_prompt=not is_continued,
            continue_final_message=is_continued,
            mm_processor_kwargs=body.mm_processor_kwargs,
        )
        self.chat = ChatInput(messages, options, _tool_choice(body))
        if body.truncation == "auto":
            context = model.processor.max_model_len
            room = min(body.max_output_tokens or context, context // 4)
            self.chat = model.chat.shortened(self.chat, context - room)

    def _add_tool(self, tool: Any, namespace: str | None = None, preface: str = "") -> None:
        match tool:
            case {"type": "function"}:
                if len(self._tools) == MAX_TOOLS:
                    raise ValueError(f"there are over {MAX_TOOLS} tools; drop some")
                function = ResponsesFunction.read(tool)
                name, description = _full_name(namespace, function.name), function.description
                if namespace:
                    self.namespaced[name] = {"namespace": namespace, "name": function.name}
                    description = f"{preface}\n{description or ''}".strip()
                self._tools.append(
                    function_tool(name, description, function.parameters, function.strict)
                )
            case {"type": "namespace", "name": str(name), "tools": list(tools)} if not namespace:
                if not 0 < len(name) <= MAX_NAMESPACE:
                    raise ValueError(f"a namespace needs a name of 1 to {MAX_NAMESPACE} characters")
                for index, each in enumerate(tools):  # The namespace is described once.
                    self._add_tool(each, name, "" if index else tool.get("description") or "")
            case {"type": str(kind)} if kind != "namespace":
                raise ValueError(
                    f"a tool of the type {kind!r:.100} is not supported; "
                    f"offer only functions, which the client runs{HINTS.get(kind, '')}"
                )
            case _:
                raise ValueError(f"{reprlib.repr(tool)} is not a function, or a namespace of them")

    def _add_item(self, item: Any) -> None:
        transcript = self._transcript
        if not isinstance(item, dict):
            raise ValueError(f"an item is an object, not {reprlib.repr(item)}")
        kind = item.get("type") or ("item_reference" if "role" not in item and "id" in item else "")
        match kind or "message", item:
            case "message", {
                "role": "user" | "assistant" | "system" | "developer",
                "content": text,
            }:
                if item.get("tool_calls"):
                    raise ValueError('tool_calls is not read; send each as a "function_call" item')
                transcript.say(item["role"], _parts(text))
            case "reasoning", _:
                text = "\n".join(
                    map(_text, _listed(item.get("content") or item.get("summary") or []))
                )
                transcript.think(text or unseal(item.get("encrypted_content")))
            case "function_call", {"call_id": str(id), "name": str(name), "arguments": str(text)}:
                transcript.call(id, _full_name(item.get("namespace"), name), text)
            case "function_call_output", {"call_id": str(id), "output": output}:
                transcript.result(id, _parts(output))
            case "additional_tools", {"tools": list(tools)}:
                for tool in tools:
                    self._add_tool(tool)
            case "item_reference", _:
                raise ValueError("an item_reference needs stored responses; send the item itself")
            case str(kind), _ if kind in NEEDS:
                raise ValueError(f"a {kind} needs {NEEDS[kind]}, not {reprlib.repr(item)}")
            case _:
                raise ValueError(
                    f"an item of the type {kind!r:.100} is not supported; send only messages, "
                    "reasoning, and function calls with their outputs"
                )


def _items(body: Responses) -> list[Any]:
    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    items = [] if items is None else items
    if not isinstance(items, list) or not 0 < len(items) + bool(body.instructions) <= MAX_MESSAGES:
        raise ApiError(400, f"input must be text, or a list of 1 to {MAX_MESSAGES} items", "input")
    return items


def _is_unfinished(last: dict[str, Any], messages: list[dict[str, Any]]) -> bool:
    """Whether the input ends in a text that was cut short, which goes on, as in vLLM."""
    match last, messages:
        case {"role": "assistant", "status": "incomplete" | "in_progress"}, [*_, reply]:
            # Templates put calls after the text, so an open text would lose them.
            return any(reply["content"]) and "tool_calls" not in reply
    return False


def _listed(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [content]


def _parts(content: Any) -> list[Part]:
    return [read_media(part) or _text(part) for part in _listed(content)]


def _text(part: Any) -> str:
    match part:
        case str(text) | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": str(kind), "text": str(text)} if kind.endswith("text"):
            return text
        case {"type": str(kind)} if not kind.endswith("text"):
            raise ValueError(
                f"a part of the type {kind!r:.100} is not supported; send text or images"
            )
    raise ValueError(f"content is text or text parts, not {reprlib.repr(part)}")


def _full_name(namespace: Any, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def _tool_choice(body: Responses) -> ToolChoice:
    def name_of(tool: Any) -> str:
        match tool:
            case {"type": "function", "name": str(name)}:
                return _full_name(tool.get("namespace"), name)
        raise ApiError(
            400,
            f'tool_choice={reprlib.repr(tool)} is not supported; use "none", "auto", "required", '
            '{"type": "function", "name": ...} or allowed_tools',
            "tool_choice",
        )

    match body.tool_choice:
        case "none" | "auto" | "required" as mode:
            return ToolChoice(mode, parallel=body.parallel_tool_calls)
        case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": list(tools)}:
            return ToolChoice(mode, [*map(name_of, tools)], body.parallel_tool_calls)
        case tool:
            return ToolChoice("named", [name_of(tool)])
