"""Pixtral, the tower of `mistral3`, which takes an image of any size whole."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from pydantic import AliasChoices, Field, NonNegativeFloat

from core.graph.functions import axial_rope, linear, named_input, pick_groups, rms_norm
from core.graph.nodes import Node
from core.graph.ops import AxialRope
from core.models.base import ActivationName, dense, head_size
from core.models.blocks import gated_mlp
from core.models.vision import blocks
from core.models.vision.base import Settings, Tile, VisionModel
from core.models.vision.blocks import Activation, Size, Theta
from core.models.vision.decoder import axial_op
from core.models.vision.prompt_image import Pixels
from core.weights.checkpoint import Checkpoint


class PixtralConfig(blocks.VitConfig):
    hidden_act: ActivationName
    theta: Theta = Field(10_000, validation_alias=AliasChoices("rope_parameters", "rope_theta"))


class TextConfig(Settings):
    rms_norm_eps: NonNegativeFloat


class Mistral3(VisionModel):
    vision_config: PixtralConfig
    text_config: TextConfig
    spatial_merge_size: Size
    vision_feature_layer: int | tuple[int]
    projector_hidden_act: Activation
    multimodal_projector_bias: bool

    module = "vision_tower"

    @property
    def group(self) -> int:
        return self.spatial_merge_size**2

    @property
    def processor_defaults(self) -> dict[str, Any]:
        patch = self.vision_config.patch_size
        return {"patch_size": patch, "spatial_merge_size": self.spatial_merge_size}

    def max_rows(self, max_model_len: int, processor_kwargs: Mapping[str, Any]) -> int:
        config = self.vision_config
        edge = blocks.longest_edge(processor_kwargs) or config.image_size
        side = -(-edge // (config.patch_size * self.spatial_merge_size))
        return min(max(side**2, blocks.MIN_TOKEN_LIMIT), max_model_len) * self.group

    def measure(self, pixels: Pixels) -> tuple[int, int]:
        rows, columns = self._grid(pixels)
        return 1, rows * columns

    def _grid(self, pixels: Pixels) -> tuple[int, int]:
        config, side = self.vision_config, self.spatial_merge_size
        height, width = blocks.pictures(pixels, config.num_channels).shape[2:]
        rows, columns = height // config.patch_size, width // config.patch_size
        if not rows or not columns or rows % side or columns % side:
            wanted = f"multiples of {config.patch_size * side}"
            raise blocks.unfit(f"{width} by {height} pixels", wanted)
        return rows, columns

    def tiles(self, pixels: Pixels) -> list[Tile]:
        config, side = self.vision_config, self.spatial_merge_size
        (picture,) = blocks.pictures(pixels, config.num_channels)
        coordinates = blocks.grouped_coordinates(*self._grid(pixels), side)
        inputs = {
            blocks.PIXELS: blocks.grouped_patches(picture, config.patch_size, side),
            blocks.COORDINATES: coordinates.astype(np.float32),
        }
        return [Tile.of(inputs, self)]

    def forward(self, w: Checkpoint, width: int) -> Node:
        states, layer = self.encode(blocks.module(w, self.module)), self.vision_feature_layer
        layer = layer if isinstance(layer, int) else layer[0]
        if not -len(states) <= layer < len(states) or states[layer] is states[0]:
            raise ValueError(f"vision_feature_layer={layer} names no layer of the tower")
        x, own = states[layer], blocks.module(w, "multi_modal_projector")
        x = rms_norm(x, (own / "norm").weight(x.width), self.text_config.rms_norm_eps)
        merger = (own / "patch_merger.merging_layer").weight(x.width, x.width * self.group)
        # Its columns go channel by channel, and those of a group go patch by patch.
        order = np.arange(merger.shape[1]).reshape(x.width, self.group).T.ravel()
        x = linear(pick_groups(x, self.group), merger.transposed().take(order).transposed())
        parts, bias = (own / "linear_1", own / "linear_2"), self.multimodal_projector_bias
        return blocks.mlp(x, parts, (width, width), self.projector_hidden_act, bias)

    def encode(self, w: Checkpoint) -> list[Node]:
        """The input of the first layer, and the output of each."""
        config = self.vision_config
        x = blocks.embed_patches(w / "patch_conv", config.hidden_size, config.patch, bias=False)
        states = [x := _norm(x, w / "ln_pre")]
        coordinates, turn = named_input(blocks.COORDINATES, 2, exact=True), self.rope_op()
        for layer in blocks.layers(w / "transformer.layers", config.num_hidden_layers):
            h, own = _norm(x, layer / "attention_norm"), layer / "attention"
            q, k, v = (dense(h, own / f"{name}_proj", x.width, bias=False) for name in "qkv")
            q, k = (axial_rope(each, coordinates, turn) for each in (q, k))
            h = blocks.attend(q, k, v, config.num_attention_heads)
            x = x + dense(h, own / "o_proj", x.width, bias=False)
            h, inner = _norm(x, layer / "ffn_norm"), config.intermediate_size
            states.append(x := x + gated_mlp(h, layer / "feed_forward", inner, config.hidden_act))
        return states

    def rope_op(self) -> AxialRope:
        """The rows take the even frequencies, and the columns take the odd ones."""
        config = self.vision_config
        size = head_size(config.hidden_size, config.num_attention_heads)
        frequencies = blocks.frequencies(config.theta, size)
        order = np.argsort(np.arange(len(frequencies)) % 2, kind="stable")
        return axial_op(size, frequencies[order], order % 2, 2)


def _norm(x: Node, w: Checkpoint) -> Node:
    return rms_norm(x, w.weight(x.width), 1e-5)
