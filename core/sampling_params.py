"""The inputs of a request: its prompt and its sampling parameters."""

from __future__ import annotations

import enum
import functools
import logging
import math
import warnings
from typing import Annotated, Any, ClassVar, Literal, TypedDict

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from core.utils.validation import Arguments, FailFastDict

__all__ = ["BeamSearchParams", "RequestOutputKind", "SamplingParams", "StructuredOutputsParams"]

log = logging.getLogger(__name__)

MIN_TEMPERATURE = 0.01
MAX_BIAS = 1e30

Phrase = Annotated[str, Field(min_length=1, max_length=4096)]
Phrases = Annotated[list[Phrase], Field(max_length=4096, fail_fast=True)]
TokenIds = Annotated[list[int], Field(fail_fast=True)]
Biases = Annotated[dict[int, Annotated[float, Field(allow_inf_nan=True)]], FailFastDict]


class _Extras(TypedDict, total=False):
    cache_salt: str
    """Only prompts with the same salt share the KV cache of a prefix."""
    multi_modal_data: dict[str, Any]
    """`{"image": ...}`, with one image or a list of them."""
    mm_processor_kwargs: dict[str, Any]


class TextPrompt(_Extras):
    prompt: str


class TokensPrompt(_Extras):
    prompt_token_ids: list[int]


Prompt = str | TextPrompt | TokensPrompt | list[int]


