"""The towers of Qwen2-VL, Qwen2.5-VL, Qwen3-VL and Qwen3.5, and their decoders' M-RoPE."""

from __future__ import annotations

import functools
import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from pydantic import AliasChoices, AliasPath, Field, NonNegativeInt, PositiveFloat, model_validator

from core.graph.functions import (
    axial_rope,
    concat,
    linear,
    named_input,
    pick_groups,
    range_attention,
    rms_norm,
)
from core.graph.nodes import Graph, Node
from core.graph.ops import RangeAttention
from core.models.base import ActivationName, dense, head_size
from core.models.blocks import fused, gated_mlp, runs
from core.models.vision import blocks
from core.models.vision.base import Floats, Settings, Tile, VisionModel
from core.models.vision.blocks import COORDINATES, PIXELS, Activation, Size, Theta
from core.models.vision.decoder import FEATURES, OFFSETS, axial_op, with_deep_features, with_mrope
from core.models.vision.prompt_image import Pixels, PromptImage
from core.weights.checkpoint import Checkpoint

EPS = 1e-6
PUBLISHED_TOKEN_LIMIT = 16_384
"""The most tokens to which the published processors resize an image."""
REACH, NEIGHBOURS = "reach", "neighbours"


class QwenConfig(Settings):
    depth: Size
    hidden_size: Size
    num_heads: Size
    in_channels: Size
    patch_size: Size
    temporal_patch_size: Size
    spatial_merge_size: Size
    hidden_act: Activation
    theta: Theta = Field(10_000, validation_alias="rope_parameters")

    @property
    def patch(self) -> tuple[int, ...]:
        return self.in_channels, self.temporal_patch_size, self.patch_size, self.patch_size


