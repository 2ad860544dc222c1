"""Checkpoints that wrap a decoder with towers for images or sound. core runs only their text."""

from __future__ import annotations

from typing import Any

from core.weights.checkpoint import Checkpoint

WRAPPERS = {
    "gemma3", "gemma4", "llama4", "mistral3", "qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe",
}  # fmt: skip
"""The values of `model_type` whose `text_config` describes the decoder."""

UNREAD = (
    "audio_tower", "embed_audio", "embed_vision", "multi_modal_projector", "vision_model",
    "vision_tower", "visual", "mtp",
)  # fmt: skip
"""The towers, and the head for multi-token prediction (MTP)."""


def decoder_type(config: dict[str, Any]) -> str:
    """The type whose family runs a config. Only `mistral3` wraps a decoder of any type."""
    match config:
        case {"model_type": "mistral3", "text_config": {"model_type": str(inner)}}:
            return inner
    return str(config["model_type"])


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """The config of the decoder alone, under the wrapper's `model_type`."""
    if config.get("model_type") not in WRAPPERS:
        return config
    keys = ["model_type", "max_model_len"]
    if config["model_type"] != "llama4":  # Its LM head lies inside the decoder.
        keys.append("tie_word_embeddings")
    outer = {key: config[key] for key in keys if config.get(key) is not None}
    text = config["text_config"]
    if config["model_type"] in ("qwen3_5", "qwen3_5_moe") and text.get("tie_word_embeddings"):
        return {**text, **outer, "tie_word_embeddings": True}  # As `AutoModelForCausalLM` has it.
    return {**text, **outer}


def locate_text(w: Checkpoint) -> tuple[Checkpoint, Checkpoint]:
    """Where a checkpoint keeps its decoder and its LM head, whether or not it has towers.

    The decoder is `model`, `model.language_model` or `language_model.model`.
    """
    w.skip(*UNREAD, *(f"model.{name}" for name in UNREAD))
    text = w.under("model").under("language_model")
    return text.under("model"), (text if "lm_head.weight" in text else w) / "lm_head"
