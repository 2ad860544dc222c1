"""The model families, and the API in which a plugin writes one. See docs/adding-a-model.md.

A family is a pydantic class whose fields are those of its config.json.
"""

from __future__ import annotations

from core.graph.functions import (
    activate,
    attention,
    embed_positions,
    embed_tokens,
    experts,
    layer_norm,
    linear,
    rms_norm,
    rope,
    scale,
    soft_cap,
)
from core.models.base import ActivationName, Model, dense
from core.models.rotary import Rotary
from core.weights.checkpoint import Checkpoint

__all__ = [
    "ActivationName", "Checkpoint", "Model", "Rotary",
    "activate", "attention", "dense", "embed_positions", "embed_tokens", "experts", "layer_norm",
    "linear", "rms_norm", "rope", "scale", "soft_cap",
]  # fmt: skip

FAMILIES = {
    "gemma2": "core.models.gemma2:Gemma2",
    "gemma3": "core.models.gemma3:Gemma3WithVision",
    "gemma3_text": "core.models.gemma3:Gemma3",
    "gpt2": "core.models.gpt2:Gpt2",
    "llama": "core.models.llama:Llama",
    "mistral": "core.models.mistral:Mistral",
    "mixtral": "core.models.moe:Mixtral",
    "opt": "core.models.opt:Opt",
    "phi3": "core.models.phi3:Phi3",
    "qwen2": "core.models.qwen:Qwen2",
    "qwen3": "core.models.qwen:Qwen3",
    "qwen3_moe": "core.models.moe:Qwen3Moe",
    "smollm3": "core.models.smollm3:SmolLm3",
}
"""By the `model_type` of config.json. Each is imported only when it is used."""
