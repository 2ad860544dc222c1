"""What every request to the model shares: its names, its defaults and its chat format."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from core.engine.input_processor import InputProcessor
from core.engine.pooling.processor import PoolingProcessor
from core.engine.prompt_encoder import PromptEncoder
from core.engine.request import Request
from core.entrypoints.chat import ChatInput, ChatModel, Turn, params_of
from core.entrypoints.serving.adapters import ServedAdapters
from core.entrypoints.serving.body import ForModel
from core.entrypoints.serving.errors import ApiError
from core.entrypoints.serving.options import ServiceOptions
from core.entrypoints.serving.sampled_body import SampledBody
from core.loader.chat_template import ChatOptions
from core.lora_request import LoRARequest
from core.sampling_params import SamplingParams

B = TypeVar("B", bound=ForModel)

MAX_STOPS_AND_BIASES = 1 << 14
"""Per request: stops, bad words and biases, summed over the choices. Each step checks them all."""
MAX_LISTED = 16
MAX_TOKENIZED = 1 << 21
"""Characters whose tokens are only counted. The limit is 8 * max_model_len if that is more."""


@dataclass(frozen=True)
class ServedModel:
    names: list[str]
    processor: InputProcessor
    options: ServiceOptions
    defaults: dict[str, Any]
    """Sampling defaults: the model's generation config, with the operator's overrides."""
    chat_template: str | None
    """The operator's, which replaces the model's own."""
    pooling_processor: PoolingProcessor | None
    adapters: ServedAdapters

    @functools.cached_property
    def chat(self) -> ChatModel:
        formats = self.options.tool_call_parser, self.options.reasoning_parser
        return ChatModel(self.processor, self.names[0], self.chat_template, *formats)

    def pooling(self) -> PoolingProcessor:
        """Raises if the model generates text."""
        if self.pooling_processor is None:
            raise ValueError(
                "This model generates text; use /v1/chat/completions or /v1/completions. To embed, "
                "score or classify, serve a model made for that, or this one with --runner pooling"
            )
        return self.pooling_processor

    def read(self, kind: type[B], value: Any) -> B:
        if issubclass(kind, SampledBody):
            self.processor.check_generates()
        body = kind.read(value)
        self.adapter(body.model)
        return body

    def adapter(self, name: str | None) -> LoRARequest | None:
        """The adapter that a request's `model` names, or None for the base model."""
        if not name or name in self.names:
            return None
        if adapter := (adapters := self.adapters.by_name).get(name):
            return adapter
        known = ", ".join([*self.names, *itertools.islice(adapters, MAX_LISTED)])
        raise ApiError(404, f"The model {name!r:.200} is not here; use {known}", "model")

    def params(self, given: dict[str, Any], prompts: int = 1) -> SamplingParams:
        bias = (self.defaults.get("logit_bias") or {}) | (given.get("logit_bias") or {})
        given = given | {"logit_bias": bias or None}
        params = SamplingParams(**given)
        limit = self.processor.model.output_limit
        if limit and (params.max_tokens or math.inf) > limit:
            if params.min_tokens > limit:
                message = f"min_tokens is above this server's limit of {limit} new tokens"
                raise ApiError(400, message, "min_tokens")
            params.max_tokens = limit
        _check_stops_and_biases(params, params.n * prompts)
        return params

    def chat_options(
        self, effort: str | None, variables: dict[str, Any], **others: Any
    ) -> ChatOptions:
        """`variables` are for the template, and override the operator's and those of `effort`."""
        implied = (
            {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
        )
        return ChatOptions(
            chat_template_content_format=self.options.chat_template_content_format,
            chat_template_kwargs=self.options.default_chat_template_kwargs | implied | variables,
            **others,
        )

    def admit_chats(
        self,
        chats: Sequence[ChatInput],
        body: SampledBody,
        max_tokens: int | None,
        add_special_tokens: bool | None = None,
    ) -> list[tuple[Request, Turn]]:
        """Without `max_tokens`, a reply may fill the context."""
        given = self.defaults | body.sampling()
        given["max_tokens"] = max_tokens or self.defaults.get("max_tokens")
        params = self.params(given, len(chats))
        turns = [self.chat.turn(chat, params) for chat in chats]
        requests = self.processor.admit(
            [body.prompt_for(turn.prompt) | turn.media for turn in turns],
            params_of(turns),
            add_special_tokens=add_special_tokens,
            priority=body.priority,
            lora_request=self.adapter(body.model),
        )
        for request, turn in zip(requests, turns, strict=True):
            request.content_finder = turn.plan.content_finder if turn.plan else None
        return list(zip(requests, turns, strict=True))

    def encode_chat(self, chat: ChatInput, add_special_tokens: bool | None = None) -> list[int]:
        return self.chat.tokens(chat, lambda text: self.encode(text, add_special_tokens))

    def encode(self, text: str, add_special_tokens: bool | None = None) -> list[int]:
        """The tokens of a text, which need not fit the context."""
        if len(text) > (limit := max(MAX_TOKENIZED, 8 * self.processor.max_model_len)):
            raise ApiError(400, f"The text is over the limit of {limit:,} characters; split it")
        return PromptEncoder(self.processor.tokenizer, add_special_tokens).encode(text)


def _check_stops_and_biases(params: SamplingParams, choices: int) -> None:
    phrases = sum(1 + len(phrase) // 32 for phrase in (*params.stop, *params.bad_words))
    each = phrases + len(params.stop_token_ids) + len(params.logit_bias or ())
    if (total := choices * each) > MAX_STOPS_AND_BIASES:
        raise ValueError(
            f"stop, stop_token_ids, bad_words and logit_bias, times the choices, come to "
            f"{total:,} entries, above the limit of {MAX_STOPS_AND_BIASES:,}; split the request"
        )
