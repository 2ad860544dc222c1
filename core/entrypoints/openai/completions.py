"""/v1/completions"""

from __future__ import annotations

from typing import Any

from core.engine.input_processor import Admission
from core.engine.request import Request
from core.entrypoints.openai import logprobs
from core.entrypoints.openai.errors import Refusal
from core.entrypoints.openai.protocol import Completion
from core.entrypoints.openai.response import Answer, Defaults, Json, Style
from core.outputs import CompletionOutput, RequestOutput, TokenLogprobs

MAX_TOKENS = 16


class CompletionAnswer(Answer):
    prefix = "cmpl"
    kind = chunk_kind = "text_completion"

    def __init__(
        self, asked: Completion, admission: Admission, defaults: Defaults, style: Style
    ) -> None:
        if asked.max_tokens == 0 and not asked.echo:
            raise Refusal(400, "max_tokens=0 needs echo=true; else ask for 1 or more", "max_tokens")
        given: Json = defaults.sampling | asked.sampling() | {"logprobs": asked.logprobs}
        self._shows_prompt_logprobs = "prompt_logprobs" in given
        if asked.echo and asked.logprobs is not None:
            given["prompt_logprobs"] = _most(asked.logprobs, given.get("prompt_logprobs"))
        if asked.max_tokens is None:
            given["max_tokens"] = min(defaults.sampling.get("max_tokens", MAX_TOKENS), MAX_TOKENS)
        else:  # An engine always chooses a token; `choice` drops the one that is not wanted.
            given["max_tokens"] = asked.max_tokens or 1
        prompts = [asked.prompt_for(prompt) for prompt in asked.prompts()]
        params = defaults.params(given, len(prompts))
        requests = admission.admit(
            prompts, [params] * len(prompts), add_special_tokens=asked.add_special_tokens
        )
        super().__init__(asked, requests, style)
        self._asked = asked
        self._skip_special = params.skip_special_tokens
        self._offsets: dict[int, logprobs.Offsets] = {}
        self._echoes = {each.id: _echo(each, admission) for each in requests if asked.echo}

    def choice(
        self, index: int, result: RequestOutput, output: CompletionOutput, first: bool
    ) -> Json | None:
        asked = self._asked
        if asked.max_tokens == 0:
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
        if asked.return_token_ids:
            choice["token_ids"] = output.token_ids
            choice["prompt_token_ids"] = result.prompt_token_ids if first else None
        elif not (first or output.text or output.logprobs or output.finish_reason):
            return None
        return choice

    def _logprobs(
        self, index: int, result: RequestOutput, output: CompletionOutput, echo: str | None
    ) -> Json | None:
        if self._asked.logprobs is None:
            return None
        spelling = self.style.spelling
        if index not in self._offsets:
            self._offsets[index] = logprobs.Offsets(spelling, self._skip_special)
        tokens, offsets = output.token_ids, []
        positions: list[TokenLogprobs | None] = [*(output.logprobs or ())]
        if echo is not None:
            tokens = result.prompt_token_ids + tokens
            positions = (result.prompt_logprobs or []) + positions
            offsets = self._offsets[index].of_prompt(result.prompt_token_ids, echo)
        offsets += self._offsets[index].of_output(output.token_ids)
        return logprobs.for_completion(spelling, tokens, positions, offsets, self._asked.logprobs)


def _echo(request: Request, admission: Admission) -> str:
    if request.prompt is not None and not request.rules.params.truncate_prompt_tokens:
        return request.prompt
    tokenizer = admission.model.tokenizer
    return tokenizer.decode(request.prompt_tokens) if tokenizer else ""


def _most(count: int, other: Any) -> Any:
    """The larger of two numbers of logprobs, where -1 is all. What is no number stays as it is."""
    if other is None or (isinstance(other, int) and other >= 0 and not 0 <= count <= other):
        return count
    return other
