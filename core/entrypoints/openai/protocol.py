"""The bodies of completions, chat completions and tokenising. `fields.py` lists what they lack."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import (
    AliasChoices,
    Field,
    field_validator,
    model_validator,
)
from pydantic_core import to_json

from core.entrypoints.openai import fields
from core.entrypoints.serving.body import MAX_BODY_BYTES, Body, ForModel
from core.entrypoints.serving.errors import ApiError
from core.entrypoints.serving.fields import each
from core.entrypoints.serving.sampled_body import (
    MAX_MESSAGES,
    SAMPLING_FIELDS,
    SampledBody,
    one_constraint,
)
from core.sampling_params import TokenIds

MAX_N = 128
MAX_CHOICES = 2048
"""Per request: its prompts times `n`."""

GUIDED = {"guided_json": "json", "guided_choice": "choice"}
"""Old vLLM's names for fields of `structured_outputs`, which some current clients still send."""

MAX_TOKENS = AliasChoices("max_completion_tokens", "max_tokens")


class StreamOptions(Body):
    harmless = frozenset({"include_obfuscation"})

    include_usage: bool = False
    continuous_usage_stats: bool = False


class SchemaHolder(Body):
    @model_validator(mode="before")
    @classmethod
    def _no_stray_schema(cls, given: Any) -> Any:
        for name, value in given.items() if isinstance(given, dict) else ():
            if isinstance(value, dict) and name not in cls.names():
                raise ApiError(400, f'{name!r:.100} is not read; put a schema under "schema"')
        return given


class JsonSchema(SchemaHolder):
    harmless = frozenset({"name", "description", "strict"})
    unsupported = each("type properties $ref anyOf oneOf allOf enum", use='it in "schema"')

    definition: dict[str, Any] | None = Field(default=None, alias="schema")


class ResponseFormat(SchemaHolder):
    harmless = JsonSchema.harmless
    unsupported = each("grammar regex value", use="structured_outputs")

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    definition: dict[str, Any] | None = Field(default=None, alias="schema")
    """llama.cpp's clients put the schema here, and not in `json_schema`."""

    def structured_outputs(self) -> dict[str, Any] | None:
        nested = self.json_schema.definition if self.json_schema else None
        schemas = [one for one in (nested, self.definition) if one is not None]
        if len(schemas) > (self.type != "text"):
            message = 'A response_format takes one schema, with the type "json_schema"'
            raise ApiError(400, message, "response_format")
        if self.type == "json_schema" and not (schemas or self.json_schema):
            raise ValueError('A response_format of type "json_schema" needs a json_schema')
        if self.type == "text":
            return None
        return {"json": schemas[0]} if schemas else {"json_object": True}


class Generation(SampledBody):
    """What completions and chat share. `SamplingParams` validates the sampling fields."""

    also_takes = frozenset({*SAMPLING_FIELDS, *GUIDED, "best_of", "max_completion_tokens"})
    harmless = fields.HARMLESS_IN_GENERATION

    n: int = Field(default=1, ge=1, le=MAX_N)
    do_sample: bool | None = None
    response_format: ResponseFormat | None = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool | None = None

    @model_validator(mode="after")
    def _options_need_stream(self) -> Generation:
        if self.stream_options and not self.stream:
            raise ValueError("stream_options needs stream=true")
        return self

    def sampling(self) -> dict[str, Any]:
        extra = self.model_extra or {}
        if extra.get("best_of", self.n) != self.n:
            raise ApiError(400, "best_of is not supported; leave it out, or equal to n", "best_of")
        given = super().sampling() | {"n": self.n}
        if self.do_sample is False:
            given["temperature"] = 0
        elif self.do_sample and not given.get("temperature"):
            raise ApiError(400, "do_sample=true needs a temperature above 0", "do_sample")
        return given | one_constraint(
            "response_format, structured_outputs and guided_*",
            given.get("structured_outputs"),
            {new: extra[old] for old, new in GUIDED.items() if old in extra} or None,
            self.response_format and self.response_format.structured_outputs(),
        )

    def check_choices(self, prompts: int) -> None:
        if prompts * self.n > MAX_CHOICES:
            raise ValueError(
                f"{prompts} prompts with n={self.n} are more than the {MAX_CHOICES} choices "
                "that a request may have; split it"
            )


