"""The body of a request to /v1/responses. `conversation.py` reads its items and tools."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator

from core.entrypoints.openai import fields
from core.entrypoints.openai.protocol import SchemaHolder
from core.entrypoints.serving.body import Body
from core.entrypoints.serving.errors import ApiError
from core.entrypoints.serving.fields import Unsupported, each
from core.entrypoints.serving.sampled_body import (
    MAX_MESSAGES,
    ONLY_WITH_CHOICES,
    SAMPLING_FIELDS,
    SampledBody,
    one_constraint,
)

WHOLE_INPUT = "input, with the whole conversation, since this server stores nothing"
LOGPROBS = "message.output_text.logprobs"


class TextFormat(SchemaHolder):
    harmless = frozenset({"name", "description", "strict"})

    type: Literal["text", "json_object", "json_schema"]
    definition: dict[str, Any] | None = Field(default=None, alias="schema")

    @model_validator(mode="after")
    def _schema_fits_type(self) -> TextFormat:
        if (self.type == "json_schema") != (self.definition is not None):
            raise ValueError('the type "json_schema" needs a schema, and no other takes one')
        return self

    def structured_outputs(self) -> dict[str, Any] | None:
        if self.type == "text":
            return None
        return {"json_object": True} if self.definition is None else {"json": self.definition}


class TextConfig(SchemaHolder):
    unsupported = each("verbosity", "medium")

    format: TextFormat | None = None


class ReasoningConfig(Body):
    harmless = frozenset({"summary", "generate_summary", "context"})
    unsupported = each("mode", "standard") | each("experimental max_tokens")

    effort: str | None = None


class ResponsesFunction(Body):
    harmless = frozenset({"type", "defer_loading", "output_schema", "cache_control"})
    unsupported: ClassVar[dict[str, Unsupported]] = {
        **each("function", use="its fields at the top of the tool"),
        **each("arguments input_schema params schema", use="parameters"),
        **each("allowed_callers", ["direct"]),
        **each("async", False),
    }

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Responses(SampledBody):
    also_takes = frozenset(SAMPLING_FIELDS - {"max_tokens", *ONLY_WITH_CHOICES})
    harmless = (fields.HARMLESS_IN_GENERATION - {"store"}) | {
        "access_programs", "client_metadata", "image", "max_tool_calls", "storage_routing",
        "stream_options",
    }  # fmt: skip
    unsupported: ClassVar[dict[str, Unsupported]] = {
        **fields.IN_GENERATION,
        **ONLY_WITH_CHOICES,
        **each("previous_response_id conversation previous_input_messages", use=WHOLE_INPUT),
        **each("store", False, use="store=false, since this server stores nothing"),
        **each("background", False, use="stream, since this server stores nothing"),
        **each("prompt", use="instructions and input, since this server stores no prompts"),
        **each("context_management", use='truncation="auto"'),
        **each("background_options personality"),
        **each("enable_response_messages", False),
        **each("messages", use="input"),
        **each("system system_prompt", use="instructions"),
        **each("max_tokens max_completion_tokens max_new_tokens", use="max_output_tokens"),
        **each("response_format guided_json json_schema schema", use="text.format"),
        **each("reasoning_effort enable_thinking thinking", use="reasoning.effort"),
        **each("chat_template documents", use=fields.CHAT),
        **each("continue_final_message echo", False, use=fields.CHAT),
    }

    input: Annotated[Any, Field(json_schema_extra={"type": ["string", "array"]})] = None
    instructions: str | None = None
    max_output_tokens: int | None = Field(default=None, ge=1)
    tools: list[dict[str, Any]] = Field(default=[], max_length=MAX_MESSAGES, fail_fast=True)
    tool_choice: Annotated[Any, Field(json_schema_extra={"type": ["string", "object"]})] = "auto"
    parallel_tool_calls: bool = True
    text: TextConfig = TextConfig()
    reasoning: ReasoningConfig = ReasoningConfig()
    include: list[str] = Field(default=[], fail_fast=True)
    truncation: Literal["auto", "disabled"] = "disabled"
    include_reasoning: bool = True
    chat_template_kwargs: dict[str, Any] = Field(default={})
    mm_processor_kwargs: dict[str, Any] = Field(default={})

    @model_validator(mode="after")
    def _no_logprobs(self) -> Responses:
        if LOGPROBS in self.include:
            message = f"include={LOGPROBS!r} is not supported; use {fields.CHAT}"
            raise ApiError(400, message, "include")
        return self

    def sampling(self) -> dict[str, Any]:
        given, format = super().sampling(), self.text.format
        constraints = given.get("structured_outputs"), format and format.structured_outputs()
        return given | one_constraint("text.format and structured_outputs", *constraints)
