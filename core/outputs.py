"""What a request returns."""

from __future__ import annotations

import time
from array import array
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

T = TypeVar("T")

FinishReason = Literal["stop", "length", "abort", "error"]


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int
    """1 for the likeliest token; among equals, the lower id ranks first."""
    decoded_token: str | None


TokenLogprobs = dict[int, Logprob]
"""The logprobs at one position, by token id: the chosen token first, then the top ones."""


@dataclass(slots=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[TokenLogprobs] | None
    finish_reason: FinishReason | None
    stop_reason: int | str | None

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(slots=True)
class ToolCall:
    """In a stream it is a piece of a call, and only the first piece has `id` and `name`."""

    index: int
    id: str | None
    name: str | None
    arguments: str
    """JSON text."""


@dataclass(slots=True)
class ChatOutput(CompletionOutput):
    """A choice of `LLM.chat`. `text` is what the model wrote, and the other fields divide it up."""

    content: str
    reasoning: str
    tool_calls: list[ToolCall]
    message: dict[str, Any] | None
    """The whole reply, to append to the conversation. In a stream only the last piece has it."""


@dataclass(slots=True)
class RequestMetrics:
    """A request's timestamps, from `time.time()`."""

    arrival_time: float
    first_scheduled_time: float | None = None
    first_token_time: float | None = None
    finished_time: float | None = None
    num_generation_tokens: int = 0

    # vLLM's names for the same moments, on the clock of `time.monotonic()`, and 0 until they come.
    queued_ts = property(lambda self: _monotonic(self.arrival_time))
    scheduled_ts = property(lambda self: _monotonic(self.first_scheduled_time))
    first_token_ts = property(lambda self: _monotonic(self.first_token_time))
    last_token_ts = property(lambda self: _monotonic(self.finished_time))


_MONOTONIC_ZERO = time.time() - time.monotonic()


def _monotonic(moment: float | None) -> float:
    return 0.0 if moment is None else moment - _MONOTONIC_ZERO


@dataclass(slots=True)
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[TokenLogprobs | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int
    metrics: RequestMetrics


@dataclass(slots=True)
class ChatRequestOutput(RequestOutput):
    outputs: list[ChatOutput]  # type: ignore[assignment]


class _Vector:
    """Holds float32 values, which as a list would take eight times the memory."""

    __slots__ = ("_values",)

    def __init__(self, values: NDArray[np.float32]) -> None:
        self._values = values

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self._list() == other._list()

    def _list(self) -> list[float]:
        values: list[float] = self._values.tolist()
        return values


class EmbeddingOutput(_Vector):
    __slots__ = ()

    @property
    def embedding(self) -> list[float]:
        """A new list each time."""
        return self._list()

    @property
    def hidden_size(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"EmbeddingOutput(hidden_size={self.hidden_size})"


class ClassificationOutput(_Vector):
    __slots__ = ()

    @property
    def probs(self) -> list[float]:
        return self._list()

    @property
    def num_classes(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"ClassificationOutput(num_classes={self.num_classes})"


@dataclass(slots=True)
class ScoringOutput:
    score: float


@dataclass(slots=True, eq=False)
class PoolingOutput:
    data: Any
    """A torch tensor: a vector, or for the tasks on tokens a matrix with a row for each."""


@dataclass(slots=True)
class PoolingRequestOutput(Generic[T]):
    request_id: str
    outputs: T
    _tokens: array[int] = field(repr=False)
    num_cached_tokens: int
    finished: bool = True

    @property
    def prompt_token_ids(self) -> list[int]:
        return self._tokens.tolist()


class EmbeddingRequestOutput(PoolingRequestOutput[EmbeddingOutput]):
    __slots__ = ()


class ClassificationRequestOutput(PoolingRequestOutput[ClassificationOutput]):
    __slots__ = ()


class ScoringRequestOutput(PoolingRequestOutput[ScoringOutput]):
    __slots__ = ()
