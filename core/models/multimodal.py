"""Finding the decoder in a checkpoint that wraps it with towers for images or sound."""

from __future__ import annotations

from typing import Any

from core.weights.checkpoint import Checkpoint

WRAPPERS = {
    "gemma3", "gemma4", "idefics3", "llama4", "mistral3", "qwen2_5_vl", "qwen2_vl", "qwen3_5",
    "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe", "smolvlm",
}  # fmt: skip
"""The values of `model_type` whose `text_config` describes the decoder."""

UNREAD = (
    "audio_tower", "connector", "embed_audio", "embed_vision", "multi_modal_projector",
    "vision_model", "vision_tower", "visual", "mtp",
)  # fmt: skip
"""What is no part of the decoder: the towers, and the head for multi-token prediction (MTP)."""


def decoder_type(config: dict[str, Any]) -> str:
    """The type whose family runs a config. Three wrap a decoder of any type."""
    match config:
        case {
            "model_type": "idefics3" | "mistral3" | "smolvlm",
            "text_config": {"model_type": str(inner)},
        }:
            return inner
    return str(config["model_type"])


def with_text_config(config: dict[str, Any]) -> dict[str, Any]:
    """Qwen2-VL and Qwen2.5-VL were published with their decoder's keys beside the others."""
    if config.get("model_type") not in ("qwen2_5_vl", "qwen2_vl") or config.get("text_config"):
        return config
    outer = "model_type", "text_config", "vision_config", "quantization_config"
    return config | {"text_config": {k: v for k, v in config.items() if k not in outer}}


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

    The decoder is `model`, `model.language_model`, `model.text_model` or `language_model.model`.
    """
    w.skip(*UNREAD, *(f"model.{name}" for name in UNREAD))
    text = w.under("model").under("language_model").under("text_model")
    return text.under("model"), (text if "lm_head.weight" in text else w) / "lm_head"
