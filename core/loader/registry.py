"""Which code runs a config: a plugin's model, a built-in family, or transformers."""

from __future__ import annotations

import logging
import pkgutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

import importlib_metadata
from pydantic import ValidationError

from core.config import EngineConfig
from core.errors import BackendError, suggestion
from core.loader import hf_config
from core.models import ENCODERS, FAMILIES, TOWERS
from core.models.base import Model, UnknownVariant
from core.models.multimodal import decoder_type
from core.models.overrides import ROPE_KEYS
from core.models.transformers_config import Fallback
from core.utils.entry_points import InstalledPlugin
from core.utils.locks import TRANSFORMERS
from core.utils.validation import explain

log = logging.getLogger(__name__)

GROUP = "core.models"
READ_ELSEWHERE = {"model_type", "eos_token_id", "auto_map", *hf_config.QUANTISATION_KEYS}
"""Keys of config.json that matter, though no family has a field for them."""
POOLING_CLASSES = (
    "AutoModel",
    "AutoModelForSequenceClassification",
    "AutoModelForTokenClassification",
)
REWARD_CLASSES = "Qwen2ForRewardModel", "Qwen2ForProcessRewardModel"
"""These exist only as their models' own code, and core has their head."""


def open_model(
    folder: Path, given: dict[str, Any], config: EngineConfig, pools: bool = False
) -> tuple[Model | Fallback, dict[str, Any]]:
    """The model that config.json, `given`, describes, and that with the defaults filled in."""
    path = folder / "config.json"
    merged = given | config.hf_overrides
    hf_config.refuse_huge(merged, path)
    name = merged.get("model_type")
    if not isinstance(name, str) or not name:
        raise ValueError(f"{path} names no model_type; pass a model saved by transformers")

    family = None if config.model_impl == "transformers" else _from_plugin(name)
    remote = None if family else _remote_class(merged)
    if not family and not remote and config.model_impl != "transformers":
        decoder = decoder_type(merged | {"text_config": given.get("text_config")})
        family = _built_in(decoder) if decoder in FAMILIES or (pools and name in ENCODERS) else None
    if pools:
        return _open_pooling(family, given, path, config)
    lacking = None
    if family:
        settings = _settings(given, path, config)
        try:
            return _build(family, given, path, config), settings
        except ValidationError as error:
            if not (
                _is_variant(error) and config.model_impl == "auto" and hf_config.is_known(name)
            ):
                raise ValueError(
                    f"core cannot run this config.json: {explain(error)}. If the config is sound, "
                    'try model_impl="transformers"'
                ) from None
            lacking = f"core's {name}: {explain(error)}"
            log.warning("Trying transformers, since in %s", lacking)

    if config.model_impl == "vllm":
        raise ValueError(
            f'model_impl="vllm" allows only the types {", ".join(FAMILIES)} and those of plugins, '
            f"and {path} describes {remote or name!r}; leave it out to try transformers"
        )
    if remote and not config.trust_remote_code:
        raise ValueError(
            f"{config.model} is defined by code of its own ({remote}); read that code, and pass "
            "trust_remote_code=True to run it"
        )
    with TRANSFORMERS.held():
        from transformers import CONFIG_MAPPING  # With the types that this program registered.

    if not remote and name not in CONFIG_MAPPING:
        raise ValueError(
            f"{path} has model_type {name!r}{suggestion(name, FAMILIES)}, which neither core nor "
            f"transformers {hf_config.transformers_version()} knows; upgrade transformers, or use "
            f"one of {', '.join(FAMILIES)}"
        )
    try:
        fallback = Fallback.open(folder, given, config.hf_overrides, remote_code=bool(remote))
    except ValueError as error:
        if lacking is None:
            raise
        raise ValueError(f"In {lacking}. And {error}") from None
    if not remote:  # A model's own code may read any key.
        for key, value in _override_items(config.hf_overrides):
            if not fallback.knows(key, given):
                raise _unused_override(key, value, fallback.settings.keys() - {key})
    return fallback, fallback.settings


def _open_pooling(
    family: type[Model] | None, given: dict[str, Any], path: Path, config: EngineConfig
) -> tuple[Model, dict[str, Any]]:
    """transformers is no fallback here, since core takes only logits from it."""
    merged = given | config.hf_overrides
    if family is None:
        is_forced = config.model_impl == "transformers"
        named = _remote_class(merged) or merged["model_type"]
        why = 'model_impl="transformers" is given' if is_forced else f"{path} describes {named!r}"
        raise ValueError(
            f"{config.model} would embed, score or classify, which only core's own families do, "
            f"and {why}; use an encoder ({', '.join(ENCODERS)}) or a decoder that core defines. "
            'If the model generates text, pass runner="generate"'
        )
    if not _from_plugin(merged["model_type"]):
        _check_own_code(merged, config.model)
    try:
        return _build(family, given, path, config), _settings(given, path, config)
    except ValidationError as error:
        raise ValueError(f"core cannot run this config.json: {explain(error)}") from None


