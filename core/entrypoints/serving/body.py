"""Reads and validates the body of a request. Null means unset."""

from __future__ import annotations

import functools
from typing import Any, ClassVar, TypeVar

import pydantic_core
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from core.entrypoints.serving import fields
from core.entrypoints.serving.errors import ApiError
from core.utils.validation import explain

MAX_BODY_BYTES = 16 << 20
MAX_IMAGE_BODY_BYTES = 64 << 20
"""The limit for a request that has images."""

B = TypeVar("B", bound="Body")


def read_json(data: bytes) -> Any:
    if len(data) > MAX_IMAGE_BODY_BYTES:
        raise too_large(MAX_IMAGE_BODY_BYTES)
    try:  # Unlike json.loads, this limits nesting, and refuses NaN and lone surrogates.
        return pydantic_core.from_json(data.decode("utf-8-sig"), allow_inf_nan=False)
    except ValueError as error:
        raise ValueError(
            f"Send JSON in UTF-8, nested at most 200 deep; reading this one failed: {error}"
        ) from None


def too_large(limit: int = MAX_BODY_BYTES) -> ApiError:
    return ApiError(413, f"A request may have at most {limit >> 20} MiB; split this one")


class Body(BaseModel):
    model_config = ConfigDict(protected_namespaces=(), allow_inf_nan=False)

    also_takes: ClassVar[frozenset[str]] = frozenset()
    """Fields that are read, but not declared."""
    harmless: ClassVar[frozenset[str]] = frozenset()
    unsupported: ClassVar[dict[str, fields.Unsupported]] = {}

    @model_validator(mode="before")
    @classmethod
    def _known_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        given = {name: value for name, value in given.items() if value is not None}
        own = cls.names()
        if unknown := {k: v for k, v in given.items() if k not in own and k not in cls.harmless}:
            fields.check_unknown(unknown, sorted(own), cls.unsupported)
        return given

    @classmethod
    @functools.cache
    def names(cls) -> frozenset[str]:
        return cls.also_takes.union(f.alias or name for name, f in cls.model_fields.items())

    @classmethod
    def read(cls: type[B], value: Any) -> B:
        if not isinstance(value, dict):
            raise ValueError("The body of a request must be a JSON object")
        try:
            return cls.model_validate(value)
        except ValidationError as error:
            first = error.errors()[0]
            if isinstance(cause := first.get("ctx", {}).get("error"), ApiError):
                place = ".".join(map(str, first["loc"]))
                message = f"In {place}: {cause}" if place else str(cause)
                raise ApiError(400, message, place.partition(".")[0] or cause.param) from None
            raise ValueError(explain(error)) from None


class ForModel(Body):
    model: str | None = None
