"""Turns a conversation into a prompt, and into the constraint and the parser for its reply."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from core.engine.input_processor import InputProcessor
from core.engine.prompt_encoder import PromptEncoder
from core.entrypoints.chat.chat_input import ChatInput
from core.entrypoints.chat.stream import ChatStream
from core.entrypoints.parsers import ReplyFormat
from core.entrypoints.parsers.plan import ReplyPlan
from core.loader import chat_template
from core.loader.chat_messages import images_of, read_conversation
from core.sampling_params import SamplingParams

if TYPE_CHECKING:
    from core.loader.images import Intake

INSTRUCTING = "system", "developer"


@dataclass(frozen=True)
class Turn:
    """A conversation that is ready for `InputProcessor.admit`."""

    prompt: str
    params: SamplingParams
    plan: ReplyPlan | None
    """None leaves the reply unparsed: all of it is content."""
    media: dict[str, Any] = field(default_factory=dict)
    """The keys that the prompt needs for its images, if it has any."""


class _TooLong(Exception):
    pass


class ChatModel:
    """A model's side of a chat. Threads may share one."""

    def __init__(
        self,
        processor: InputProcessor,
        name: str,
        template: str | None,
        tool_format: str | None,
        reasoning_format: str | None,
    ) -> None:
        """A `template` replaces the model's own. A format that is None is detected."""
        self._processor = processor
        self._tokenizer = tokenizer = processor.tokenizer
        self._template = template
        self._token_bytes = functools.cache(tokenizer.token_bytes)

        @functools.lru_cache(8)
        def format_of(template: str | None) -> ReplyFormat:
            return ReplyFormat(tokenizer, tool_format, reasoning_format, template, name)

        self._format_of = format_of

    def format(self, template: str | None = None) -> ReplyFormat:
        return self._format_of(template or self._template)

    def render(self, chat: ChatInput) -> tuple[str, dict[str, Any]]:
        """A `Turn`'s prompt and media."""
        template, writer = chat.template or self._template, self.format(chat.template).write_calls
        messages, options = read_conversation(chat.messages), chat.options
        media, placeholders = {}, None
        if images := images_of(messages):
            processor = self._processor.images
            processor.check_count(len(images))
            placeholders = processor.placeholders
            media["multi_modal_data"] = {"image": images}
            media["mm_processor_kwargs"] = options.mm_processor_kwargs
            # A processor's template seldom knows of tools, so vLLM too leaves it out for them.
            if not (template or (options.tools and self._tokenizer.chat_template)):
                template = processor.chat_template or None
        text = chat_template.render_messages(
            self._tokenizer, messages, template, options, writer, placeholders
        )
        return text, media

    def tokens(
        self, chat: ChatInput, encode: Callable[[str], list[int]], intake: Intake | None = None
    ) -> list[int]:
        """The prompt's tokens, with those of its images. They need not fit the context."""
        text, media = self.render(chat)
        if not media:
            return encode(text)
        processor, images = self._processor.images, media["multi_modal_data"]["image"]
        options, intake = chat.options.mm_processor_kwargs, intake or processor.intake(False)
        return processor.expand(text, images, options, encode, intake=intake)[0]

    def turn(self, chat: ChatInput, params: SamplingParams) -> Turn:
        (prompt, media), choice = self.render(chat), chat.tool_choice
        tools, mode = choice.among(chat.options.tools or ())
        structured = params.structured_outputs
        plan = self.format(chat.template).plan(
            prompt, tools, mode, choice.parallel, structured, chat.is_continued
        )
        changes: dict[str, Any] = {}
        if plan.structured_outputs is not structured:
            changes["structured_outputs"] = plan.structured_outputs
        if plan.needs_special_tokens:
            changes["skip_special_tokens"] = False
        if plan.stop_token_ids:
            changes["stop_token_ids"] = [*params.stop_token_ids, *plan.stop_token_ids]
        return Turn(prompt, params.model_copy(update=changes), plan, media)

    def stream(self, turn: Turn) -> ChatStream:
        return ChatStream(turn.plan, self._token_bytes)

    def shortened(self, chat: ChatInput, limit: int) -> ChatInput:
        """Drop as few of the oldest turns as bring the prompt within `limit` tokens.

        The last turn, which for an agent is its whole task, then loses its oldest calls.
        Instructions, the last question and the last calls stay, so the result may be too long.
        """
        messages, encoder = chat.messages, PromptEncoder(self._tokenizer, None)
        roles = [each["role"] for each in messages]
        starts = [0, *(at for at, role in enumerate(roles) if at and role == "user")]
        question = starts[-1]
        later = range(question + 1, len(roles))
        starts += [at for at in later if roles[at - 1 : at + 1] == ["tool", "assistant"]]

        def stays(at: int) -> bool:
            return roles[at] in INSTRUCTING or (at == question and roles[at] == "user")

        def since(start: int) -> ChatInput:
            kept = [messages[at] for at in range(start) if stays(at)]
            return replace(chat, messages=[*kept, *messages[start:]])

        # With one intake for all the trials, each image is fetched and decoded once.
        intake = None if self._processor.images_refusal else self._processor.images.intake(False)

        def encode(text: str) -> list[int]:
            if encoder.exceeds(text, limit):
                raise _TooLong
            return encoder.encode(text)

        def fits(start: int) -> bool:
            try:
                return len(self.tokens(since(start), encode, intake)) <= limit
            except _TooLong:
                return False

        if fits(0):
            return chat
        return since(starts[bisect.bisect_left(starts, True, hi=len(starts) - 1, key=fits)])


def params_of(turns: Sequence[Turn]) -> list[SamplingParams]:
    """Neighbours with equal params get one object, so that their grammar is compiled once."""
    params = (turn.params for turn in turns)
    return list(itertools.accumulate(params, lambda old, new: old if old == new else new))
