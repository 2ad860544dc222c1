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
    "deepseek_v2": "core.models.deepseek:DeepseekV2",
    "deepseek_v3": "core.models.deepseek:DeepseekV3",
    "gemma2": "core.models.gemma2:Gemma2",
    "gemma3": "core.models.gemma3:Gemma3",
    "gemma3_text": "core.models.gemma3:Gemma3",
    "gemma4": "core.models.gemma4:Gemma4",
    "gemma4_text": "core.models.gemma4:Gemma4",
    "glm4_moe": "core.models.deepseek:Glm4Moe",
    "gpt2": "core.models.gpt2:Gpt2",
    "gpt_oss": "core.models.gpt_oss:GptOss",
    "granitemoehybrid": "core.models.granite:GraniteMoeHybrid",
    "idefics3": "core.models.llama:Llama",
    "lfm2": "core.models.lfm2:Lfm2",
    "llama": "core.models.llama:Llama",
    "llama4": "core.models.llama4:Llama4",
    "llama4_text": "core.models.llama4:Llama4",
    "ministral3": "core.models.mistral:Ministral3",
    "mistral": "core.models.mistral:Mistral",
    "mistral3": "core.models.mistral:Mistral",
    "mixtral": "core.models.moe:Mixtral",
    "nemotron_h": "core.models.nemotron_h:NemotronH",
    "opt": "core.models.opt:Opt",
    "phi3": "core.models.phi3:Phi3",
    "qwen2": "core.models.qwen:Qwen2",
    "qwen2_5_vl": "core.models.qwen:Qwen2",
    "qwen2_vl": "core.models.qwen:Qwen2",
    "qwen3": "core.models.qwen:Qwen3",
    "qwen3_5": "core.models.qwen3_5:Qwen35",
    "qwen3_5_moe": "core.models.qwen3_5:Qwen35Moe",
    "qwen3_5_moe_text": "core.models.qwen3_5:Qwen35Moe",
    "qwen3_5_text": "core.models.qwen3_5:Qwen35",
    "qwen3_moe": "core.models.moe:Qwen3Moe",
    "qwen3_next": "core.models.qwen3_5:Qwen3Next",
    "qwen3_vl": "core.models.qwen:Qwen3Vl",
    "qwen3_vl_moe": "core.models.moe:Qwen3VlMoe",
    "smollm3": "core.models.smollm3:SmolLm3",
    "smolvlm": "core.models.llama:Llama",
}
"""By the `model_type` of config.json. Each is imported only when it is used."""

TOWERS = {
    "gemma3": "core.models.vision.siglip:Gemma3",
    "idefics3": "core.models.vision.siglip:Idefics3",
    "mistral3": "core.models.vision.pixtral:Mistral3",
    "qwen2_5_vl": "core.models.vision.qwen:Qwen25",
    "qwen2_vl": "core.models.vision.qwen:Qwen2",
    "qwen3_5": "core.models.vision.qwen:Qwen35",
    "qwen3_5_moe": "core.models.vision.qwen:Qwen35",
    "qwen3_vl": "core.models.vision.qwen:Qwen3",
    "qwen3_vl_moe": "core.models.vision.qwen:Qwen3",
    "smolvlm": "core.models.vision.siglip:Idefics3",
}
"""The vision towers of the families that take images."""

ENCODERS = {
    "bert": "core.models.bert:Bert",
    "camembert": "core.models.bert:Roberta",
    "distilbert": "core.models.bert:DistilBert",
    "modernbert": "core.models.modernbert:ModernBert",
    "mpnet": "core.models.bert:MpNet",
    "roberta": "core.models.bert:Roberta",
    "xlm-roberta": "core.models.bert:Roberta",
}
"""The families that only embed, score and classify."""
