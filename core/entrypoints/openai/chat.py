"""/v1/chat/completions: from a request body to engine requests, and from outputs to choices."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from core.entrypoints.chat import ChatInput, ChatStream, ToolChoice
from core.entrypoints.openai import logprobs
from core.entrypoints.openai.choices import ChoicesBuilder
from core.entrypoints.openai.protocol import (
    AllowedTools,
    Chat,
    ChatBatch,
    Conversation,
    FunctionTool,
)
from core.entrypoints.parsers import ToolCallDelta
from core.entrypoints.serving.errors import ApiError
from core.entrypoints.serving.response import Json
from core.entrypoints.serving.served_model import ServedModel
from core.loader.chat_messages import read_conversation
from core.outputs import CompletionOutput, RequestOutput


def chat_input(body: Conversation, model: ServedModel) -> ChatInput:
    if body.chat_template is not None and not model.options.trust_request_chat_template:
        message = "A request's own chat_template needs the flag --trust-request-chat-template"
        raise ApiError(400, message, "chat_template")
    documents = {} if body.documents is None else {"documents": body.documents}
    options = model.chat_options(
        body.reasoning_effort,
        documents | body.chat_template_kwargs,
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
        tools=body.tools or None,
        mm_processor_kwargs=body.mm_processor_kwargs,
    )
    return ChatInput(body.messages, options, template=body.chat_template)


class ChatResponseBuilder(ChoicesBuilder):
    prefix = "chatcmpl-"
    kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"

    def __init__(self, model: ServedModel, value: Any, *, batch: bool = False) -> None:
        self._body = body = model.read(ChatBatch if batch else Chat, value)
        shared = replace(chat_input(body, model), tool_choice=_tool_choice(body))
        chats = [replace(shared, messages=each) for each in body.messages] if batch else [shared]
        admitted = model.admit_chats(chats, body, body.max_tokens, body.add_special_tokens)
        super().__init__(body, [request for request, _ in admitted], model)
        self._named = shared.tool_choice.mode == "named"
        self._streams = [model.chat.stream(t) for _, t in admitted for _ in range(body.n)]
        self._echoes = [_echo(chat) if body.echo else "" for chat in chats]

    def usage(self) -> Json:
        usage = super().usage()
        if reasoning := sum(stream.reasoning_tokens for stream in self._streams):
            usage["completion_tokens_details"] = {"reasoning_tokens": reasoning}
        return usage

    def prompt_fields(self, result: RequestOutput) -> Json:
        fields: Json = {} if self.streamed else {"prompt_logprobs": None, "prompt_token_ids": None}
        if result.prompt_logprobs is not None:
            fields["prompt_logprobs"] = logprobs.for_prompt(result.prompt_logprobs)
        if self._body.return_token_ids and len(self.requests) == 1:
            fields["prompt_token_ids"] = result.prompt_token_ids
        return fields

    def opening(self, index: int, result: RequestOutput) -> Json:
        delta = {"role": "assistant", "content": ""}
        return {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}

    def choice(
        self, index: int, result: RequestOutput, output: CompletionOutput, first: bool
    ) -> Json | None:
        body, stream = self._body, self._streams[index]
        message = self._message(stream, output, self._echoes[index // body.n] if first else "")
        reason: str | None = output.finish_reason
        if not (message or reason or body.logprobs or body.return_token_ids):
            return None
        if reason == "stop" and stream.has_calls and not self._named:
            reason = "tool_calls"
        if not self.streamed:
            content = None if stream.has_calls else ""
            nulls = dict.fromkeys(["reasoning", "refusal"])
            message = {"role": "assistant", "content": content, **nulls, **message}
        choice: Json = {
            "index": index,
            "delta" if self.streamed else "message": message,
            "logprobs": None,
            "finish_reason": reason,
            "stop_reason": output.stop_reason,
        }
        if output.logprobs is not None:
            choice["logprobs"] = logprobs.for_chat(
                self.formatter, output.token_ids, output.logprobs, body.top_logprobs
            )
        if body.return_token_ids or not self.streamed:
            choice["token_ids"] = output.token_ids if body.return_token_ids else None
        return choice

    def _message(self, stream: ChatStream, output: CompletionOutput, echo: str) -> Json:
        reasoning, content, calls = "", echo, []
        for delta in stream.push(output):
            reasoning += delta.reasoning
            content += delta.content
            calls += delta.calls
        message: Json = {}
        if reasoning and self._body.include_reasoning:
            message["reasoning"] = reasoning
        if content:
            message["content"] = content
        if calls:
            message["tool_calls"] = [_tool_call(call, self.streamed) for call in calls]
        return message


def _echo(chat: ChatInput) -> str:
    """The last message's text, if it is the assistant's own."""
    (last,) = read_conversation(chat.messages[-1:])
    texts = (part for part in last["content"] if isinstance(part, str))
    return "\n".join(texts) if last["role"] == "assistant" else ""


def _tool_call(call: ToolCallDelta, streamed: bool) -> Json:
    place = {"index": call.index} if streamed else {}
    if call.id is None:
        return {**place, "function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {**place, "id": call.id, "type": "function", "function": function}


def _tool_choice(body: Chat) -> ToolChoice:
    try:
        for tool in body.tools:
            FunctionTool.read(tool)
    except ValueError as error:
        message = f"One of the tools is not a function as OpenAI defines it: {error}"
        raise ApiError(400, message, "tools") from None
    match body.tool_choice:
        case FunctionTool(function=function):
            return ToolChoice("named", [function.name])
        case AllowedTools(allowed_tools=subset):
            names = [each.function.name for each in subset.tools]
            return ToolChoice(subset.mode, names, body.parallel_tool_calls)
        case mode:
            return ToolChoice(mode or "auto", parallel=body.parallel_tool_calls)
