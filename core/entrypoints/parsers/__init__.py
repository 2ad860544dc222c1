"""Splitting a chat reply into reasoning, content and tool calls, and enforcing `tool_choice`."""

from core.entrypoints.parsers.deltas import CallDelta, Delta
from core.entrypoints.parsers.formats import REASONING_FORMATS, TOOL_FORMATS
from core.entrypoints.parsers.parser import ReplyParser
from core.entrypoints.parsers.plan import ReplyFormat, ReplyPlan
from core.entrypoints.parsers.tools import Tool

__all__ = [
    "REASONING_FORMATS",
    "TOOL_FORMATS",
    "CallDelta",
    "Delta",
    "ReplyFormat",
    "ReplyParser",
    "ReplyPlan",
    "Tool",
]
