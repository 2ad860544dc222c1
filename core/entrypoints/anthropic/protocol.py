"""The bodies of requests to /v1/messages. `conversation.py` reads their blocks."""

from __future__ import annotations

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator

from core.entrypoints.serving.body import Body
from core.entrypoints.serving.fields import Unsupported, each
from core.entrypoints.serving.sampled_body import (
    MAX_MESSAGES,
    ONLY_WITH_CHOICES,
    SAMPLING_FIELDS,
    SampledBody,
    one_constraint,
)
from core.sampling_params import Phrases

KEEP_ALL = "all", {"type": "all"}


class ClientTool(Body):
    harmless = frozenset({"type", "cache_control", "eager_input_streaming"})
    unsupported: ClassVar[dict[str, Unsupported]] = {
        **each("function", use="name, description and input_schema"),
        **each("parameters schema", use="input_schema"),
        **each("allowed_callers", ["direct"]),
    }

    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    input_examples: list[Any] = Field(default=[])
    strict: bool | None = None
    defer_loading: bool = False


class ClientToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _name_fits_type(self) -> ClientToolChoice:
        if (self.type == "tool") != (self.name is not None):
            raise ValueError('the type "tool" needs a name, and no other takes one')
        return self


class ThinkingConfig(Body):
    harmless = frozenset({"budget_tokens", "block_binding"})

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    display: str | None = None


class OutputFormat(Body):
    type: Literal["json_schema"] = "json_schema"
    definition: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    unsupported = each("task_budget") | each("schema json_schema", use="format")

    effort: str | None = None
    format: OutputFormat | None = None


class ContextManagement(Body):
    edits: list[dict[str, Any]] = Field(default=[], fail_fast=True)

    @model_validator(mode="after")
    def _changes_nothing(self) -> ContextManagement:
        for edit in self.edits:
            kind = str(edit.get("type"))
            if not (kind.startswith("clear_thinking") and edit.get("keep") in KEEP_ALL):
                raise ValueError(f"the edit {kind!r:.100} is not supported; edit the messages")
        return self


class CountTokens(SampledBody):
    """Clients count the tokens of the very body that they are about to send."""

    also_takes = frozenset(SAMPLING_FIELDS - {"stop", *ONLY_WITH_CHOICES})
    harmless = frozenset({
        "betas", "billing_policy", "cache_control", "diagnostics", "fallback_credit_token",
        "fallbacks", "inference_geo", "metadata", "server_timeout_minutes", "service_tier", "speed",
        "user_profile_id", "workspace_id",
    })  # fmt: skip
    unsupported: ClassVar[dict[str, Unsupported]] = {
        **ONLY_WITH_CHOICES,
        **each("thread", use="messages, with the whole conversation, since nothing is stored here"),
        **each("compaction container mcp_servers resumption"),
        **each("ec_transfer_params kv_transfer_params thinking_token_budget vllm_xargs"),
        **each("watermarking", False),
        **each("stop", use="stop_sequences"),
        **each("instructions system_prompt", use="system"),
        **each("response_format guided_json", use="output_config.format"),
        **each("reasoning_effort", use="output_config.effort"),
        **each("enable_thinking reasoning", use="thinking"),
        **each("parallel_tool_calls", True, use="tool_choice.disable_parallel_tool_use"),
        **each("chat_template documents", use="/v1/chat/completions"),
        **each("extra_body", use="its fields at the top of the body"),
    }

    messages: list[Any] = Field(min_length=1, max_length=MAX_MESSAGES)
    system: Annotated[Any, Field(json_schema_extra={"type": ["string", "array"]})] = None
    tools: list[dict[str, Any]] = Field(default=[], max_length=MAX_MESSAGES, fail_fast=True)
    tool_choice: ClientToolChoice = ClientToolChoice(type="auto")
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    """The older place of `output_config.format`."""
    context_management: ContextManagement | None = None
    stop_sequences: Phrases = Field(default=[])
    chat_template_kwargs: dict[str, Any] = Field(default={})
    mm_processor_kwargs: dict[str, Any] = Field(default={})


class Messages(CountTokens):
    max_tokens: int = Field(ge=1)

    def sampling(self) -> dict[str, Any]:
        given = super().sampling()
        if self.stop_sequences:
            given["stop"] = self.stop_sequences
        formats = self.output_config.format, self.output_format
        return given | one_constraint(
            "output_config.format, output_format and structured_outputs",
            given.get("structured_outputs"),
            *({"json": format.definition} for format in formats if format),
        )
