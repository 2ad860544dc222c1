"""Admitting the adapter that a request names, for the slots of an engine with `enable_lora`."""

from __future__ import annotations

import functools
import logging
import threading
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

import numpy as np
import xxhash

from core.config import EngineConfig
from core.graph.lora import AS_MODEL, LinearModule, LowRank, linear_modules
from core.graph.nodes import Graph
from core.loader.adapters.names import in_tower
from core.loader.adapters.saved import (
    Factors,
    SavedAdapter,
    check_depth,
    naming,
    read_adapter,
    weight_file,
)
from core.loader.adapters.settings import CONFIG, Settings
from core.loader.hub import ModelSource
from core.loader.updates.names import HEAD, common_form
from core.lora_request import LoRARequest
from core.weights.weight import Weight, quantized_bytes

log = logging.getLogger(__name__)

REMEMBERED = 4096
FLOAT16_STEP = 2.0**-24
"""A bfloat16 value moves by less than this as it becomes float16, and only a tiny one moves."""


@dataclass(frozen=True)
class Adapter:
    """An adapter that fits the model. Its values stay in its file until a slot is filled."""

    name: str = field(compare=False)
    digest: bytes
    """A hash of what it adds to the model."""
    path: Path
    images_refusal: str | None = None
    """Why a prompt that uses it may not have images, or None if it may."""

    def read(self, modules: Collection[str]) -> dict[str, LowRank]:
        with naming(self.name):
            try:
                factors = _decoder_factors(_nonzero(read_adapter(self.path)))
            except FileNotFoundError as error:
                raise ValueError(
                    f"{error.filename} was removed while the request waited; keep an adapter's "
                    "files in place while it is in use"
                ) from None
            if _digest(factors) != self.digest:
                raise ValueError("its files changed while the request waited; send it again")
        names = ((module, common_form(f"{module}.weight")) for module in modules)
        return {module: factors[name] for module, name in names if name in factors}


class LoadedModel(Protocol):
    @property
    def graph(self) -> Graph: ...


