"""An adapter's tensors, sorted by what each does to the base model."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from core.graph.lora import LowRank
from core.loader.adapters.names import in_tower
from core.loader.adapters.settings import (
    CONFIG,
    MERGE_WITH_PEFT,
    Settings,
    ends_with_any,
    read_settings,
)
from core.loader.hub import ModelSource
from core.weights.checkpoint import Checkpoint
from core.weights.dtypes import STORAGE
from core.weights.progress import uncounted
from core.weights.weight import Weight

WEIGHT_FILES = "adapter_model.safetensors", "adapter_model.bin"
MAX_NAME = 1024
PREFIX = "base_model.model."
PART = re.compile(
    r"(.+?)((?:\.base_layer)*)\.(lora_[AB]|lora_embedding_[AB]|lora_magnitude_vector)"
    r"(?:\.default)?(\.weight|\.bias)?"
)
"""A module, the wrappers that peft nests if it adapts several of its parameters, and a part."""
TOKENS = ".token_adapter.trainable_tokens_delta"
FROZEN = re.compile(r"(?:\.token_adapter)?\.base_layer(?=\.)")
LAYER = re.compile(r".*?\.(\d{1,9})\.(.*)\.weight")
TRAINING_STATE = ".lora_velora_embed"
STACKS = "gate_up_proj", "up_proj", "down_proj"
"""The parameters of a module of experts, in the order in which peft wraps them."""


@dataclass(frozen=True)
class Factors:
    """What LoRA trained for one matrix, or for one stack of experts' matrices."""

    a: Weight
    b: Weight
    rank: int
    scale: float
    is_embedding: bool
    is_stack: bool
    magnitude: Weight | None
    """DoRA's length of each output's row."""
    bias: Weight | None

    def read(self) -> LowRank:
        with np.errstate(all="ignore"):
            up = finite(self.b) * np.float32(self.scale)
        if not np.isfinite(up).all():
            raise ValueError(f"{self.b.name} overflows at a scale of {self.scale}; check {CONFIG}")
        return LowRank(finite(self.a), up)


@dataclass(frozen=True)
class SavedAdapter:
    """Each dict goes by the name, in the model that was trained, of the tensor that changes."""

    settings: Settings
    factors: dict[str, Factors] = field(default_factory=dict)
    whole: dict[str, Weight] = field(default_factory=dict)
    """Tensors that were saved whole: `modules_to_save`, biases and embedding layers."""
    token_rows: dict[str, Weight] = field(default_factory=dict)
    """New values of the rows in `trainable_token_indices`."""