class Qwen(VisionModel):
    """It takes an image of any size whole. The processor cuts and orders its patches."""

    vision_config: QwenConfig
    sections: tuple[NonNegativeInt, ...] | None = Field(
        None,
        validation_alias=AliasChoices(
            AliasPath("text_config", "rope_scaling", "mrope_section"),
            AliasPath("text_config", "rope_parameters", "mrope_section"),
        ),
    )

    module = "visual"
    default_sections: ClassVar[tuple[int, ...]] = (16, 24, 24)

    @property
    def group(self) -> int:
        return self.vision_config.spatial_merge_size**2

    def max_rows(self, max_model_len: int, processor_kwargs: Mapping[str, Any]) -> int:
        tokens = PUBLISHED_TOKEN_LIMIT
        if area := blocks.longest_edge(processor_kwargs):  # These processors bound the area by it.
            tokens = area // (self.group * self.vision_config.patch_size**2)
        return min(max(tokens, blocks.MIN_TOKEN_LIMIT), max_model_len) * self.group

    def measure(self, pixels: Pixels) -> tuple[int, int]:
        config, (rows, columns) = self.vision_config, _grid(pixels)
        shape, side = pixels["pixel_values"].shape, config.spatial_merge_size
        if shape != (rows * columns, math.prod(config.patch)) or rows % side or columns % side:
            raise blocks.unfit(
                f"{columns} by {rows} patches of {shape[-1]} values",
                f"multiples of {side} patches of {math.prod(config.patch)} values",
            )
        return 1, rows * columns

    def tiles(self, pixels: Pixels) -> list[Tile]:
        places = blocks.grouped_coordinates(*_grid(pixels), self.vision_config.spatial_merge_size)
        values = np.ascontiguousarray(pixels["pixel_values"], np.float32)
        return [Tile.of({PIXELS: values, COORDINATES: places.astype(np.float32)}, self)]

    def encode(self, x: Node, w: Checkpoint) -> list[Node]:
        """The output of each layer."""
        config, states = self.vision_config, []
        size = head_size(x.width, config.num_heads)
        frequencies = blocks.frequencies(config.theta, size // 2)
        turn = axial_op(size, np.tile(frequencies, 2), np.repeat([0, 1], len(frequencies)), 2)
        coordinates, reach = (named_input(label, 2, exact=True) for label in (COORDINATES, REACH))
        for index, layer in enumerate(blocks.layers(w / "blocks", config.depth)):
            h = self.norm(x, layer / "norm1")
            q, k, v = fused(h, layer / "attn.qkv", runs(x.width, x.width, x.width), bias=True)
            q, k = (axial_rope(each, coordinates, turn) for each in (q, k))
            if longest := self.window(index):
                op = RangeAttention(config.num_heads, config.num_heads, size, size**-0.5, longest)
                h = range_attention(q, k, v, reach, op)
            else:
                h = blocks.attend(q, k, v, config.num_heads)
            x = x + dense(h, layer / "attn.proj", x.width, bias=True)
            states.append(x := x + self.mlp(self.norm(x, layer / "norm2"), layer / "mlp"))
        return states

    def norm(self, x: Node, w: Checkpoint) -> Node:
        return blocks.normed(x, w, EPS)

    def window(self, index: int) -> int | None:
        """The most patches in a window, if this layer attends within windows."""
        return None

    @abstractmethod
    def mlp(self, x: Node, w: Checkpoint) -> Node: ...

    def forward(self, w: Checkpoint, width: int) -> Node:
        config, w = self.vision_config, blocks.module(w, self.module)
        x = blocks.embed_patches(w / "patch_embed.proj", config.hidden_size, config.patch, False)
        x = pick_groups(self.norm(self.encode(x, w)[-1], w / "merger.ln_q"), self.group)
        return blocks.mlp(x, (w / "merger.mlp.0", w / "merger.mlp.2"), (x.width, width), "gelu")

    def decoder(self, graph: Graph) -> Graph:
        return with_mrope(graph, self.axes)

    def axes(self, pairs: int) -> list[int]:
        """The axes take turns, a section of pairs at a time."""
        sections = self.sections or self.default_sections
        if sum(sections) != pairs:
            raise ValueError(f"mrope_section={list(sections)} must add up to {pairs} pairs")
        return [index % 3 for index, count in enumerate(sections) for _ in range(count)]

    def token_inputs(self, length: int, images: Sequence[PromptImage]) -> dict[str, Floats]:
        """An image's tokens count from its first, and the text goes on after its longer side."""
        offsets, saved = np.zeros((length + 1, 3), np.float32), np.zeros(length + 1, np.float32)
        for image in images:
            rows, columns = (n // self.vision_config.spatial_merge_size for n in image.grid[-2:])
            places = np.indices((1, rows, columns)).reshape(3, -1).T
            offsets[image.positions] = places - np.arange(len(places))[:, None]
            saved[image.positions[-1] + 1] = len(places) - max(rows, columns)
        return {OFFSETS: offsets - saved.cumsum()[:, None]}


def _grid(pixels: Pixels) -> tuple[int, int]:
    _, rows, columns = pixels["image_grid_thw"].ravel().tolist()
    return rows, columns


class Qwen2Config(QwenConfig):
    hidden_size: Size = Field(alias="embed_dim")
    mlp_ratio: PositiveFloat


class Qwen2(Qwen):
    vision_config: Qwen2Config

    def mlp(self, x: Node, w: Checkpoint) -> Node:
        widths = int(x.width * self.vision_config.mlp_ratio), x.width
        return blocks.mlp(x, (w / "fc1", w / "fc2"), widths, self.vision_config.hidden_act)


class Qwen25Config(QwenConfig):
    hidden_act: ActivationName
    intermediate_size: Size
    window_size: Size
    fullatt_block_indexes: tuple[int, ...]

    @property
    def window_side(self) -> int:
        """In tokens."""
        return self.window_size // self.spatial_merge_size // self.patch_size

    @model_validator(mode="after")
    def _check_window(self) -> Qwen25Config:
        if not self.window_side:
            raise ValueError("window_size must cover the patches of at least one token")
        return self


class Qwen25(Qwen):
    """Most layers attend within square windows, so a tile has its patches window by window."""

    vision_config: Qwen25Config

    def norm(self, x: Node, w: Checkpoint) -> Node:
        return rms_norm(x, w.weight(x.width), EPS)

    def window(self, index: int) -> int | None:
        config = self.vision_config
        return None if index in config.fullatt_block_indexes else config.window_side**2 * self.group

    def mlp(self, x: Node, w: Checkpoint) -> Node:
        config = self.vision_config
        return gated_mlp(x, w, config.intermediate_size, config.hidden_act, bias=True)

    def tiles(self, pixels: Pixels) -> list[Tile]:
        config, (tile,) = self.vision_config, super().tiles(pixels)
        rows, columns = tile.inputs[COORDINATES].astype(np.int64).T
        side = config.window_side * config.spatial_merge_size
        windows = rows // side * len(rows) + columns // side
        order = windows.argsort(kind="stable")
        inputs = {label: values[order] for label, values in tile.inputs.items()}
        if any(map(self.window, range(config.depth))):
            windows, own = windows[order], np.arange(len(order))
            first, stop = (windows.searchsorted(windows, end) for end in ("left", "right"))
            inputs[REACH] = np.stack([own - first, stop - 1 - own], 1).astype(np.float32)
        # The tokens are picked in the image's own order.
        return [Tile(inputs, tile.starts, order.argsort()[tile.rows].astype(np.int32))]


class Qwen35Config(QwenConfig):
    intermediate_size: Size
    num_position_embeddings: Size


class Qwen35(Qwen):
    """It adds a square table of positions, stretched to the image's shape."""

    vision_config: Qwen35Config

    default_sections = (11, 11, 10)

    @property
    def deep_layers(self) -> dict[int, int]:
        """In order, the inner layers that feed the decoder, each with the index of its merger."""
        return {}

    @property
    def labels(self) -> list[str]:
        return [FEATURES, *(f"{FEATURES}_{index}" for index in range(len(self.deep_layers)))]

    def mlp(self, x: Node, w: Checkpoint) -> Node:
        config, parts = self.vision_config, (w / "linear_fc1", w / "linear_fc2")
        return blocks.mlp(x, parts, (config.intermediate_size, x.width), config.hidden_act)

    def forward(self, w: Checkpoint, width: int) -> Node:
        config, w = self.vision_config, blocks.module(w, self.module)
        x = blocks.embed_patches(w / "patch_embed.proj", config.hidden_size, config.patch, True)
        table = (w / "pos_embed").weight(config.num_position_embeddings, x.width)
        x = x + linear(named_input(NEIGHBOURS, table.shape[0]), table.transposed())
        states = self.encode(x, w)

        def projected(x: Node, own: Checkpoint) -> Node:
            return blocks.mlp(x, (own / "linear_fc1", own / "linear_fc2"), (x.width, width), "gelu")

        last = pick_groups(self.norm(states[-1], w / "merger.norm"), self.group)
        parts = [projected(last, w / "merger")]
        for layer, index in self.deep_layers.items():
            own = w / "deepstack_merger_list" / index
            joined = pick_groups(states[layer], self.group)
            parts.append(projected(self.norm(joined, own / "norm"), own))
        return functools.reduce(concat, parts)

    def tiles(self, pixels: Pixels) -> list[Tile]:
        """Bilinear interpolation is a product with each patch's weights for the table's rows."""
        (tile,), count = super().tiles(pixels), self.vision_config.num_position_embeddings
        side, spans = math.isqrt(count), np.maximum(np.array(_grid(pixels), np.float32) - 1, 1)
        places = tile.inputs[COORDINATES] * (side - 1) / spans
        weights = np.zeros((len(places), count), np.float32)
        for corner in np.ndindex(2, 2):
            nearby = np.floor(places) + np.array(corner, np.float32)
            rows, columns = np.minimum(nearby, side - 1).astype(np.int64).T
            share = (1 - np.abs(places - nearby)).prod(1)
            weights[np.arange(len(places)), rows * side + columns] += share
        return [tile._replace(inputs={**tile.inputs, NEIGHBOURS: weights})]

    def axes(self, pairs: int) -> list[int]:
        """The axes take turns pair by pair, and time has any that are left."""
        sections = self.sections or self.default_sections
        if len(sections) < 3:
            raise ValueError(f"mrope_section={list(sections)} must have three sections")
        return [pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(pairs)]


class Qwen3Config(Qwen35Config):
    deepstack_visual_indexes: tuple[NonNegativeInt, ...]


class Qwen3(Qwen35):
    """With DeepStack, some of the tower's inner layers feed the decoder's first layers."""

    vision_config: Qwen3Config

    default_sections = (24, 20, 20)

    @property
    def deep_layers(self) -> dict[int, int]:
        depth, chosen = self.vision_config.depth, self.vision_config.deepstack_visual_indexes
        return {layer: chosen.index(layer) for layer in range(depth) if layer in chosen}

    def decoder(self, graph: Graph) -> Graph:
        return with_deep_features(super().decoder(graph), self.labels[1:])
