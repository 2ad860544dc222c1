"""Applying `hf_overrides` to config.json, whichever way each of them spells its RoPE settings."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from core.models.multimodal import with_text_config

Config = dict[str, Any]

ROPE_KEYS = ("rope_theta", "rope_scaling", "rope_parameters")


def overridden(config: Config, override: Config) -> Config:
    """The overridden config, with RoPE in transformers 4's spelling, which every version reads."""
    if config.get("model_type") in ("gemma4", "gemma4_text"):  # It has no keys in that spelling.
        return in_decoder(config, override, _change_ropes_by_layer)
    is_gemma3 = config.get("model_type") in ("gemma3", "gemma3_text")
    change = functools.partial(_change, _two_older_ropes if is_gemma3 else _older_rope)
    towers = config.get("vision_config"), override.get("vision_config")
    changed = in_decoder(with_text_config(config), override, change)
    if all(isinstance(each, dict) for each in towers):
        changed["vision_config"] = config["vision_config"] | override["vision_config"]
    return changed


def in_decoder(
    config: Config, override: Config, change: Callable[[Config, Config], Config]
) -> Config:
    """`change(config, override)`, or the same of the `text_config` that describes its decoder."""
    text, nested = config.get("text_config"), override.get("text_config", {})
    if not isinstance(text, dict):
        return change(config, override)
    if not isinstance(nested, dict):
        raise ValueError(f"text_config={nested!r} in hf_overrides must be a dict")
    inner = {k: v for k, v in override.items() if k not in ("model_type", "text_config")}
    outer = {k: v for k, v in override.items() if k not in ROPE_KEYS}
    return config | outer | {"text_config": change(text, inner | nested)}


def is_by_layer(rope: Any) -> bool:
    return isinstance(rope, dict) and any(isinstance(each, dict) for each in rope.values())


def no_single_rope() -> ValueError:
    return ValueError(
        "This model has no single rope to override; give all of its rope_parameters in hf_overrides"
    )


def _change(respell: Callable[[Config], Config], config: Config, override: Config) -> Config:
    override = respell(override)
    changed = respell(config) | override
    if is_by_layer(changed.get("rope_parameters")) and {"rope_theta", "rope_scaling"} & {*override}:
        raise no_single_rope()
    return changed


def _change_ropes_by_layer(config: Config, override: Config) -> Config:
    is_single = "rope_parameters" in override and not is_by_layer(override["rope_parameters"])
    if is_single or {"rope_theta", "rope_scaling"} & {*override}:
        raise no_single_rope()
    return config | override


def _older_rope(config: Config, theta: str = "rope_theta", scaling: str = "rope_scaling") -> Config:
    older, rope = dict(config), config.get("rope_parameters")
    if isinstance(rope, dict) and not is_by_layer(rope):
        rope = dict(older.pop("rope_parameters"))
        for key, name in ("rope_theta", theta), ("partial_rotary_factor", "partial_rotary_factor"):
            if key in rope:
                older[name] = rope.pop(key)
        if rope:
            older[scaling] = rope
    if isinstance(rope := older.get(scaling), dict) and "type" in rope:
        older[scaling] = {"rope_type": rope["type"]} | rope  # Gemma 3's config reads only this.
    return older


def _two_older_ropes(config: Config) -> Config:
    """Respell Gemma 3's two RoPEs. `rope_local_scaling` is core's key: transformers 4 has none."""
    if not is_by_layer(ropes := config.get("rope_parameters", {})):
        return _older_rope(config)
    config = _older_rope(config | {"rope_parameters": ropes.get("full_attention") or {}})
    local = config | {"rope_parameters": ropes.get("sliding_attention") or {}}
    return _older_rope(local, "rope_local_base_freq", "rope_local_scaling")
