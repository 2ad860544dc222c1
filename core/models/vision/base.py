"""What the engine knows of a model that takes images, and the base class of the towers."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, NonNegativeInt

from core.graph.nodes import Graph, Node
from core.models.vision.decoder import FEATURES, IS_IMAGE
from core.models.vision.prompt_image import Pixels, PromptImage
from core.weights.checkpoint import Checkpoint

Floats = NDArray[np.float32]
Ints = NDArray[np.int32]


class Tile(NamedTuple):
    """One step of a tower: a piece of an image that can be encoded apart from the rest."""

    inputs: Mapping[str, Floats]
    starts: Ints
    rows: Ints
    """The first patch of each token."""

    @classmethod
    def of(cls, inputs: Mapping[str, Floats], model: VisionModel) -> Tile:
        """One sequence, in which each token's patches come side by side."""
        count = len(next(iter(inputs.values())))
        rows = np.arange(model.tokens(count), dtype=np.int32) * model.group
        return cls(inputs, np.array([0, count], np.int32), rows)


class Settings(BaseModel):
    """A part of config.json, as transformers resolved it."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)


class VisionModel(Settings):
    """The outer keys of config.json, and the maths by which an image becomes embeddings."""

    image_token_id: NonNegativeInt = Field(
        validation_alias=AliasChoices("image_token_index", "image_token_id")
    )

    module: ClassVar[str]
    """The tower's name in a checkpoint."""
    whole_images: ClassVar[bool] = False
    """Whether the tokens of a tile see each other in the decoder."""
    has_one_size: ClassVar[bool] = False
    """Whether every tile has the same number of patches."""

    @abstractmethod
    def forward(self, w: Checkpoint, width: int) -> Node:
        """For each token, a run of `width` columns for each of `labels`."""

    @abstractmethod
    def max_rows(self, max_model_len: int, processor_kwargs: Mapping[str, Any]) -> int: ...

    @abstractmethod
    def measure(self, pixels: Pixels) -> tuple[int, int]:
        """The number of tiles, and of patches in each. It refuses pixels of a wrong shape."""

    @abstractmethod
    def tiles(self, pixels: Pixels) -> list[Tile]: ...

    @property
    @abstractmethod
    def group(self) -> int:
        """How many patches become one token."""

    @property
    def labels(self) -> list[str]:
        """The decoder's inputs that the tower computes."""
        return [FEATURES]

    @property
    def processor_defaults(self) -> dict[str, Any]:
        """What processor_config.json must say to suit this tower, for a model that lacks it."""
        return {}

    def tokens(self, rows: int) -> int:
        """How many tokens a tile of so many patches gives."""
        return rows // self.group

    def decoder(self, graph: Graph) -> Graph:
        """Any changes to the decoder besides its embeddings, which `graph` already has."""
        return graph

    def token_inputs(self, length: int, images: Sequence[PromptImage]) -> dict[str, Floats]:
        return {}


@dataclass(frozen=True)
class Vision:
    model: VisionModel
    decoder: Graph
    """The decoder with its inputs for images. With zeros in them, it computes text as before."""
    tower: Graph
    """An encoder with a row for each patch, whose head has a row for each token."""
    max_rows: int
    """The most patches in a tile."""

    @property
    def min_rows(self) -> int:
        return self.max_rows if self.model.has_one_size else self.model.group

    @property
    def image_token(self) -> int:
        return self.model.image_token_id

    @property
    def unbroken_tokens(self) -> int:
        """How many tokens in a row see each other, so that no chunk may end among them, or 0."""
        return self.model.tokens(self.max_rows) if self.model.whole_images else 0

    def count_tokens(self, pixels: Pixels) -> int:
        """How many tokens an image has. It reads only shapes, and refuses what `tiles` would."""
        tiles, rows = self.model.measure(pixels)
        group = self.model.group
        if rows > self.max_rows:
            raise ValueError(
                f"An image has {rows // group:,} tokens, beyond the limit of "
                f"{self.max_rows // group:,}; shrink it, or start the engine with a larger "
                "max_model_len and with this size in mm_processor_kwargs"
            )
        return tiles * self.model.tokens(rows)

    def tiles(self, pixels: Pixels) -> list[Tile]:
        self.count_tokens(pixels)
        return self.model.tiles(pixels)

    def features(self, outputs: Sequence[Floats]) -> dict[str, Floats]:
        """The decoder's inputs for each of an image's tokens, from the outputs of its tiles."""
        joined, labels = np.concatenate(outputs), self.model.labels
        parts = dict(zip(labels, np.split(joined, len(labels), 1), strict=True))
        return parts | {IS_IMAGE: np.ones((len(joined), 1), np.float32)}

    def token_inputs(self, length: int, images: Sequence[PromptImage]) -> dict[str, Floats]:
        """The decoder's other inputs, for a prompt. One more row serves all generated tokens."""
        return self.model.token_inputs(length, images)
