"""Writes a reply as the content blocks and events of /v1/messages."""

from __future__ import annotations

import json
from typing import Any

from core.entrypoints.anthropic.conversation import chat_input
from core.entrypoints.anthropic.errors import describe
from core.entrypoints.anthropic.protocol import CountTokens, Messages
from core.entrypoints.serving.blocks import Block, BlockBuilder
from core.entrypoints.serving.response import Json
from core.entrypoints.serving.sealed import seal
from core.entrypoints.serving.served_model import ServedModel

DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
"""The type of a block's deltas, and the key of their text."""
INVALID = "INVALID_JSON"
"""The one key of a call's input if the model's arguments are not a JSON object."""


def count_tokens(model: ServedModel, value: Any) -> Json:
    chat = chat_input(model.read(CountTokens, value), model)
    return {"input_tokens": len(model.encode_chat(chat))}


class MessageBuilder(BlockBuilder):
    prefix = "msg_"

    def __init__(self, model: ServedModel, value: Any) -> None:
        body = model.read(Messages, value)
        super().__init__(chat_input(body, model), body, body.max_tokens, model)
        self._omits_thinking = body.thinking is not None and body.thinking.display == "omitted"
        room = model.processor.max_model_len - self.prompt_tokens
        self._context_room = room if room < body.max_tokens else None
        self._eager = {tool["name"] for tool in body.tools if tool.get("eager_input_streaming")}

    def response(self) -> Json:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.model_name,
            "content": [self._content(block) for block in self.blocks],
            **self._stop(),
            "usage": self._usage(),
            **(self.metrics() if self.ending else {}),
        }

    def opening_chunks(self) -> list[Json]:
        return [{"type": "message_start", "message": self.response()}]

    def started(self, block: Block) -> list[Json]:
        content = self._content(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        return [{"type": "content_block_start", "index": block.index, "content_block": content}]

    def grown(self, block: Block, text: str) -> list[Json]:
        if self._is_held(block) or (self._omits_thinking and block.kind == "reasoning"):
            return [{"type": "ping"}]  # Clients give up on a stream that stays silent.
        return [_delta(block, *DELTAS[block.kind], text)]

    def ended(self, block: Block) -> list[Json]:
        stop = {"type": "content_block_stop", "index": block.index}
        if self._is_held(block):
            return [_delta(block, *DELTAS["call"], _input_text(block)), stop]
        if block.kind != "reasoning":
            return [stop]
        signed = self._content(block)["signature"]
        return [_delta(block, "signature_delta", "signature", signed), stop]

    def closing_chunks(self) -> list[Json]:
        delta = {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        return [delta | self.metrics(), {"type": "message_stop"}]

    def error_chunks(self, error: Exception) -> list[Json]:
        return [describe(error)[1]]

    def _is_held(self, block: Block) -> bool:
        """Clients fail on arguments that are not JSON, and only a grammar rules those out early."""
        is_free = block.kind == "call" and not self.requests[0].resolved.grammar
        return is_free and block.name not in self._eager

    def _content(self, block: Block) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "reasoning":
            # Clients send back only thinking that has a signature, so there is always one.
            shown, omitted = ("", block.text) if self._omits_thinking else (block.text, "")
            return {"type": "thinking", "thinking": shown, "signature": seal(omitted)}
        input = _input(block)
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": input}

    def _stop(self) -> Json:
        ending, sequence = self.ending, None
        if ending is None:
            reason = None
        elif ending.finish_reason != "stop":
            is_full = self._context_room is not None and self.generated_tokens >= self._context_room
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        elif self.stream.has_calls and self.blocks[-1].is_complete:
            reason = "tool_use"
        elif isinstance(ending.stop_reason, str):
            reason, sequence = "stop_sequence", ending.stop_reason
        else:
            reason = "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> Json:
        """Unlike OpenAI's count of input tokens, Anthropic's leaves out the cached ones."""
        return {
            "input_tokens": self.prompt_tokens - self.cached_tokens,
            "cache_read_input_tokens": self.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.generated_tokens,
            "output_tokens_details": {"thinking_tokens": self.stream.reasoning_tokens},
        }


def _delta(block: Block, kind: str, key: str, text: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, key: text}}


def _input(call: Block) -> Json:
    """A call that was cut short keeps its finished arguments, as in the SDK's joined stream."""
    arguments = call.arguments(allow_partial=not call.is_complete)
    return {INVALID: call.text} if arguments is None else arguments


def _input_text(call: Block) -> str:
    is_readable = call.arguments(allow_partial=not call.is_complete) is not None
    return call.text if is_readable else json.dumps(_input(call), ensure_ascii=False)