def _check_own_code(config: dict[str, Any], model: str) -> None:
    """An embedder's own code may change a known family's maths, such as which way it looks."""
    classes = config.get("auto_map")
    for kind in POOLING_CLASSES if isinstance(classes, dict) else ():
        name = str(config["auto_map"].get(kind) or "").rpartition(".")[2]
        if not name or name in REWARD_CLASSES:
            continue
        if not hf_config.has_class(name):
            raise ValueError(
                f"{model} is defined by code of its own ({name!r:.100}), which core does not run "
                f"for pooling. If that computes just what {config['model_type']} does, pass "
                'hf_overrides={"auto_map": {}}'
            )
        log.warning("%s runs as transformers defines %s, and not by its own code", model, name)


def open_family(
    given: dict[str, Any], path: Path, config: EngineConfig
) -> tuple[Model, dict[str, Any]]:
    """Like `open_model`, but for a GGUF file, whose weights transformers cannot use."""
    name = (given | config.hf_overrides)["model_type"]
    if config.model_impl == "transformers" or not isinstance(name, str) or name not in FAMILIES:
        raise ValueError(
            f"{path} is a GGUF file, which only core's own families run; leave out "
            "model_impl and any override of model_type"
        )
    hf_config.refuse_huge(given | config.hf_overrides, path)
    settings = _settings(given, path, config)
    try:
        return _build(_built_in(name), given, path, config), settings
    except ValidationError as error:
        raise ValueError(f"core cannot run {path}: {explain(error)}") from None


def _is_variant(error: ValidationError) -> bool:
    """Whether the config is valid, and the family only lacks something, such as an activation."""
    return all(
        each["type"] == "literal_error"
        or isinstance(each.get("ctx", {}).get("error"), UnknownVariant)
        for each in error.errors()
    )


def _settings(given: dict[str, Any], path: Path, config: EngineConfig) -> dict[str, Any]:
    resolved = hf_config.resolve(given, config.hf_overrides, path)
    return resolved | {"max_model_len": config.max_model_len}


def _build(family: type[Model], given: dict[str, Any], path: Path, config: EngineConfig) -> Model:
    """Build the model. Each of `hf_overrides` must change it, or restate a current value."""
    model = family.model_validate(_settings(given, path, config))

    def build(overrides: dict[str, Any]) -> Model | None:
        try:
            update = {"hf_overrides": overrides}
            return family.model_validate(_settings(given, path, config.model_copy(update=update)))
        except ValueError:
            return None

    base = {key: value for key, value in config.hf_overrides.items() if key == "model_type"}
    has_rope = getattr(model, "has_rope", "rope_parameters" in family.model_fields)
    if "text_config" in config.hf_overrides and "text_config" not in given:
        raise _unused_override("text_config", config.hf_overrides["text_config"], ["text_config"])
    items = dict(_override_items(config.hf_overrides))
    for key, value in items.items():
        if key in READ_ELSEWHERE or (key in ROPE_KEYS and has_rope):
            continue
        if _is_for_tower(key, (given | base)["model_type"]):
            continue
        if build({k: v for k, v in items.items() if k != key}) != model:
            continue
        if (plain := build(base)) is None or build(base | {key: value}) != plain:
            continue
        usual = hf_config.resolve(given, base, path)
        usual = given | usual | (usual.get("text_config") or {})
        if value not in (usual.get(key), getattr(plain, key, None)):
            raise _unused_override(key, value, [*usual, *family.model_fields, *ROPE_KEYS])
    return model


def _is_for_tower(key: str, model_type: str) -> bool:
    fields = pkgutil.resolve_name(TOWERS[model_type]).model_fields if model_type in TOWERS else ()
    return key.replace("_token_index", "_token_id") in fields


def _override_items(overrides: dict[str, Any]) -> list[tuple[str, Any]]:
    """The overrides, with those of a nested `text_config` flattened into them."""
    nested = overrides.get("text_config")
    if not isinstance(nested, dict):
        return list(overrides.items())
    return [item for item in (overrides | nested).items() if item[0] != "text_config"]


def _unused_override(key: str, value: Any, known: Collection[str]) -> ValueError:
    hint = "" if key in known else suggestion(str(key), set(known))
    return ValueError(
        f"hf_overrides sets {key!r}{hint} to {value!r:.100}, which would do nothing for this "
        "model; leave it out"
    )


def _remote_class(config: dict[str, Any]) -> str | None:
    """The model's remote-code class, unless transformers has since adopted it, as with Phi-3."""
    match config:
        case {"auto_map": {"AutoModelForCausalLM": str(reference)}, "model_type": name}:
            if not hf_config.is_known(name):  # For a family of ours, the remedy is to upgrade.
                return None if name in FAMILIES else reference
            return None if hf_config.has_class(reference.rpartition(".")[2]) else reference
    return None


def _built_in(model_type: str) -> type[Model]:
    family: type[Model] = pkgutil.resolve_name((FAMILIES | ENCODERS)[model_type])
    return family


def _from_plugin(model_type: str) -> type[Model] | None:
    """Only the plugin for this type is imported, so no other can slow or break the load."""
    points = tuple(importlib_metadata.entry_points(group=GROUP, name=model_type))
    if not points:
        return None
    plugin = InstalledPlugin(model_type, points)
    family = plugin.call_hook("core_model", "model type")
    if not (isinstance(family, type) and issubclass(family, Model)):
        raise BackendError(
            f"{plugin} must have a core_model hook, marked with core.plugin.hookimpl, "
            f"that returns a subclass of core.models.Model; it gave {family!r}"
        )
    log.info("The model type %r comes from the plugin %s", model_type, plugin.distribution)
    return family
