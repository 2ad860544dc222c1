"""Writes a reply as the items and events of /v1/responses."""

from __future__ import annotations

import itertools
import time
import uuid
from typing import Any

from core.entrypoints.openai.responses.conversation import Conversation
from core.entrypoints.openai.responses.protocol import Responses
from core.entrypoints.serving.blocks import Block, BlockBuilder
from core.entrypoints.serving.errors import describe
from core.entrypoints.serving.response import Json
from core.entrypoints.serving.sealed import seal
from core.entrypoints.serving.served_model import ServedModel

ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
EVENTS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
ECHOED = "instructions", "max_output_tokens", "metadata", "reasoning", "user"
"""Fields that the response repeats as they were sent."""


def count_tokens(model: ServedModel, value: Any) -> Json:
    chat = Conversation(model.read(Responses, value), model).chat
    count = len(model.encode_chat(chat))
    return {"object": "response.input_tokens", "input_tokens": count}


class ResponsesBuilder(BlockBuilder):
    prefix = "resp_"

    def __init__(self, model: ServedModel, value: Any) -> None:
        body = model.read(Responses, value)
        conversation = Conversation(body, model)
        super().__init__(conversation.chat, body, body.max_output_tokens, model)
        self.shows_reasoning = body.include_reasoning
        self._namespaced = conversation.namespaced
        self._numbers = itertools.count()
        self._stem = uuid.uuid4().hex
        params = self.requests[0].resolved.params
        self._settings = {
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model_name,
            **{name: value.get(name) for name in ECHOED},
            **body.model_dump(
                include={"tools", "tool_choice", "parallel_tool_calls", "truncation"}
            ),
            "text": {"format": {"type": "text"}} | (value.get("text") or {}),
            "temperature": params.temperature,
            "top_p": params.top_p,
            "background": False,
            "previous_response_id": None,
            "store": False,
        }

    def response(self) -> Json:
        response = {
            "id": self.id,
            **self._settings,
            "status": "in_progress",
            "output": [self._item(block) for block in self.blocks],
            **dict.fromkeys(["error", "incomplete_details", "usage"]),
        }
        if self.ending is None:
            return response
        response |= {"status": "completed", "usage": self._usage(), **self.metrics()}
        if (reason := self.ending.finish_reason) != "stop":
            details = {"reason": "max_output_tokens" if reason == "length" else None}
            response |= {"status": "incomplete", "incomplete_details": details}
        return response

    def opening_chunks(self) -> list[Json]:
        return [self._event(name, response=self.response()) for name in ("created", "in_progress")]

    def started(self, block: Block) -> list[Json]:
        item = self._item(block)
        item["status"] = "in_progress"
        events = [self._event("output_item.added", output_index=block.index, item=item)]
        if block.kind != "call":
            events.append(self._within(block, "content_part.added", part=item["content"].pop()))
        return events

    def grown(self, block: Block, text: str) -> list[Json]:
        return [self._of_text(block, "delta", delta=text)]

    def ended(self, block: Block) -> list[Json]:
        item = self._item(block)
        if block.kind == "call":
            events = [self._of_text(block, "done", name=item["name"], arguments=item["arguments"])]
        else:
            (part,) = item["content"]
            events = [self._of_text(block, "done", text=part["text"])]
            events.append(self._within(block, "content_part.done", part=part))
        return [*events, self._event("output_item.done", output_index=block.index, item=item)]

    def closing_chunks(self) -> list[Json]:
        response = self.response()
        return [self._event(response["status"], response=response)]

    def error_chunks(self, error: Exception) -> list[Json]:
        status, body = describe(error)
        code = "invalid_prompt" if status < 500 else "server_error"
        cause = {"code": code, "message": body["error"]["message"]}
        events = [] if self.begun else self.opening_chunks()
        # OpenAI's client raises an exception only for an event that holds the usual error body.
        events.append(self._event("", **cause, param=None, **body) | {"type": "error"})
        failed = self.response() | {"status": "failed", "error": cause}
        return [*events, self._event("failed", response=failed)]

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _within(self, block: Block, name: str, /, **fields: Any) -> Json:
        if block.kind != "call":
            fields["content_index"] = 0
        return self._event(name, item_id=self._id_of(block), output_index=block.index, **fields)

    def _of_text(self, block: Block, step: str, **fields: Any) -> Json:
        if block.kind == "text":
            fields["logprobs"] = []
        return self._within(block, f"{EVENTS[block.kind]}.{step}", **fields)

    def _id_of(self, block: Block) -> str:
        return f"{ID_PREFIXES[block.kind]}_{self._stem}{block.index}"

    def _item(self, block: Block) -> Json:
        item = {
            "id": self._id_of(block),
            "status": "completed" if block.is_complete else "incomplete",
        }
        if block.kind == "call":
            names = self._namespaced.get(block.name, {"name": block.name})
            call = {"call_id": block.call_id, **names, "arguments": block.text}
            return {"type": "function_call", **item, **call}
        part: Json = {"type": EVENTS[block.kind], "text": block.text}
        if block.kind == "reasoning":
            sealed = {"encrypted_content": seal(block.text)} if block.pieces else {}
            return {"type": "reasoning", **item, "summary": [], "content": [part], **sealed}
        part |= {"annotations": [], "logprobs": []}
        return {"type": "message", **item, "role": "assistant", "content": [part]}

    def _usage(self) -> Json:
        return {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": self.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": self.stream.reasoning_tokens},
            "total_tokens": self.prompt_tokens + self.generated_tokens,
        }
