"""Other ways to lay a conversation out, for a chat template that drops or refuses part of it."""

from __future__ import annotations

import enum
import hashlib
import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from core.loader.chat_messages import Message, Part

CallWriter = Callable[[list[tuple[str, Any]]], str]
"""Formats tool calls, each a name and its arguments, as the model would generate them."""

TOOLS_PROMPT = """\
You can call these tools. Each line describes one, with a JSON schema of its parameters.
{tools}

To call a tool, reply in this form:
{example}"""


class Calls(enum.Enum):
    """How earlier tool calls are rendered. These enums all go from least to most changed."""

    AS_GIVEN = ""
    JSON_ARGUMENTS = "the arguments of tool calls stay JSON text"
    APART = "each tool call gets a message to itself"
    NAMED_IDS = "the ids of tool calls are replaced by ones that name their tools"
    AS_TEXT = "tool calls are written into their message's text"
    RESULTS_FROM_USER = "tool calls are written as text, and their results come from the user"


class Ids(enum.Enum):
    AS_GIVEN = ""
    SHORT = "the ids of tool calls are shortened to nine characters"


class System(enum.Enum):
    AS_GIVEN = ""
    ONLY_FIRST = "system messages but the first join the text of a user's message"
    FROM_USER = "system messages join the text of a user's message"


class Replies(enum.Enum):
    AS_GIVEN = ""
    FILLED_IN = "earlier replies get blank reasoning and text where they have none"


class Tools(enum.Enum):
    AS_GIVEN = ""
    IN_SYSTEM = "a blank system message is added, in which the template lists the tools"
    DESCRIBED = "tools are described in the system prompt"


class Layout(NamedTuple):
    parts: bool = False
    """Whether content is a list of parts, and not a string."""
    tools: Tools = Tools.AS_GIVEN
    calls: Calls = Calls.AS_GIVEN
    ids: Ids = Ids.AS_GIVEN
    system: System = System.AS_GIVEN
    replies: Replies = Replies.AS_GIVEN

    def arrange(
        self, messages: list[Message], tools: list[Any], write: CallWriter, image: str = ""
    ) -> list[Message]:
        """The messages to give to the template. In a string, an image is written as `image`."""
        if self.tools is Tools.DESCRIBED:
            messages = _with_tools_described(messages, tools, write)
        if self.ids is Ids.SHORT:
            messages = list(map(_with_short_ids, messages))
        if self.calls is Calls.NAMED_IDS:
            messages = list(_with_named_ids(messages))
        messages = [new for message in messages for new in self._with_calls(message, write)]
        if self.system is not System.AS_GIVEN or self.calls is Calls.RESULTS_FROM_USER:
            messages = self._moved_to_user(messages)
        if self.tools is Tools.IN_SYSTEM and messages[0]["role"] not in ("system", "developer"):
            messages = [{"role": "system", "content": [" "]}, *messages]
        if self.replies is Replies.FILLED_IN:
            messages = [_filled_in(m) if m["role"] == "assistant" else m for m in messages]
        return [each | {"content": self._content(each["content"], image)} for each in messages]

    def _content(self, parts: list[Part], image: str) -> Any:
        if not self.parts:
            return "\n".join(part if isinstance(part, str) else image for part in parts)
        return [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
            for part in parts
        ]

    def _with_calls(self, message: Message, write: CallWriter) -> Iterator[Message]:
        calls = message.get("tool_calls", [])
        without_calls = {key: value for key, value in message.items() if key != "tool_calls"}
        if self.calls in (Calls.AS_GIVEN, Calls.NAMED_IDS) or not calls:
            yield message
        elif self.calls is Calls.JSON_ARGUMENTS:
            yield message | {"tool_calls": list(map(_with_json_arguments, calls))}
        elif self.calls is Calls.APART:
            apart = [{"role": message["role"], "content": [""], "tool_calls": [c]} for c in calls]
            if any(message["content"]):
                yield from [without_calls, *apart]
            else:  # The first call keeps the reasoning.
                yield from [without_calls | apart[0], *apart[1:]]
        else:
            written = write([(c["function"]["name"], c["function"]["arguments"]) for c in calls])
            yield without_calls | {"content": [*filter(None, message["content"]), written]}

    def _moved_to_user(self, messages: list[Message]) -> list[Message]:
        """Merge moved messages into adjacent user turns: many templates need alternating roles."""
        arranged: list[Message] = []
        last_moved = False
        for index, message in enumerate(messages):
            role, texts = message["role"], message["content"]
            if role in ("tool", "function", "ipython"):
                moves = self.calls is Calls.RESULTS_FROM_USER
                texts = ["<tool_response>", *texts, "</tool_response>"] if moves else texts
            else:
                later = self.system is System.ONLY_FIRST and index > 0
                is_system = role in ("system", "developer")
                moves = is_system and (later or self.system is System.FROM_USER)
                texts = [*texts, ""] if moves else texts
            if moves:
                message = {"role": "user", "content": texts}
            follows_user = arranged and arranged[-1]["role"] == message["role"] == "user"
            if follows_user and (moves or last_moved):
                arranged[-1]["content"] += texts
            else:
                arranged.append(message | {"content": list(texts)})
            last_moved = moves
        return arranged


def plain_calls(calls: list[tuple[str, Any]]) -> str:
    """A `CallWriter` for a model whose own format is not known."""
    return "\n".join(_json({"name": name, "arguments": arguments}) for name, arguments in calls)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _with_tools_described(
    messages: list[Message], tools: list[Any], write: CallWriter
) -> list[Message]:
    lines = "\n".join(_json(tool.get("function", tool)) for tool in tools)
    text = TOOLS_PROMPT.format(tools=lines, example=write([("tool_name", {"parameter": "value"})]))
    first, *rest = messages
    if first["role"] in ("system", "developer"):
        return [first | {"content": [*first["content"], "", text]}, *rest]
    return [{"role": "system", "content": [text]}, *messages]


def _filled_in(reply: Message) -> Message:
    is_empty = not any(reply["content"]) and "tool_calls" not in reply
    return {"reasoning_content": "", **reply, "content": [" "] if is_empty else reply["content"]}


def _with_short_ids(message: Message) -> Message:
    calls = [_with_short_id(call, "id") for call in message.get("tool_calls", [])]
    return _with_short_id(message, "tool_call_id") | ({"tool_calls": calls} if calls else {})


def _with_short_id(holder: dict[str, Any], key: str) -> dict[str, Any]:
    if key not in holder:
        return holder
    return holder | {key: hashlib.sha256(ascii(holder[key]).encode()).hexdigest()[:9]}


def _with_named_ids(messages: list[Message]) -> Iterator[Message]:
    """Kimi's templates print no name but the id, which they expect to be `functions.NAME:0`."""
    renamed: dict[str, str] = {}
    numbers = itertools.count()
    for message in messages:
        if "tool_call_id" in message:
            given = str(message["tool_call_id"])
            message = message | {"tool_call_id": renamed.get(given, given)}
        calls = []
        for call in message.get("tool_calls", []):
            named = f"functions.{call['function']['name']}:{next(numbers)}"
            renamed[str(call.get("id"))] = named
            calls.append(call | {"id": named})
        yield message | {"tool_calls": calls} if calls else message


def _with_json_arguments(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    return call | {"function": function | {"arguments": _json(function["arguments"])}}
