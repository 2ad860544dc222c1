"""What the configs of all quantisation methods share."""

from __future__ import annotations

import re
from abc import abstractmethod
from collections.abc import Collection
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, Field, model_validator

from core.weights.quant.scheme import WHOLE, Quantization, Scheme

FP8_BY_TENSOR = Scheme("fp8", 8, (WHOLE, WHOLE))
FP8_BY_ROW = Scheme("fp8", 8, (1, WHOLE))
MXFP4 = Scheme("fp4", 4, (1, 32))
NVFP4 = Scheme("fp4", 4, (1, 16))

EXTRA_MATHS = re.compile(
    "rotation|hadamard|spinquant|quarot|transform(?!ers)|adapter|lora|sparsity"
)
"""Tools record many settings that only steered their search. Keys like these do more."""


class Unsupported(Exception):
    """Names a variant that core cannot compute exactly."""


def _group(size: int) -> int:
    if size < 1 and size != -1:
        raise ValueError("it must be positive, or -1 for a whole row")
    return max(size, WHOLE)


Size = Annotated[int, Field(gt=0)]
Group = Annotated[int, AfterValidator(_group)]


def require(key: str, value: Any, allowed: Collection[Any]) -> None:
    if (value.lower() if isinstance(value, str) else value) not in allowed:
        raise Unsupported(f"{key}={value!r:.60}")


class Settings(BaseModel):
    """A part of a config. A key that is null counts as absent."""

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for key in given.keys() - cls.model_fields.keys():
            if (name := key.strip().lower()) in cls.model_fields:
                raise ValueError(f"keys must match exactly, so write {key!r} as {name!r}")
            if given[key] and EXTRA_MATHS.search(name):
                raise Unsupported(key)
        return {key: value for key, value in given.items() if value is not None}


class Method(Settings):
    quant_method: str

    @abstractmethod
    def quantization(self) -> Quantization:
        """Raises `Unsupported`."""
