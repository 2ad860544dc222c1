"""The base of the pydantic models at the user boundary."""

from __future__ import annotations

import itertools
import reprlib
from collections.abc import Callable
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, ValidationError, WrapValidator, model_validator

from core.errors import suggestion

SECRETS = ("api_key", "hf_token")


def _in_slices(value: Any, validate: Callable[[Any], Any]) -> Any:
    if not isinstance(value, dict) or not value:
        return validate(value)
    items = iter(value.items())
    valid: dict[Any, Any] = {}
    while some := dict(itertools.islice(items, 256)):
        valid |= validate(some)
    return valid


FailFastDict = WrapValidator(_in_slices)
"""pydantic's `fail_fast`, for dicts: reporting a million bad items would take a minute."""


def explain(error: ValidationError) -> str:
    """One line that gives each bad field, its value and the rule that it broke."""
    problems = []
    for problem in error.errors()[:5]:
        field = ".".join(str(part) for part in problem["loc"])
        rule = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "missing":
            problems.append(f"{field} is missing")
        elif field.startswith(SECRETS):
            problems.append(f"{field}: {rule}")
        elif field and not rule.startswith(f"{field}: "):  # A nested model has named itself.
            problems.append(f"{field}={reprlib.repr(problem['input'])}: {rule}")
        else:
            problems.append(rule)
    return "; ".join(problems)


class Arguments(BaseModel):
    """Keyword arguments from a user. `None` means the default, as wrappers of vLLM expect."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, protected_namespaces=())

    label: ClassVar[str]
    """The name that the user knows this by; it prefixes error messages."""
    nullable: ClassVar[frozenset[str]] = frozenset()
    """Fields for which `None` means something other than the default."""
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {}
    """vLLM's arguments that are not implemented, each with the values that are harmless."""

    def __init__(self, /, **arguments: Any) -> None:
        try:
            super().__init__(**arguments)
        except ValidationError as error:
            raise ValueError(f"{self.label}: {explain(error)}") from None

    @classmethod
    def _translate(cls, arguments: dict[str, Any]) -> dict[str, Any]:
        """Consume the arguments that are accepted but are not fields."""
        return arguments

    @model_validator(mode="before")
    @classmethod
    def _known_arguments(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        arguments = dict(given)
        refuse_unsupported(arguments, cls.unsupported)
        arguments = cls._translate(arguments)
        for name in arguments:
            if name not in cls.model_fields:
                raise ValueError(f"unknown argument {name!r}{suggestion(name, cls.model_fields)}")
        return {k: v for k, v in arguments.items() if v is not None or k in cls.nullable}


def refuse_unsupported(arguments: dict[str, Any], harmless: dict[str, tuple[Any, ...]]) -> None:
    """Remove options that are not implemented, refusing any value that would change the output."""
    for name, values in harmless.items():
        value = arguments.pop(name, None)
        if value is not None and value not in values:
            remedy = f", or pass {name}={values[0]!r}" if values and values[0] else ""
            raise ValueError(f"{name}={reprlib.repr(value)} is not supported; leave it out{remedy}")
