"""A response that is a list of choices, as completions and chat completions both give it."""

from __future__ import annotations

import abc
import time
from collections.abc import Iterator
from typing import Any, ClassVar

from core.engine.request import Request
from core.entrypoints.openai.logprobs import TokenFormatter
from core.entrypoints.openai.protocol import Generation, StreamOptions
from core.entrypoints.serving.options import ServerOptions
from core.entrypoints.serving.response import (
    MAX_OUTPUT_ENTRIES,
    Json,
    ResponseBuilder,
    too_much_output,
)
from core.entrypoints.serving.served_model import ServedModel
from core.outputs import CompletionOutput, RequestOutput

MAX_PROMPT_ENTRIES = 1 << 22
"""Per request: prompt tokens and prompt logprobs, summed over the choices."""
LIGHT_LOGPROBS = 2000
"""Fewer logprobs than this are formatted on the event loop, with no noticeable pause."""
NULLS = ("service_tier", "system_fingerprint", "kv_transfer_params")
"""vLLM sends these as null in a response that is not streamed, and its clients read them."""


class ChoicesBuilder(ResponseBuilder):
    """`whole` and `chunks` both go through `choice`, so the chunks join to exactly the whole."""

    kind: ClassVar[str]
    chunk_kind: ClassVar[str]

    def __init__(self, body: Generation, requests: list[Request], model: ServedModel) -> None:
        _check_size(requests, body.stream)
        super().__init__(requests, model, body.stream, body.request_id)
        as_ids = body.return_tokens_as_token_ids
        if as_ids is None:
            as_ids = model.options.return_tokens_as_token_ids
        self.formatter = TokenFormatter(model.processor.model.tokenizer, as_ids)
        self._reports_cached = model.options.enable_prompt_tokens_details
        self._n = body.n
        self._options = body.stream_options or StreamOptions()
        if isinstance(model.options, ServerOptions) and model.options.enable_force_include_usage:
            self._options.include_usage = True
        self._head = {
            "id": self.id,
            "object": self.chunk_kind if body.stream else self.kind,
            "created": int(time.time()),
            "model": body.model or model.names[0],
        }
        self._places = {request.id: place for place, request in enumerate(requests)}
        self._prompt_logprobs: dict[str, Any] = {}
        self._begun: set[int] = set()
        self._has_prompt_logprobs = requests[0].resolved.prompt_logprobs >= 0
        self._has_logprobs = self._has_prompt_logprobs or requests[0].resolved.logprobs >= 0

    @property
    def is_slow_to_format(self) -> bool:
        if not self._has_logprobs:
            return False
        count = 0
        for id, result in self.unsent.items():
            first = self._places[id] * self._n
            for output in result.outputs:
                count += sum(map(len, output.logprobs or ()))
                if self._has_prompt_logprobs and first + output.index not in self._begun:
                    count += _prompt_entries(self.requests[self._places[id]])
        return count >= LIGHT_LOGPROBS

    @abc.abstractmethod
    def choice(
        self, index: int, result: RequestOutput, output: CompletionOutput, first: bool
    ) -> Json | None:
        """Format a whole choice, or its next delta. None if the delta is empty."""

    def opening(self, index: int, result: RequestOutput) -> Json | None:
        """A delta to send before a streamed choice's first tokens."""
        return None

    def prompt_fields(self, result: RequestOutput) -> Json:
        """Fields for the top of the body, or of the first chunk."""
        return {}

    def for_client(self, request_id: str | None, salt: bytes | None) -> None:
        super().for_client(request_id, salt)
        self._head["id"] = self.id

    def add(self, outputs: list[RequestOutput]) -> None:
        for output in outputs if self._has_prompt_logprobs else ():
            if output.prompt_logprobs is not None:
                self._prompt_logprobs[output.request_id] = output.prompt_logprobs
        super().add(outputs)

    def whole(self) -> Json:
        results = [self.unsent[request.id] for request in self.requests]
        choices = [choice for result in results for choice in self._choices(result)]
        extra = self.prompt_fields(results[0]) | self.metrics()
        usage = {"prompt_tokens_details": None} | self.usage()
        return {**self._head, "choices": choices, "usage": usage, **dict.fromkeys(NULLS), **extra}

    def chunks(self) -> list[Json]:
        chunks = []
        for id, result in list(self.unsent.items()):
            is_waiting = self._has_prompt_logprobs and id not in self._prompt_logprobs
            if is_waiting and not result.finished:
                continue  # One choice computes the prompt logprobs; the others may be ahead of it.
            del self.unsent[id]
            result.prompt_logprobs = self._prompt_logprobs.get(id)
            extra = {} if self._begun else self.prompt_fields(result)
            for choice in self._choices(result):
                chunks.append({**self._head, "choices": [choice], **extra, **self._running_usage()})
                extra = {}
        return chunks

    def closing_chunks(self) -> list[Json]:
        if not self._options.include_usage:
            return []
        return [{**self._head, "choices": [], "usage": self.usage(), **self.metrics()}]

    def _choices(self, result: RequestOutput) -> Iterator[Json]:
        for output in result.outputs:
            index = self._places[result.request_id] * self._n + output.index
            first = index not in self._begun
            self._begun.add(index)
            if first and self.streamed and (opening := self.opening(index, result)):
                yield opening
            choice = self.choice(index, result, output, first)
            self.generated_tokens += len(output.token_ids)
            if choice:
                yield choice

    def _running_usage(self) -> Json:
        if not self._options.include_usage:
            return {}
        return {"usage": self.usage() if self._options.continuous_usage_stats else None}

    def usage(self) -> Json:
        usage: Json = {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.generated_tokens,
            "total_tokens": self.prompt_tokens + self.generated_tokens,
        }
        if self._reports_cached:
            details: Json = {"cached_tokens": self.cached_tokens}
            usage["prompt_tokens_details"] = details
            if images := sum(len(i.positions) for each in self.requests for i in each.images):
                details["multimodal_tokens"] = {"image": images}
        return usage


def _prompt_entries(request: Request) -> int:
    return len(request.prompt_tokens) * (1 + max(request.resolved.prompt_logprobs, 0))


def _check_size(requests: list[Request], streamed: bool) -> None:
    """Limit the response's size: `n` and logprobs let a small request ask for a huge one."""
    resolved, n = requests[0].resolved, requests[0].resolved.params.n
    if (count := n * sum(map(_prompt_entries, requests))) > MAX_PROMPT_ENTRIES:
        raise ValueError(
            f"The prompts' tokens and their logprobs, times n, come to {count:,}, above the "
            f"limit of {MAX_PROMPT_ENTRIES:,}; split the request, or ask for fewer logprobs"
        )
    if resolved.params.max_tokens and not streamed:  # Otherwise, `add` counts the actual output.
        tokens = n * sum(each.max_length - len(each.prompt_tokens) for each in requests)
        if tokens * resolved.logprobs > MAX_OUTPUT_ENTRIES:
            raise too_much_output()
