"""adapter_config.json: the settings that core applies, and the variants that it refuses."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Annotated

import regex
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationError

from core.loader.hub import ADAPTER_CONFIG
from core.utils.json_files import read_object
from core.utils.validation import explain

CONFIG = ADAPTER_CONFIG
MERGE_WITH_PEFT = "merge it with peft's merge_and_unload(), and load the saved result as the model"
PATTERN_SECONDS = 1.0
FULL_NAME = regex.compile(r"(?:[a-zA-Z_]\w*\.)*\d+(?:\.\w+)+")

Rank = Annotated[int, Field(ge=1, le=1 << 20)]

WITHOUT_EFFECT = frozenset({
    "astra_config", "auto_mapping", "bias", "corda_config", "ensure_weight_tying", "eva_config",
    "fan_in_fan_out", "inference_mode", "layers_pattern", "loftq_config",
    "lora_bias", "lora_dropout", "lora_ga_config", "megatron_config", "megatron_core",
    "merge_weights", "modules_to_tie", "peft_version", "qalora_group_size", "runtime_config",
    "target_modules_to_tie", "velora_config",
})  # fmt: skip
"""Keys that matter only to training, or whose effect shows in which tensors were saved."""
VARIANTS = {
    "alora_invocation_tokens": "an activated LoRA (aLoRA), which applies only after certain tokens",
    "arrow_config": "Arrow, which routes among several adapters",
    "layer_replication": "a model with repeated layers",
    "use_qalora": "QA-LoRA",
}
"""What peft itself cannot merge into the same base model."""
SAME_BASE_INITS = {"gaussian", "eva", "orthogonal", "mica", "nora"}
"""The values of `init_lora_weights` that leave the base model as it was."""


class Settings(BaseModel):
    """The defaults are peft's."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    base_model_name_or_path: str | None = None
    revision: str | None = None
    task_type: str | None = None
    r: Rank = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    use_dora: bool = False
    init_lora_weights: bool | str = True
    rank_pattern: dict[str, Rank] = {}
    alpha_pattern: dict[str, float] = {}
    target_modules: list[str] | str = []
    exclude_modules: list[str] | str = []
    target_parameters: list[str] = []
    layers_to_transform: list[int] | int | None = None
    modules_to_save: list[str] = []
    trainable_token_indices: list[NonNegativeInt] | dict[str, list[NonNegativeInt]] = []

    @cached_property
    def _patterns(self) -> tuple[Patterns, Patterns]:
        return Patterns(self.rank_pattern), Patterns(self.alpha_pattern)

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        ranks, alphas = self._patterns
        rank, alpha = int(ranks.get(module, self.r)), alphas.get(module, self.lora_alpha)
        return rank, alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def saves_whole(self, tensor: str) -> bool:
        return any(f"{module}." in tensor for module in self.modules_to_save)

    def trained_tokens(self, module: str) -> list[int]:
        if isinstance(tokens := self.trainable_token_indices, list):
            return tokens
        return next((own for name, own in tokens.items() if module.endswith(name)), [])


def ends_with_any(name: str, endings: list[str]) -> bool:
    """Whether a list in the settings names a module or a parameter."""
    return any(f".{name}".endswith(f".{ending}") for ending in endings)


class Patterns:
    """Values by a pattern for a module's name from some dot on. The first that matches counts."""

    def __init__(self, values: Mapping[str, float]) -> None:
        self._values = list(values.values())
        # Some methods list every module, so such names are looked up and not tried in turn.
        self._names = {key: i for i, key in enumerate(values) if FULL_NAME.fullmatch(key)}
        self._others = {key: i for i, key in enumerate(values) if key not in self._names}

    def get(self, module: str, default: float) -> float:
        parts = module.split(".")
        endings = (".".join(parts[start:]) for start in range(len(parts)))
        found = [self._names[ending] for ending in endings if ending in self._names]
        found += [i for pattern, i in self._others.items() if _matches(pattern, module)]
        return self._values[min(found)] if found else default


def _matches(pattern: str, module: str) -> bool:
    try:
        return bool(regex.fullmatch(rf"(?:.*\.)?(?:{pattern})", module, timeout=PATTERN_SECONDS))
    except (regex.error, RecursionError, TimeoutError) as error:
        raise ValueError(
            f"the pattern {pattern!r:.100} in {CONFIG} cannot be used ({error}); correct it"
        ) from None


def read_settings(folder: Path) -> Settings:
    given = {key: value for key, value in read_object(folder / CONFIG).items() if value is not None}
    if (kind := given.pop("peft_type", "LORA")) != "LORA":
        raise ValueError(
            f"its peft_type is {kind!r:.40}, and core applies only LORA; if its method allows, "
            + MERGE_WITH_PEFT
        )
    for key in sorted(given.keys() - Settings.model_fields.keys() - WITHOUT_EFFECT):
        if given[key] and key in VARIANTS:
            raise ValueError(
                f"{key} makes it {VARIANTS[key]}; core cannot apply that, so run it with peft"
            )
        if given[key]:
            raise ValueError(
                f"it sets {key!r:.60}, which core cannot apply. Remove that from {CONFIG} if it "
                f"does not change the output, or else {MERGE_WITH_PEFT}"
            )
    try:
        settings = Settings.model_validate(given)
    except ValidationError as error:
        raise ValueError(f"in {CONFIG}, {explain(error)}") from None
    if isinstance(init := settings.init_lora_weights, str) and init.lower() not in SAME_BASE_INITS:
        raise ValueError(
            f"init_lora_weights={init!r:.40} changed the base model before training. Save it with "
            f"peft's path_initial_model_for_weight_conversion, or {MERGE_WITH_PEFT}"
        )
    return settings