@contextlib.contextmanager
def naming(adapter: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise ValueError(f"The adapter {adapter!r:.200} cannot be used: {error}") from None


def finite(weight: Weight) -> NDArray[np.float32]:
    with uncounted():
        values = weight.read_float32()
    if not np.isfinite(values).all():
        raise ValueError(
            f"{weight.name} holds NaN or infinity, as after a training run that diverged; use an "
            "earlier checkpoint"
        )
    return values


def weight_file(source: ModelSource, folder: Path) -> Path:
    """The file of tensors, which is downloaded if need be."""
    if not (folder / CONFIG).is_file():
        inner = max(folder.glob(f"*/{CONFIG}"), default=None)
        example = f", such as {inner.parent}" if inner else ""
        raise ValueError(f"there is no {CONFIG}; pass a folder that peft saved{example}")
    for name in WEIGHT_FILES:
        if (folder / name).is_file():
            return folder / name
    for name in WEIGHT_FILES:
        if (path := source.file(folder, name)).is_file():
            return path
    raise ValueError(
        f"there is no {' or '.join(WEIGHT_FILES)}; pass a folder that peft saved. A whole model's "
        f"folder must not hold an {CONFIG}"
    )


def read_adapter(path: Path) -> SavedAdapter:
    """`path` is the file of tensors, of which only the table of contents is read."""
    saved, checkpoint = SavedAdapter(read_settings(path.parent)), Checkpoint.open([path])
    parts: dict[tuple[str, int], dict[str, Weight]] = {}
    for key, stored in checkpoint.tensors.items():
        if stored.dtype not in STORAGE or not 1 <= len(stored.shape) <= 3 or 0 in stored.shape:
            raise ValueError(
                f"{key:.200} is {stored.dtype} of shape {list(stored.shape)}, which core cannot "
                "apply; save the adapter in float32, bfloat16 or float16"
            )
        if len(key) > MAX_NAME or stored.span < math.prod(stored.shape):
            raise ValueError(f"{key:.200} is no tensor that peft saves; save the adapter again")
        name, weight = key.removeprefix(PREFIX), checkpoint.tensor(key, *stored.shape)
        if found := PART.fullmatch(name):
            place = found[1], found[2].count(".")
            parts.setdefault(place, {})[found[3] + ".bias" * (found[4] == ".bias")] = weight
        elif name.endswith(TOKENS):
            saved.token_rows[name.removesuffix(TOKENS) + ".weight"] = weight
        elif ".lora_" in name and not name.endswith(TRAINING_STATE):
            raise ValueError(f"{key:.200} is no part of plain LoRA or DoRA; {MERGE_WITH_PEFT}")
        elif ".lora_" not in name:
            saved.whole[FROZEN.sub("", name)] = weight
    for (module, depth), own in parts.items():
        name, factors = _factors(module, depth, own, saved.settings)
        saved.factors[name] = factors
    if not checkpoint.tensors:
        raise ValueError(f"{path.name} holds no tensors; gather any shards before peft saves it")
    return saved


def check_depth(saved: SavedAdapter, base: Iterable[str]) -> None:
    """Every shape may fit a model with other layers, whose tensors are named in `base`."""
    settings, targets = saved.settings, saved.settings.target_modules
    if isinstance(targets, str) or settings.exclude_modules:
        return

    def depth(names: Iterable[str]) -> int:
        layers = filter(None, (LAYER.fullmatch(name) for name in names if not in_tower(name)))
        return max((int(x[1]) + 1 for x in layers if ends_with_any(x[2], targets)), default=0)

    own, others = depth(saved.factors), depth(base)
    if own and others and own != others and settings.layers_to_transform in (None, []):
        raise ValueError(
            f"it is for another base model, with {own} layers and not {others}. If it is meant to "
            f"leave some alone, list the others as layers_to_transform in {CONFIG}"
        )


def _factors(
    module: str, depth: int, parts: dict[str, Weight], settings: Settings
) -> tuple[str, Factors]:
    is_embedding = "lora_embedding_A" in parts
    names = [f"lora_{'embedding_' * is_embedding}{letter}" for letter in "AB"]
    names += ["lora_magnitude_vector"] * settings.use_dora
    if missing := [name for name in names if name not in parts]:
        raise ValueError(f"{module:.200} has no {missing[0]}; save the adapter again")
    if extra := sorted(parts.keys() - {*names, "lora_B.bias"}):
        raise ValueError(f"{module:.200} has a {extra[0]} that {CONFIG} does not call for")
    a, b = parts[names[0]], parts[names[1]]
    if len(a.shape) != 2 or len(b.shape) != 2:
        raise ValueError(f"{module:.200} is no linear layer or embedding; {MERGE_WITH_PEFT}")

    parameter = _parameter(module, depth, settings)
    rank, scale = settings.rank_and_scale(f"{module}.{parameter}" if parameter else module)
    is_stack = parameter in STACKS
    if a.shape[0] != b.shape[1] or (a.shape[0] % rank if is_stack else a.shape[0] != rank):
        raise ValueError(
            f"{module:.200} has factors of {list(b.shape)} and {list(a.shape)}, but {CONFIG} gives "
            f"it rank {rank}; use the {CONFIG} that was saved with them"
        )
    extras = parts.get("lora_magnitude_vector"), parts.get("lora_B.bias")
    factors = Factors(a, b, rank, scale, is_embedding, is_stack, *extras)
    return f"{module}.{parameter or 'weight'}", factors


def _parameter(module: str, depth: int, settings: Settings) -> str | None:
    """Which of `target_parameters` a wrapper adapts. The first one's wrapper is the innermost."""
    leaves = (*STACKS, "weight") if module.endswith("experts") else ("weight",)
    own = [leaf for leaf in leaves if ends_with_any(f"{module}.{leaf}", settings.target_parameters)]
    if depth >= max(len(own), 1):
        raise ValueError(
            f"{module:.200} has factors for a parameter that core cannot adapt; {MERGE_WITH_PEFT}"
        )
    return own[-1 - depth] if own else None
