"""What the pooling routes share: admitting many inputs, and writing a result for each."""

from __future__ import annotations

import abc
import time
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from pydantic_core import to_json

from core.engine.pooling.processor import Pair
from core.engine.pooling.request import PooledOutput
from core.engine.prompts import read_salt
from core.engine.request import Request
from core.entrypoints.openai.pooling.inputs import check_characters
from core.entrypoints.openai.pooling.protocol import PooledBody
from core.entrypoints.serving.response import Json, ResponseBuilder
from core.entrypoints.serving.served_model import ServedModel
from core.models.pooler import Floats
from core.outputs import RequestOutput

MAX_TOKENS = 1 << 22
MAX_VALUES = 1 << 24
"""Per request: the numbers in all its results."""
MAX_QUEUED = 256
"""The most that a request counts towards the queue's limit. Its inputs reach the engine in parts,
and one large request must not shut out all others."""
WINDOW = 256
"""Inputs that are tokenised together."""
QUICK_VALUES, QUICK_INPUTS = 1 << 13, 64
"""A response of up to this size takes less time to write than to hand to a thread."""


class PooledBuilder(ResponseBuilder):
    """A response that lists an entry for each result."""

    key: ClassVar[str] = "data"
    """The field that holds the entries."""

    def __init__(self, model: ServedModel, body: PooledBody, prompts: Sequence[Any]) -> None:
        requests, self._values = _admit(model, body, prompts)
        super().__init__(requests, model, False, body.request_id)
        self.choices = min(self.choices, MAX_QUEUED)
        self._name = body.model or model.names[0]
        self._has_details = model.options.enable_prompt_tokens_details
        self._results: dict[str, Floats] = {}

    @property
    def is_slow_to_format(self) -> bool:
        return self._values > QUICK_VALUES or len(self.requests) > QUICK_INPUTS

    def add(self, outputs: list[RequestOutput]) -> None:
        for output in outputs:
            assert isinstance(output, PooledOutput)
            self._results[output.request_id] = output.data
            self._latest[output.request_id] = output

    @abc.abstractmethod
    def entries(self, results: list[Floats]) -> Iterator[Json]:
        """`results` are in the order of the prompts."""

    def whole(self) -> Json:
        return self._head() | {self.key: list(self._entries())}

    def encoded(self) -> bytes:
        """An entry at a time: one call for them all would hold the GIL, and so the event loop."""
        pieces = [to_json(self._head() | {self.key: []}).removesuffix(b"]}")]
        for entry in self._entries():
            pieces += to_json(entry), b","
        pieces[-1] = b"]}"
        return b"".join(pieces)

    def _entries(self) -> Iterator[Json]:
        return self.entries([self._results[request.id] for request in self.requests])

    def _head(self) -> Json:
        usage: Json = {"prompt_tokens": self.prompt_tokens, "total_tokens": self.prompt_tokens}
        if self._has_details:
            usage["prompt_tokens_details"] = {"cached_tokens": self.cached_tokens}
        head = {"id": self.id, "object": "list", "created": int(time.time()), "model": self._name}
        return head | {"usage": usage} | self.metrics()


def _admit(
    model: ServedModel, body: PooledBody, prompts: Sequence[Any]
) -> tuple[list[Request], int]:
    """Also returns how many numbers the results will have."""
    processor, params, options = model.pooling(), body.params(), body.tokenization()
    processor.check(params)
    paired = sum(sum(map(len, each)) for each in prompts if isinstance(each, Pair))
    check_characters(paired + len(prompts) * len(body.instruction or ""))
    pooler = processor.pooler
    (priority,) = model.processor.priorities(body.priority, 1)
    salt = read_salt({"cache_salt": body.cache_salt})
    width = params.dimensions or pooler.dimensions or pooler.width
    requests: list[Request] = []
    tokens = values = 0
    for start in range(0, len(prompts), WINDOW):
        window = prompts[start : start + WINDOW]
        numbers = range(start, start + len(window)) if len(prompts) > 1 else None
        for given in processor.tokenize(window, options, model.chat_template, numbers):
            request = processor.request(given, params, priority)
            request.salt = salt
            requests.append(request)
            tokens += len(request.prompt_tokens)
        values = width * (len(requests) if pooler.modes else tokens)
        _check_limit("inputs have", tokens, "tokens", MAX_TOKENS)
        _check_limit("results would have", values, "numbers", MAX_VALUES)
    return requests, values


def _check_limit(subject: str, count: int, unit: str, limit: int) -> None:
    if count > limit:
        raise ValueError(
            f"The {subject} more than the limit of {limit:,} {unit} in all; split the request"
        )
