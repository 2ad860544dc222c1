"""How each family of models writes its tool calls and its reasoning."""

from __future__ import annotations

import enum
import json
import re
from dataclasses import dataclass
from typing import Any

THINK, END_THINK = "<think>", "</think>"
ARGS, CALL_ID = "[ARGS]", "[CALL_ID]"
INLINE_NAME = re.compile(r'[^\s\[\]{}<"]*')
"""Matches a tool's name outside JSON, as in `[TOOL_CALLS]name[ARGS]{...}`."""


@dataclass(frozen=True)
class ToolCallFormat:
    """Calls are objects such as `{"name": ..., "arguments": {...}}`, with markup around them."""

    opener: str = ""
    closer: str = ""
    padding: str = ""
    """The text between a call and its markers."""
    separator: str = "\n"
    arguments_key: str = "arguments"
    bare: bool = False
    """The opener is optional, so only the name of a tool tells a call from other JSON."""
    listed: bool = False
    """One opener precedes an array of calls, or each call is inline: `name[ARGS]{...}`."""
    short_ids: bool = False
    """Mistral's templates refuse any id but nine letters and digits."""

    @property
    def markers(self) -> tuple[str, ...]:
        inline = (ARGS, CALL_ID) if self.listed else ()
        return tuple(filter(None, (self.opener, self.closer, *inline)))

    def write(self, calls: list[tuple[str, Any]], inline: bool) -> str:
        """Write calls, each a name and its arguments, as a model of this format does."""

        def dump(value: Any) -> str:
            return json.dumps(value, ensure_ascii=False, default=str)

        if self.listed and inline:
            return "".join(f"{self.opener}{name}{ARGS}{dump(values)}" for name, values in calls)
        objects = [dump({"name": name, self.arguments_key: values}) for name, values in calls]
        if self.closer:
            objects = [self.padding.join([self.opener, each, self.closer]) for each in objects]
        joined = self.separator.join(objects)
        return f"{self.opener}[{joined}]" if self.listed else joined


LLAMA = ToolCallFormat("<|python_tag|>", separator="; ", arguments_key="parameters", bare=True)
PLAIN = ToolCallFormat(bare=True, short_ids=True)
"""The format of a forced tool call when there is no --tool-call-parser."""

TOOL_FORMATS = {
    "hermes": ToolCallFormat("<tool_call>", "</tool_call>", padding="\n"),
    "llama3_json": LLAMA,
    "llama4_json": LLAMA,
    "mistral": ToolCallFormat("[TOOL_CALLS]", separator=", ", listed=True, short_ids=True),
}


class Thinking(enum.Enum):
    """Whether a reply starts with reasoning."""

    NO = enum.auto()
    IF_OPENED = enum.auto()
    YES = enum.auto()


REASONING_FORMATS = {"deepseek_r1": Thinking.YES, "qwen3": Thinking.IF_OPENED}
"""Each --reasoning-parser's default, for a prompt that neither opens nor closes the reasoning."""
