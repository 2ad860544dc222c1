"""The interface that a folder, a GGUF file and an adapter share."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol, TypeVar

from core.config import EngineConfig
from core.loader.pooling.recipe import Recipe
from core.loader.tokenizer import Tokenizer
from core.models.base import Model
from core.models.transformers_config import Fallback
from core.weights.checkpoint import Checkpoint
from core.weights.dtypes import DType
from core.weights.quant.scheme import Quantization

T = TypeVar("T")


class Files(Protocol):
    """What `load_model_info` reads a model from."""

    @property
    def path(self) -> Path: ...

    @property
    def has_recipe(self) -> bool: ...

    def quantization(self, config: EngineConfig) -> Quantization | None: ...

    def config(self) -> dict[str, Any]: ...

    def recipe(self) -> Recipe: ...

    def model(
        self, given: dict[str, Any], config: EngineConfig, pools: bool = False
    ) -> tuple[Model | Fallback, dict[str, Any]]: ...

    def stored_dtype(self, settings: dict[str, Any]) -> DType: ...

    def trace(self, tracer: Callable[[Checkpoint], T], quantization: Quantization | None) -> T: ...

    def generation_config(self) -> dict[str, Any]: ...

    def tokenizer(self, config: EngineConfig) -> Tokenizer | None: ...
