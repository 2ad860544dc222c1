"""The `Model` base class, and helpers that the families share."""

from __future__ import annotations

import logging
from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, PositiveInt, model_validator

from core.graph import functions, ops
from core.graph.nodes import Graph, Node
from core.graph.rewrites import pick_early
from core.models.rotary import rope_parameters
from core.weights.checkpoint import Checkpoint
from core.weights.weight import Weight

log = logging.getLogger(__name__)

MAX_LAYERS = 4096

ACTIVATION_ALIASES = {
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def _activation(name: Any) -> Any:
    return ACTIVATION_ALIASES.get(name, name) if isinstance(name, str) else name


ActivationName = Annotated[ops.ActivationKind, BeforeValidator(_activation)]


class UnknownVariant(ValueError):
    """A sound config that a family cannot compute, though transformers may."""


class Model(BaseModel):
    """A config as transformers resolved it, defaults included, and the maths that goes with it."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    vocab_size: PositiveInt
    tie_word_embeddings: bool
    is_causal: Literal[True] | None = None

    assumed: ClassVar[dict[str, tuple[Any, ...]]] = {}
    """Keys that transformers ignores, though vLLM or the model's own code does not, each with the
    values besides None for which they agree. Any other value is refused.
    """

    @model_validator(mode="before")
    @classmethod
    def _read(cls, config: dict[str, Any]) -> dict[str, Any]:
        for key, values in cls.assumed.items():
            if config.get(key) not in (None, *values):
                raise ValueError(f"{key}={config[key]!r:.40} is not supported")
        config = cls.translate(config)
        if config.get("per_layer_config"):
            raise ValueError("per_layer_config is not supported: the layers must be of one size")
        return config | {"rope_parameters": rope_parameters(config)}

    @classmethod
    def translate(cls, config: dict[str, Any]) -> dict[str, Any]:
        """A copy of config.json in terms of this class's fields, before they are checked."""
        return config

    @property
    @abstractmethod
    def context_length(self) -> int: ...

    @abstractmethod
    def forward(self, w: Checkpoint) -> Node:
        """The logits of every token."""

    def trace(self, checkpoint: Checkpoint) -> Graph:
        graph = pick_early(Graph.ending_at(self.forward(checkpoint)))
        checkpoint.check_leftovers()
        return graph

    def embedding_and_head(
        self, table: Checkpoint, head: Checkpoint, width: int
    ) -> tuple[Weight, Weight]:
        """The embedding and the LM head. A tied matrix is stored under either name, or both."""
        names = table, head
        if self.tie_word_embeddings and not all("weight" in name for name in names):
            names = (head, head) if "weight" in head else (table, table)
        embedding, output = (name.weight(self.vocab_size, width) for name in names)
        if not self.tie_word_embeddings or embedding == output:
            return embedding, output
        if _equal_values(embedding, output):
            return embedding, embedding
        log.warning(
            "config.json ties %s to %s, but they differ; using both", output.name, embedding.name
        )
        return embedding, output


def _equal_values(a: Weight, b: Weight) -> bool:
    """Compares every row, since a fine-tune may have trained only the rows of a few new tokens."""
    read = Weight.read if a.dtype == b.dtype else Weight.read_float32
    pairs = zip(a.strips(), b.strips(), strict=True)
    return all(np.array_equal(read(one), read(other)) for (_, one), (_, other) in pairs)


def dense(x: Node, w: Checkpoint, outputs: int, bias: bool) -> Node:
    """A `torch.nn.Linear`."""
    return functions.linear(x, w.weight(outputs, x.width), w.bias(outputs) if bias else None)


def head_size(width: int, heads: int) -> int:
    if width % heads:
        raise ValueError(f"config.json splits a width of {width} into {heads} unequal heads")
    return width // heads
