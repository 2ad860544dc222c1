"""`LLM.chat` on the chat stream: each output keeps its `text`, and gains the parsed reply."""

from __future__ import annotations

import functools
import itertools
import logging
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from core.engine.input_processor import InputProcessor, LoRARequests
from core.engine.request import Request
from core.entrypoints.chat.chat_input import ChatInput, ToolChoice
from core.entrypoints.chat.chat_model import ChatModel, Turn, params_of
from core.entrypoints.chat.stream import ChatStream
from core.entrypoints.chat.transcript import Transcript
from core.entrypoints.parsers.deltas import Delta
from core.loader import chat_template
from core.loader.tokenizer import Tokenizer
from core.outputs import ChatOutput, ChatRequestOutput, CompletionOutput, RequestOutput, ToolCall
from core.sampling_params import SamplingParams

log = logging.getLogger(__name__)

UNSTATED = ToolChoice("auto")
"""The choice of a caller who gave tools and no `tool_choice`, and may parse `text` itself."""


@dataclass
class OfflineChat:
    """As in vLLM, stop strings and constraints apply to all of `text` unless `reasoning_format` is
    named. A format that was only detected must not change what a script finds there."""

    processor: InputProcessor
    name: str
    template: str | None
    tool_format: str | None
    reasoning_format: str | None

    def __post_init__(self) -> None:
        if self.tool_format or self.reasoning_format:
            self._model.format()  # A wrong name is refused now.

    @functools.cached_property
    def _model(self) -> ChatModel:
        formats = self.tool_format, self.reasoning_format
        return ChatModel(self.processor, self.name, self.template, *formats)

    def inputs(self, messages: Any, template: str | None, given: dict[str, Any]) -> list[ChatInput]:
        """One for each conversation. `given` holds the other keywords of `LLM.chat`."""
        self.processor.check_generates()
        given = dict(given)
        choice = _tool_choice(
            given.pop("tool_choice", None), given.pop("parallel_tool_calls", None)
        )
        options = chat_template.ChatOptions(**given)
        options.tools = chat_template.tool_schemas(options.tools or ()) or None
        template = chat_template.read_template(template)
        first = messages[0] if isinstance(messages, Sequence) and messages else None
        conversations = messages if isinstance(first, list | tuple) else [messages]
        return [ChatInput(each, options, choice, template) for each in conversations]

    def admit(
        self,
        chats: list[ChatInput],
        params: list[SamplingParams],
        priority: Any,
        lora_request: LoRARequests = None,
    ) -> tuple[list[Request], Replies]:
        turns = [self._turn(chat, each) for chat, each in zip(chats, params, strict=True)]
        requests = self.processor.admit(
            [{"prompt": turn.prompt, **turn.media} for turn in turns],
            params_of(turns),
            add_special_tokens=None,
            priority=priority,
            lora_request=lora_request,
        )
        replies = Replies()
        for request, turn, asked in zip(requests, turns, params, strict=True):
            if turn.plan and self.reasoning_format:
                request.content_finder = turn.plan.content_finder
            hides = asked.skip_special_tokens and not turn.params.skip_special_tokens
            replies.choices[request.id] = [
                _Choice(self._model.stream(turn), self.processor.tokenizer if hides else None)
                for _ in range(turn.params.n)
            ]
        return requests, replies

    def _turn(self, chat: ChatInput, params: SamplingParams) -> Turn:
        calls = chat.tool_choice.among(chat.options.tools or ())[1] != "none"
        if params.structured_outputs and not (calls or self.reasoning_format):
            prompt, media = self._model.render(chat)
            return Turn(prompt, params, None, media)
        try:
            return self._model.turn(chat, params)
        except ValueError as error:
            if not (calls and chat.tool_choice is UNSTATED):
                raise
            turn = self._turn(replace(chat, tool_choice=ToolChoice("none")), params)
            _warn_once(f"Tool calls are left in `text`, and `tool_calls` stays empty. {error}")
            return turn


class Replies:
    def __init__(self) -> None:
        self.choices: dict[str, list[_Choice]] = {}

    def read(self, result: RequestOutput) -> ChatRequestOutput:
        """Call this with each of a request's results, whole or streamed, in order."""
        choices = self.choices[result.request_id]
        given = _fields_of(result)
        given["outputs"] = [choices[each.index].read(each) for each in result.outputs]
        return ChatRequestOutput(**given)


class _Choice:
    def __init__(self, stream: ChatStream, hiding: Tokenizer | None) -> None:
        """With `hiding`, special tokens were decoded only for the parser, and leave `text`."""
        self._stream, self._hiding = stream, hiding
        self._deltas: list[Delta] = []
        self._specials: deque[str] = deque()
        self._held = ""

    def read(self, output: CompletionOutput) -> ChatOutput:
        deltas = self._stream.push(output)
        self._deltas += deltas
        given = _fields_of(output)
        if self._hiding:
            given["text"] = self._without_specials(output, self._hiding)
        reasoning, content, calls = _joined(deltas)
        message = _message(*_joined(self._deltas)) if output.finished() else None
        return ChatOutput(
            **given, content=content, reasoning=reasoning, tool_calls=calls, message=message
        )

    def _without_specials(self, output: CompletionOutput, tokenizer: Tokenizer) -> str:
        specials = self._specials
        specials += (tokenizer.decode([t]) for t in output.token_ids if t in tokenizer.special_ids)
        text, kept, at = self._held + output.text, [], 0
        while specials and (found := text.find(specials[0], at)) >= 0:
            kept.append(text[at:found])
            at = found + len(specials.popleft())
        # A token's text comes later than its id if it might begin a stop string.
        self._held = text[at:] if specials and not output.finished() else ""
        return "".join(kept) + ("" if self._held else text[at:])


@functools.lru_cache(16)
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def _fields_of(output: CompletionOutput | RequestOutput) -> dict[str, Any]:
    return {field.name: getattr(output, field.name) for field in fields(output)}


def _joined(deltas: list[Delta]) -> tuple[str, str, list[ToolCall]]:
    pieces = itertools.chain.from_iterable(delta.calls for delta in deltas)
    calls = []
    for index, group in itertools.groupby(pieces, lambda piece: piece.index):
        own = list(group)
        calls.append(ToolCall(index, own[0].id, own[0].name, "".join(p.arguments for p in own)))
    return "".join(d.reasoning for d in deltas), "".join(d.content for d in deltas), calls


def _message(reasoning: str, content: str, calls: list[ToolCall]) -> dict[str, Any]:
    transcript = Transcript()
    transcript.say("assistant", [])
    transcript.think(reasoning)
    for call in calls:
        transcript.call(call.id or "", call.name or "", call.arguments)
    return transcript.messages()[0] | {"content": content}


def _tool_choice(choice: Any, parallel: bool | None) -> ToolChoice:
    if not isinstance(parallel, bool | None):
        raise ValueError(f"parallel_tool_calls must be True or False, not {parallel!r:.100}")
    match choice:
        case None if parallel is None:
            return UNSTATED
        case None | "none" | "auto" | "required":
            return ToolChoice(choice or "auto", parallel=parallel is not False)
        case {"function": {"name": str(name)}}:
            return ToolChoice("named", [name])
    raise ValueError(
        'tool_choice must be "none", "auto", "required" or '
        f'{{"type": "function", "function": {{"name": ...}}}}, not {choice!r:.100}'
    )
