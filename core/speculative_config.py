"""The keys of `speculative_config`, as vLLM has them."""

from __future__ import annotations

import os
from typing import Any, ClassVar, Literal

from pydantic import Field, model_validator

from core.validation import Arguments, refuse_unsupported


class SpeculativeConfig(Arguments):
    label: ClassVar[str] = "speculative_config"

    method: Literal["ngram", "draft_model"]
    model: str | None = Field(default=None, min_length=1)
    revision: str | None = None
    num_speculative_tokens: int = Field(ge=1, le=64)
    prompt_lookup_min: int = Field(default=2, ge=1, le=64)
    prompt_lookup_max: int = Field(default=8, ge=1, le=64)

    @classmethod
    def _translate(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        refuse_unsupported(arguments, {"draft_tensor_parallel_size": (1,)})
        arguments.pop("max_model_len", None)  # In vLLM, where speculation stops: only speed.
        arguments = {name: value for name, value in arguments.items() if value is not None}
        if isinstance(model := arguments.get("model"), os.PathLike):
            arguments["model"] = os.fspath(model)
        elif model in ("ngram", "[ngram]"):
            arguments = {"method": "ngram", **arguments, "model": None}
        arguments.setdefault("method", "draft_model" if arguments.get("model") else None)
        arguments.setdefault("num_speculative_tokens", 16 if arguments["method"] == "ngram" else 4)
        return arguments

    @model_validator(mode="after")
    def _consistent(self) -> SpeculativeConfig:
        if (self.method == "draft_model") != (self.model is not None):
            raise ValueError('give either method="ngram", or a draft model as "model"')
        if self.prompt_lookup_min > self.prompt_lookup_max:
            if {"prompt_lookup_min", "prompt_lookup_max"} <= self.model_fields_set:
                raise ValueError("prompt_lookup_min is above prompt_lookup_max; change either")
            given = "prompt_lookup_min" in self.model_fields_set
            length = self.prompt_lookup_min if given else self.prompt_lookup_max
            self.prompt_lookup_min = self.prompt_lookup_max = length
        return self