class Completion(Generation):
    unsupported = fields.IN_GENERATION | fields.ONLY_IN_CHAT

    prompt: Annotated[Any, Field(json_schema_extra={"type": ["string", "array"]})]
    """Text, token ids, or a list of either."""
    max_tokens: int | None = Field(default=None, ge=0, validation_alias=MAX_TOKENS)
    logprobs: int | None = Field(default=None, ge=-1)
    echo: bool = False
    add_special_tokens: bool = True

    def prompts(self) -> list[Any]:
        # Checked here, since a pydantic union would report an error for each item of a huge list.
        given = self.prompt
        one = not (isinstance(given, list) and given and isinstance(given[0], str | list))
        prompts = [given] if one else given
        self.check_choices(len(prompts))
        for prompt in prompts:
            ids = isinstance(prompt, list) and set(map(type, prompt)) <= {int}
            if not ids and not isinstance(prompt, str):
                raise ApiError(400, "prompt must be text, token ids, or a list of either", "prompt")
        return prompts


class Function(Body):
    harmless = frozenset({"description", "defer_loading"})
    unsupported = each("arguments input_schema params schema", use="parameters")

    name: str
    parameters: dict[str, Any] | None = None
    strict: bool = False


class FunctionTool(Body):
    harmless = frozenset({"cache_control", "defer_loading"})
    unsupported = each("parameters strict", False, use='it inside "function"')

    type: Literal["function"] = "function"
    function: Function


class ToolSubset(Body):
    mode: Literal["auto", "required"]
    tools: list[FunctionTool] = Field(max_length=MAX_MESSAGES, fail_fast=True)


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    allowed_tools: ToolSubset


class Conversation(ForModel):
    messages: list[Any] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: list[dict[str, Any]] = Field(default=[], max_length=MAX_MESSAGES, fail_fast=True)
    """Kept as the client sent them, since the chat template prints them."""
    documents: list[Any] | None = None
    reasoning_effort: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] = Field(default={})
    mm_processor_kwargs: dict[str, Any] = Field(default={})
    add_special_tokens: bool | None = None
    """None adds only a BOS token, and only if the template writes none."""


class Chat(Generation, Conversation):
    unsupported = fields.IN_GENERATION | each("prompt", use="messages, or /v1/completions")

    max_tokens: int | None = Field(default=None, ge=1, validation_alias=MAX_TOKENS)
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=-1)
    tool_choice: Literal["none", "auto", "required"] | FunctionTool | AllowedTools | None = None
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    echo: bool = False

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _one_kind(cls, value: Any) -> Any:
        """Pick the union's member first, so that an error describes only that member."""
        if not isinstance(value, dict):
            return value
        return (AllowedTools if value.get("type") == "allowed_tools" else FunctionTool).read(value)

    @model_validator(mode="after")
    def _top_needs_logprobs(self) -> Chat:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs=true")
        return self

    def sampling(self) -> dict[str, Any]:
        return super().sampling() | {"logprobs": self.top_logprobs if self.logprobs else None}


class ChatBatch(Chat):
    """Its `messages` are a list of conversations."""

    @model_validator(mode="after")
    def _within_limits(self) -> ChatBatch:
        if not all(isinstance(each, list) for each in self.messages):
            raise ApiError(400, "messages must be a list of conversations here", "messages")
        self.check_choices(len(self.messages))
        if sum(map(len, self.messages)) > MAX_MESSAGES:
            raise ValueError(f"There are more than {MAX_MESSAGES} messages in all; split the batch")
        shared = self.tools, self.documents, self.chat_template, self.chat_template_kwargs
        if len(to_json(shared)) * len(self.messages) > MAX_BODY_BYTES:
            raise ValueError(
                "The tools, the documents and the template's variables, times the conversations, "
                f"come to more than {MAX_BODY_BYTES >> 20} MiB; split the batch"
            )
        if "prompt_logprobs" in (self.model_extra or ()):
            raise ApiError(400, f"prompt_logprobs needs {fields.CHAT}", "prompt_logprobs")
        return self


class Tokenize(ForModel):
    """Takes either a prompt or the fields of a `Conversation`."""

    also_takes = Conversation.names()
    # Clients count the tokens of the very body that they are about to send.
    harmless = (Chat.names() | Chat.harmless) - {"truncate_prompt_tokens"}
    unsupported = each("truncate_prompt_tokens") | each("content text", use="prompt")

    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


class Detokenize(ForModel):
    tokens: TokenIds