class RequestOutputKind(enum.Enum):
    """What `AsyncLLM.generate` yields: the output so far, each delta, or only the final output."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


with warnings.catch_warnings():
    # vLLM's field `json` shadows a deprecated method of pydantic's `BaseModel`.
    warnings.filterwarnings("ignore", 'Field name "json"')

    class StructuredOutputsParams(Arguments):
        """A constraint on the output. `docs/structured-output.md` describes each field."""

        model_config = ConfigDict(revalidate_instances="always")
        label: ClassVar[str] = "StructuredOutputsParams"
        unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {"structural_tag": ()}

        json: dict[str, Any] | str | None = None  # type: ignore[assignment]
        regex: str | None = None
        choice: Annotated[list[str], Field(min_length=1, fail_fast=True)] | None = None
        grammar: str | None = None
        json_object: bool = False

        disable_any_whitespace: bool = False
        disable_additional_properties: bool = False
        whitespace_pattern: str | None = None

        @field_validator("json", mode="before")
        @classmethod
        def _schema_of_a_class(cls, value: Any) -> Any:
            if isinstance(value, type) and issubclass(value, BaseModel):
                return value.model_json_schema()
            if not isinstance(value, dict | str):
                raise ValueError("pass a JSON schema as a dict or as text, or a pydantic class")
            return value

        @model_validator(mode="after")
        def _one_constraint(self) -> StructuredOutputsParams:
            kinds = ["json", "regex", "choice", "grammar", "json_object"]
            given = [name for name in kinds if getattr(self, name) not in (None, False)]
            if len(given) != 1:
                raise ValueError(
                    f"give exactly one of {', '.join(kinds)}, not {' and '.join(given) or 'none'}"
                )
            if self.disable_any_whitespace and self.whitespace_pattern is not None:
                raise ValueError("give disable_any_whitespace or whitespace_pattern, not both")
            return self


@functools.cache
def _note_stream_interval() -> None:
    """Once, since a program may make parameters for each request."""
    log.warning("These options have no effect in core: stream_interval")


class SamplingParams(Arguments):
    """How to choose tokens and when to stop. `docs/python-api.md` describes each field.

    Fields may be assigned in any order: they are validated together when a request is made.
    """

    label: ClassVar[str] = "SamplingParams"
    nullable: ClassVar[frozenset[str]] = frozenset({"max_tokens"})
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {
        "spaces_between_special_tokens": (True, False),  # It has no effect on a fast tokenizer.
        "skip_clone": (True, False),  # A request always has a copy.
        "extra_args": ({},),
        "routed_experts_prompt_start": (0,),
        **dict.fromkeys(["flat_logprobs", "skip_reading_prefix_cache", "watermarking"], (False,)),
        **dict.fromkeys(["logprob_token_ids", "prompt_logprob_token_ids"], ()),
        **dict.fromkeys(["prompt_logprob_start", "repetition_detection"], ()),
        **dict.fromkeys(["thinking_token_budget", "trace_decode_token_ids"], ()),
    }

    n: int = Field(default=1, ge=1, le=16384)
    temperature: float = Field(default=1.0, ge=0, le=2)
    top_p: float = Field(default=1.0, gt=0, le=1)
    top_k: int = Field(default=0, ge=-1)
    min_p: float = Field(default=0.0, ge=0, le=1)
    seed: int | None = Field(default=None, ge=-(1 << 63), lt=1 << 64)
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    repetition_penalty: float = Field(default=1.0, ge=1e-6, le=1e6)
    logit_bias: Biases | None = None
    allowed_token_ids: TokenIds | None = Field(default=None, min_length=1, max_length=1 << 19)
    bad_words: Phrases = Field(default=[])
    structured_outputs: StructuredOutputsParams | None = None

    max_tokens: int | None = Field(default=16, ge=1)
    min_tokens: int = Field(default=0, ge=0)
    stop: Phrases = Field(default=[])
    stop_token_ids: TokenIds = Field(default=[])
    ignore_eos: bool = False
    truncate_prompt_tokens: int | None = Field(default=None, ge=-1)
    truncation_side: Literal["left", "right"] = "left"

    logprobs: int | None = Field(default=None, ge=-1)
    prompt_logprobs: int | None = Field(default=None, ge=-1)
    detokenize: bool = True
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE

    @classmethod
    def _translate(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        if arguments.pop("stream_interval", None) is not None:
            _note_stream_interval()
        return arguments

    def clone(self) -> SamplingParams:
        return self.model_copy(deep=True)

    @field_validator("stop", "bad_words", "stop_token_ids", mode="before")
    @classmethod
    def _as_list(cls, value: Any) -> Any:
        return [] if value is None else [value] if isinstance(value, str) else value

    @field_validator("temperature")
    @classmethod
    def _clamp_temperature(cls, value: float) -> float:
        return max(value, MIN_TEMPERATURE) if value else 0.0

    @field_validator("seed")
    @classmethod
    def _minus_one_is_none(cls, value: int | None) -> int | None:
        return None if value == -1 else value

    @field_validator("truncate_prompt_tokens")
    @classmethod
    def _nonzero_truncation(cls, value: int | None) -> int | None:
        if value == 0:
            raise ValueError("keep at least 1 token, or pass -1 for as many as fit")
        return value

    @field_validator("logit_bias")
    @classmethod
    def _usable_bias(cls, bias: dict[int, float] | None) -> dict[int, float] | None:
        if bias and not all(abs(v) <= MAX_BIAS or v == -math.inf for v in bias.values()):
            raise ValueError(f"each bias must lie within ±{MAX_BIAS:g}, or be -inf")
        return bias

    @model_validator(mode="after")
    def _consistent(self) -> SamplingParams:
        if self.n > 1 and self.temperature == 0:
            raise ValueError(f"n={self.n} needs a temperature above 0: greedy samples are alike")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValueError(
                f"min_tokens={self.min_tokens} is above max_tokens={self.max_tokens}; "
                "raise max_tokens"
            )
        if self.stop and not self.detokenize:
            raise ValueError("stop strings need detokenize=True; or use stop_token_ids")
        return self


class BeamSearchParams(Arguments):
    """How `LLM.beam_search` searches. `docs/from-vllm.md` describes each field."""

    label: ClassVar[str] = "BeamSearchParams"
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {
        "include_stop_str_in_output": (True, False),  # As in vLLM, a beam always keeps its EOS.
        "structured_outputs": (),
        "watermarking": (False,),
    }

    beam_width: int = Field(ge=1, le=1024)
    max_tokens: int = Field(ge=1)
    ignore_eos: bool = False
    temperature: float = Field(default=0.0, ge=0, le=2)
    length_penalty: float = Field(default=1.0, ge=-32, le=32)
    skip_special_tokens: bool = True
    allowed_token_ids: TokenIds | None = Field(default=None, min_length=1, max_length=1 << 19)

    def __init__(
        self, beam_width: int | None = None, max_tokens: int | None = None, **others: Any
    ) -> None:
        super().__init__(**{"beam_width": beam_width, "max_tokens": max_tokens, **others})
