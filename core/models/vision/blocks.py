"""The pieces that the towers share."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field

from core.graph.functions import activate, attention, layer_norm, linear, named_input, scale
from core.graph.nodes import Node
from core.graph.ops import EncoderAttention
from core.models.base import ActivationName, dense, head_size
from core.models.vision.base import Floats, Ints, Settings
from core.models.vision.prompt_image import Pixels
from core.weights.checkpoint import Checkpoint
from core.weights.flatten import flattened

PIXELS, COORDINATES = "pixels", "coordinates"
MIN_TOKEN_LIMIT = 4096
"""A tower that takes any size has room for so many tokens, since a request may ask for more."""

Size = Annotated[int, Field(gt=0, le=1 << 16)]
Activation = ActivationName | Literal["quick_gelu"]


def _theta(rope: Any) -> Any:
    return rope.get("rope_theta", 10_000) if isinstance(rope, dict) else rope or 10_000


Theta = Annotated[float, BeforeValidator(_theta), Field(gt=1)]
"""From `rope_parameters` or, in transformers 4, `rope_theta`."""


class VitConfig(Settings):
    """The keys of a vision transformer that SigLIP and Pixtral share."""

    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_channels: Size
    image_size: Size
    patch_size: Size

    @property
    def patch(self) -> tuple[int, ...]:
        return self.num_channels, self.patch_size, self.patch_size


def module(w: Checkpoint, name: str) -> Checkpoint:
    """A part of the model besides its decoder, which is saved under `model` or beside it."""
    inner = w / "model"
    return (w if inner.under(name) is inner else inner) / name


def layers(w: Checkpoint, count: int) -> list[Checkpoint]:
    if w.under(str(count)) is not w:
        raise ValueError(f"The checkpoint has more of {w.prefix[:-1]} than config.json's {count}")
    return [w / index for index in range(count)]


def embed_patches(w: Checkpoint, width: int, patch: tuple[int, ...], bias: bool) -> Node:
    weight = flattened(w.tensor("weight", width, *patch))
    return linear(named_input(PIXELS, math.prod(patch)), weight, w.bias(width) if bias else None)


def normed(x: Node, w: Checkpoint, eps: float) -> Node:
    return layer_norm(x, w.weight(x.width), w.bias(x.width), eps)


def attend(q: Node, k: Node, v: Node, heads: int) -> Node:
    size = head_size(q.width, heads)
    return attention(q, k, v, EncoderAttention(heads, heads, size, size**-0.5))


def mlp(
    x: Node,
    parts: tuple[Checkpoint, Checkpoint],
    widths: tuple[int, int],
    activation: Activation,
    bias: bool = True,
) -> Node:
    h = dense(x, parts[0], widths[0], bias)
    if activation == "quick_gelu":  # It is x * sigmoid(1.702 * x).
        h = scale(activate(scale(h, 1.702), "silu"), 1 / 1.702)
    else:
        h = activate(h, activation)
    return dense(h, parts[1], widths[1], bias)


def frequencies(theta: float, size: int) -> Floats:
    """RoPE's, for `size` dimensions, rounded as in training."""
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
    return np.reciprocal((theta ** exponents.astype(np.float64)).astype(np.float32))


def grouped_coordinates(rows: int, columns: int, side: int) -> Ints:
    """The row and column of each patch, when squares of `side` by `side` come one after another."""
    grid = np.indices((rows, columns), np.int32).reshape(2, rows // side, side, -1, side)
    return grid.transpose(1, 3, 2, 4, 0).reshape(-1, 2)


def grouped_patches(image: NDArray[Any], patch: int, side: int) -> Floats:
    """[channels, height, width] as a row for each patch, in the order of `grouped_coordinates`."""
    channels, rows, columns = len(image), *(n // (patch * side) for n in image.shape[1:])
    whole = image[:, : rows * side * patch, : columns * side * patch]
    parts = whole.reshape(channels, rows, side, patch, columns, side, patch)
    ordered = np.ascontiguousarray(parts.transpose(1, 4, 2, 5, 0, 3, 6), np.float32)
    return ordered.reshape(-1, channels * patch * patch)


def pictures(pixels: Pixels, channels: int) -> NDArray[Any]:
    """`pixel_values` as [pictures, channels, height, width]."""
    values = pixels["pixel_values"]
    if values.ndim < 3 or values.shape[-3] != channels:
        raise unfit(f"values of shape {list(values.shape)}", f"{channels} channels")
    return values.reshape(-1, *values.shape[-3:])


def unfit(found: str, wanted: str) -> ValueError:
    return ValueError(
        f"The image processor gave {found}, but the model takes {wanted}; "
        "correct mm_processor_kwargs"
    )


def longest_edge(processor_kwargs: Mapping[str, Any]) -> int | None:
    """The processor's bound on an image's size, if `mm_processor_kwargs` sets it."""
    nested = processor_kwargs.get("images_kwargs")
    given = {**processor_kwargs, **(nested if isinstance(nested, dict) else {})}
    match given:
        case {"max_pixels": int(bound) | float(bound)} if math.isfinite(bound):
            return int(bound)
        case {"size": {"longest_edge": int(bound) | float(bound)}} if math.isfinite(bound):
            return int(bound)
    return None
