"""The towers built on SigLIP, which takes squares of one size: Idefics3, SmolVLM and Gemma 3."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from pydantic import NonNegativeFloat, model_validator

from core.graph.functions import embed_positions, linear, pick_groups, rms_norm
from core.graph.nodes import Graph, Node
from core.models.base import dense
from core.models.vision import blocks
from core.models.vision.base import Floats, Ints, Tile, VisionModel
from core.models.vision.blocks import Activation, Size
from core.models.vision.decoder import AHEAD, with_lookahead
from core.models.vision.prompt_image import Pixels, PromptImage
from core.weights.checkpoint import Checkpoint


class SiglipConfig(blocks.VitConfig):
    hidden_act: Activation
    layer_norm_eps: NonNegativeFloat

    @property
    def side(self) -> int:
        """In patches. Any pixels beyond the last whole patch are dropped."""
        return self.image_size // self.patch_size


class Siglip(VisionModel):
    vision_config: SiglipConfig

    has_one_size = True
    drops_edges: ClassVar[bool] = False
    """Whether patches may lie beyond the last whole group. They are seen, but give no token."""

    @property
    @abstractmethod
    def group_side(self) -> int: ...

    @property
    def group(self) -> int:
        return self.group_side**2

    @model_validator(mode="after")
    def _check_groups(self) -> Siglip:
        side = self.vision_config.side
        fits = 0 < self.group_side <= side <= 1024
        if not fits or (side % self.group_side and not self.drops_edges):
            raise ValueError(f"{side} patches a side cannot form groups of {self.group_side}")
        return self

    @property
    def order(self) -> Ints:
        """The patches group by group, and then any that are in none."""
        side, each = self.vision_config.side, self.group_side
        covered = side - side % each
        rows, columns = blocks.grouped_coordinates(covered, covered, each).T
        grouped = rows * side + columns
        return np.concatenate([grouped, np.setdiff1d(np.arange(side**2, dtype=np.int32), grouped)])

    @property
    def processor_defaults(self) -> dict[str, Any]:
        tokens = self.tokens(self.vision_config.side**2)
        return {"image_seq_len": tokens, "image_seq_length": tokens}

    def tokens(self, rows: int) -> int:
        return (self.vision_config.side // self.group_side) ** 2

    def max_rows(self, max_model_len: int, processor_kwargs: Mapping[str, Any]) -> int:
        return self.vision_config.side**2

    def measure(self, pixels: Pixels) -> tuple[int, int]:
        config = self.vision_config
        count, _, height, width = blocks.pictures(pixels, config.num_channels).shape
        if {height // config.patch_size, width // config.patch_size} != {config.side}:
            raise blocks.unfit(f"{width} by {height} pixels", f"squares of {config.image_size}")
        return count, config.side**2

    def tiles(self, pixels: Pixels) -> list[Tile]:
        config, order = self.vision_config, self.order
        patches = (
            blocks.grouped_patches(picture, config.patch_size, 1)[order]
            for picture in blocks.pictures(pixels, config.num_channels)
        )
        return [Tile.of({blocks.PIXELS: each}, self) for each in patches]

    def encode(self, w: Checkpoint) -> Node:
        config, eps = self.vision_config, self.vision_config.layer_norm_eps
        x = self.embed(w / "embeddings")
        for layer in blocks.layers(w / "encoder.layers", config.num_hidden_layers):
            h, own = blocks.normed(x, layer / "layer_norm1", eps), layer / "self_attn"
            q, k, v = (dense(h, own / f"{name}_proj", x.width, bias=True) for name in "qkv")
            h = blocks.attend(q, k, v, config.num_attention_heads)
            x = x + dense(h, own / "out_proj", x.width, bias=True)
            h = blocks.normed(x, layer / "layer_norm2", eps)
            parts = layer / "mlp.fc1", layer / "mlp.fc2"
            x = x + blocks.mlp(h, parts, (config.intermediate_size, x.width), config.hidden_act)
        return blocks.normed(x, w / "post_layernorm", eps)

    def embed(self, w: Checkpoint) -> Node:
        config, side = self.vision_config, self.vision_config.side
        x = blocks.embed_patches(w / "patch_embedding", config.hidden_size, config.patch, True)
        table = (w / "position_embedding").weight(side**2, x.width)
        return x + embed_positions(table.take(self.order))


class Idefics3(Siglip):
    """Also SmolVLM. A token is a projection of a square of patches, side by side."""

    scale_factor: Size

    module = "vision_model"

    @property
    def group_side(self) -> int:
        return self.scale_factor

    def forward(self, w: Checkpoint, width: int) -> Node:
        x = pick_groups(self.encode(blocks.module(w, self.module)), self.group)
        return dense(x, blocks.module(w, "connector") / "modality_projection.proj", width, False)


class Gemma3(Siglip):
    """A token is a projection of the mean of a square of patches, and sees all of its picture."""

    mm_tokens_per_image: Size

    module = "vision_tower"
    whole_images = drops_edges = True

    @property
    def group_side(self) -> int:
        return self.vision_config.side // math.isqrt(self.mm_tokens_per_image)

    def forward(self, w: Checkpoint, width: int) -> Node:
        x = self.encode(blocks.module(w, self.module).under("vision_model"))
        x, own = pick_groups(x, self.group, mean=True), blocks.module(w, "multi_modal_projector")
        gain = (own / "mm_soft_emb_norm").weight(x.width)
        x = rms_norm(x, gain, self.vision_config.layer_norm_eps, offset=1.0)
        return linear(x, own.tensor("mm_input_projection_weight", x.width, width).transposed())

    def decoder(self, graph: Graph) -> Graph:
        return with_lookahead(graph)

    def token_inputs(self, length: int, images: Sequence[PromptImage]) -> dict[str, Floats]:
        ahead = np.zeros((length + 1, 1), np.float32)
        for image in images:  # With pan and scan, an image has a run of tokens for each crop.
            for run in image.runs:
                ahead[run, 0] = range(len(run))[::-1]
        return {AHEAD: ahead}