class AdapterLoader:
    """Any thread may use it. An adapter is read again only if its files have changed."""

    def __init__(self, model: LoadedModel, config: EngineConfig) -> None:
        self._config = config
        self._modules = _by_weight(linear_modules(model.graph))
        self._targets = _by_weight(linear_modules(model.graph, config.lora_target_modules or None))
        self._weights = {common_form(weight.name): weight for weight in model.graph.weights}
        if head := self._modules.get(HEAD):
            self._weights[HEAD] = head.matrices[0]
        self._downloaded: dict[str, Path] = {}
        self._lock_of = functools.lru_cache(REMEMBERED)(lambda path: threading.Lock())
        self._remembered = functools.lru_cache(REMEMBERED)(lambda path, stamps: self._admit(path))

    def get(self, request: LoRARequest) -> Adapter:
        with naming(request.lora_name), self._lock_of(request.lora_path):
            path = self._locate(request)
            stamps = _settled_stamps(path)
            adapter = self._remembered(path, stamps) if stamps else self._admit(path)
        return replace(adapter, name=request.lora_name)

    def _locate(self, request: LoRARequest) -> Path:
        name, config = request.lora_path, self._config
        source = ModelSource(name, None, config.download_dir, config.hf_token)
        if source.is_local:
            return weight_file(source, source.fetch([CONFIG]))
        if Path(name).expanduser().exists():
            raise ValueError(f"{name} is a file; pass the folder that holds {CONFIG}")
        if request.load_inplace or name not in self._downloaded:
            self._downloaded[name] = weight_file(source, source.fetch([CONFIG]))
        return self._downloaded[name]

    def _admit(self, path: Path) -> Adapter:
        saved = read_adapter(path)
        self._refuse_unslotted(saved)
        for name, weight in saved.whole.items():
            self._check_whole(name, weight, saved.settings)
        nonzero = _nonzero(saved)
        decoder = {name: each for name, each in saved.factors.items() if not in_tower(name)}
        for name, factors in decoder.items():
            self._check_fit(name, factors, name in nonzero)
        check_depth(saved, self._modules)
        rank, limit = max((f.rank for f in decoder.values()), default=0), self._config.max_lora_rank
        if rank > limit:
            raise ValueError(
                f"it has rank {rank}, above max_lora_rank={limit}; raise that to {rank}"
            )
        refusal = None
        if tower := next(filter(in_tower, nonzero), None):
            refusal = f"This adapter changes {tower:.200}, so it takes only text; {AS_MODEL}"
            log.warning("%s changes %.200s: it serves only prompts without images", path, tower)
        return Adapter("", _digest(_decoder_factors(nonzero)), path, refusal)

    def _refuse_unslotted(self, saved: SavedAdapter) -> None:
        factors = saved.factors.values()
        features = {
            "use_dora": saved.settings.use_dora,
            "lora_bias": any(each.bias for each in factors),
            "trainable_token_indices": saved.token_rows,
            "LoRA on an embedding": any(each.is_embedding for each in factors),
            "target_parameters on experts": any(each.is_stack for each in factors),
        }
        if used := [name for name, is_used in features.items() if is_used]:
            raise ValueError(f"it has {used[0]}, which enable_lora cannot apply; {AS_MODEL}")

    def _check_whole(self, name: str, weight: Weight, settings: Settings) -> None:
        """peft saves frozen embeddings beside an adapter of the LM head. They change nothing."""
        base = self._weights.get(common_form(name))
        if base and base.shape == weight.shape:
            if _same_values(base, weight):
                return
            if weight.name.endswith(".base_layer.weight"):
                if not quantized_bytes(base):
                    raise ValueError(
                        f"its copy of {name:.200} differs from the base model's. If only training "
                        "in another precision did that, save it with save_embedding_layers=False; "
                        f"or else {AS_MODEL}"
                    )
                log.warning("Using the quantised %s, not an adapter's frozen copy", base.name)
                return
        if settings.saves_whole(name):
            cause = "modules_to_save"
        else:
            cause = "a trained bias" if name.endswith("bias") else "a saved layer"
        raise ValueError(
            f"it replaces {name:.200} ({cause}), which enable_lora cannot apply; {AS_MODEL}"
        )

    def _check_fit(self, name: str, factors: Factors, has_effect: bool) -> None:
        key, module = common_form(name), name.removesuffix(".weight")
        shape, config = (factors.b.shape[0], factors.a.shape[1]), self._config
        if key in self._modules and self._modules[key].shape != shape:
            raise ValueError(
                f"it is for another base model: its {module:.200} is {list(shape)}, and that of "
                f"{config.model} is {list(self._modules[key].shape)}"
            )
        if not has_effect or key in self._targets:
            return
        if key in self._modules:
            raise ValueError(f"it changes {module:.200}; add that to lora_target_modules")
        if key in self._weights or ".experts." in key:
            raise ValueError(
                f"it changes {module:.200}, which is not run as a linear layer of its own and so "
                f"has no slots; {AS_MODEL}"
            )
        raise ValueError(f"it is for another base model: {config.model} has no {module:.200}")


def _by_weight(modules: Mapping[str, LinearModule]) -> dict[str, LinearModule]:
    return {common_form(f"{name}.weight"): module for name, module in modules.items()}


def _nonzero(saved: SavedAdapter) -> dict[str, LowRank]:
    """Layers that training never reached, such as a tower's with text, still add zero."""
    values = {name: factors.read() for name, factors in saved.factors.items()}
    return {name: each for name, each in values.items() if each.up.any() and each.down.any()}


def _decoder_factors(factors: Mapping[str, LowRank]) -> dict[str, LowRank]:
    return {common_form(name): each for name, each in factors.items() if not in_tower(name)}


def _digest(factors: Mapping[str, LowRank]) -> bytes:
    state = xxhash.xxh3_128()
    for name, each in sorted(factors.items()):
        state.update(repr((name, each.down.shape, each.up.shape)).encode())
        for values in each:
            state.update(values.data)
    return state.digest()


def _same_values(a: Weight, b: Weight) -> bool:
    pairs = zip(a.strips(), b.strips(), strict=True)
    gaps = (np.abs(x.read_float32() - y.read_float32()).max() for (_, x), (_, y) in pairs)
    return all(gap < FLOAT16_STEP for gap in gaps)


def _settled_stamps(path: Path) -> tuple[object, ...] | None:
    """What changes whenever the adapter's files do.

    It is None just after a write, since another within one tick of the clock would not show.
    """
    files = [each.stat() for each in (path, path.with_name(CONFIG))]
    for file in files:
        tick = 0.02 if file.st_ctime_ns % 10**9 else 2
        if abs(time.time() - file.st_ctime) < tick:
            return None
    return tuple((file.st_ino, file.st_size, file.st_mtime_ns, file.st_ctime_ns) for file in files)
