"""/v1/completions: from a request body to engine requests, and from outputs to choices."""

from __future__ import annotations

import functools
from collections import defaultdict
from typing import Any

from core.engine.input_processor import InputProcessor
from core.engine.request import Request
from core.entrypoints.openai import logprobs
from core.entrypoints.openai.choices import ChoicesBuilder
from core.entrypoints.openai.protocol import Completion
from core.entrypoints.serving.errors import ApiError
from core.entrypoints.serving.response import Json
from core.entrypoints.serving.served_model import ServedModel
from core.outputs import CompletionOutput, RequestOutput, TokenLogprobs

MAX_TOKENS = 16


class CompletionResponseBuilder(ChoicesBuilder):
    prefix = "cmpl-"
    kind = chunk_kind = "text_completion"

    def __init__(self, model: ServedModel, value: Any) -> None:
        body = model.read(Completion, value)
        if body.max_tokens == 0 and not body.echo:
            message = "max_tokens=0 needs echo=true; else ask for 1 or more"
            raise ApiError(400, message, "max_tokens")
        given: Json = model.defaults | body.sampling() | {"logprobs": body.logprobs}
        self._shows_prompt_logprobs = "prompt_logprobs" in given
        if body.echo and body.logprobs is not None:
            given["prompt_logprobs"] = _larger_count(body.logprobs, given.get("prompt_logprobs"))
        if body.max_tokens is None:
            given["max_tokens"] = min(model.defaults.get("max_tokens", MAX_TOKENS), MAX_TOKENS)
        else:  # The engine always samples a token; for max_tokens=0, `choice` drops it.
            given["max_tokens"] = body.max_tokens or 1
        prompts = [body.prompt_for(prompt) for prompt in body.prompts()]
        params = model.params(given, len(prompts))
        requests = model.processor.admit(
            prompts,
            [params] * len(prompts),
            add_special_tokens=body.add_special_tokens,
            priority=body.priority,
            lora_request=model.adapter(body.model),
        )
        super().__init__(body, requests, model)
        self._body = body
        offsets = functools.partial(logprobs.Offsets, self.formatter, params.skip_special_tokens)
        self._offsets: dict[int, logprobs.Offsets] = defaultdict(offsets)
        self._echoes = {each.id: _echo(each, model.processor) for each in requests if body.echo}

    def choice(
        self, index: int, result: RequestOutput, output: CompletionOutput, first: bool
    ) -> Json | None:
        body = self._body
        if body.max_tokens == 0:
            output.text, output.token_ids, output.logprobs = "", [], []
            output.finish_reason, output.stop_reason = "length", None
        echo = self._echoes.get(result.request_id) if first else None
        choice = {
            "index": index,
            "text": (echo or "") + output.text,
            "logprobs": self._logprobs(index, result, output, echo),
            "finish_reason": output.finish_reason,
            "stop_reason": output.stop_reason,
        }
        if not self.streamed:
            choice |= dict.fromkeys(["prompt_logprobs", "token_ids", "prompt_token_ids"])
        if first and self._shows_prompt_logprobs:
            choice["prompt_logprobs"] = logprobs.for_prompt(result.prompt_logprobs)
        if body.return_token_ids:
            choice["token_ids"] = output.token_ids
            choice["prompt_token_ids"] = result.prompt_token_ids if first else None
        elif not (first or output.text or output.logprobs or output.finish_reason):
            return None
        return choice

    def _logprobs(
        self, index: int, result: RequestOutput, output: CompletionOutput, echo: str | None
    ) -> Json | None:
        if (count := self._body.logprobs) is None:
            return None
        tokens, offsets = output.token_ids, []
        positions: list[TokenLogprobs | None] = [*(output.logprobs or ())]
        if echo is not None:
            tokens = result.prompt_token_ids + tokens
            positions = (result.prompt_logprobs or []) + positions
            offsets = self._offsets[index].of_prompt(result.prompt_token_ids, echo)
        offsets += self._offsets[index].of_output(output.token_ids)
        return logprobs.for_completion(self.formatter, tokens, positions, offsets, count)


def _echo(request: Request, processor: InputProcessor) -> str:
    if request.prompt is not None and not request.resolved.params.truncate_prompt_tokens:
        return request.prompt
    tokenizer = processor.model.tokenizer
    return tokenizer.decode(request.prompt_tokens) if tokenizer else ""


def _larger_count(count: int, other: Any) -> Any:
    """The larger of two logprob counts, where -1 is all. An invalid `other` is passed through."""
    if other is None or (isinstance(other, int) and other >= 0 and not 0 <= count <= other):
        return count
    return other
