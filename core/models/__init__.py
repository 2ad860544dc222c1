"""The model families, and the API in which a plugin writes one. See docs/adding-a-model.md.

A family is a pydantic class whose fields are those of its config.json.
"""

from __future__ import annotations

from core.graph.functions import (
    activate,
    apply,
    attention,
    causal_conv,
    embed_positions,
    embed_tokens,
    experts,
    gated_delta,
    latent_attention,
    layer_norm,
    linear,
    named_input,
    named_output,
    rms_norm,
    rope,
    route,
    scale,
    scale_by_position,
    scale_columns,
    sigmoid,
    soft_cap,
    ssm_scan,
)
from core.graph.ops import ByColumn, ByHead, ByInner, Op
from core.models.base import ActivationName, Model, dense
from core.models.rotary import Rotary
from core.weights.checkpoint import Checkpoint

__all__ = [
    "ActivationName", "ByColumn", "ByHead", "ByInner", "Checkpoint", "Model", "Op", "Rotary",
    "activate", "apply", "attention", "causal_conv", "dense", "embed_positions", "embed_tokens",
    "experts", "gated_delta", "latent_attention", "layer_norm", "linear", "named_input",
    "named_output", "rms_norm", "rope", "route", "scale", "scale_by_position", "scale_columns",
    "sigmoid", "soft_cap", "ssm_scan",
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
