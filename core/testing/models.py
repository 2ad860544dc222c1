"""Tiny random models, made and saved by transformers, with no network."""

from __future__ import annotations

import copy
import re
from pathlib import Path
from typing import Any

TINY: dict[str, dict[str, Any]] = {
    "llama": {
        "hidden_size": 96,
        "intermediate_size": 136,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
    },
    "opt": {
        "hidden_size": 64,
        "ffn_dim": 136,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 256,
    },
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 256},
}

_WINDOW = {"sliding_window": 11}
_GEMMA = _WINDOW | {"head_dim": 20, "query_pre_attn_scalar": 13}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 24}
_DELTA_NET = {
    "num_hidden_layers": 3, "full_attention_interval": 2, "head_dim": 24,
    "linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 10,
    "linear_value_head_dim": 14,
}  # fmt: skip
_QWEN_EXPERTS = {
    "num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 22,
    "shared_expert_intermediate_size": 27,
}  # fmt: skip
_GROUPED_EXPERTS = {
    "n_routed_experts": 12, "n_group": 3, "topk_group": 2, "num_experts_per_tok": 3,
    "moe_intermediate_size": 22, "routed_scaling_factor": 1.5,
}  # fmt: skip
_DEEPSEEK_EXPERTS = _GROUPED_EXPERTS | {"first_k_dense_replace": 1, "n_shared_experts": 2}
_LATENT = {
    "num_key_value_heads": 6, "q_lora_rank": 28, "kv_lora_rank": 20, "qk_nope_head_dim": 10,
    "qk_rope_head_dim": 6, "v_head_dim": 14,
    "rope_scaling": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
}  # fmt: skip
_LIKE_LLAMA: dict[str, dict[str, Any]] = {
    "mistral": _WINDOW,
    "qwen3": {"head_dim": 20},
    "smollm3": {"no_rope_layer_interval": 2},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0},
    "gemma3_text": _GEMMA | {"sliding_window_pattern": 2},
    "mixtral": {"num_local_experts": 5},
    "qwen3_moe": {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 44},
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": _DELTA_NET | _QWEN_EXPERTS,
    "qwen3_next": _DELTA_NET | _QWEN_EXPERTS | {"mlp_only_layers": [1]},
    "lfm2": {"num_hidden_layers": 3, "full_attn_idxs": [1], "block_multiple_of": 7},
    "gpt_oss": _WINDOW | {
        "head_dim": 20, "intermediate_size": 44, "num_local_experts": 5, "num_experts_per_tok": 2,
        "swiglu_limit": 1.5, "rope_scaling": _YARN | {"truncate": False},
    },
    "gemma4_text": _WINDOW | {
        "num_hidden_layers": 5, "num_kv_shared_layers": 2, "use_double_wide_mlp": True,
        "layer_types": ["sliding_attention"] + ["sliding_attention", "full_attention"] * 2,
        "intermediate_size": 52, "head_dim": 12, "global_head_dim": 24, "attention_k_eq_v": True,
        "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 10,
        "vocab_size_per_layer_input": 340, "enable_moe_block": True, "num_experts": 5,
        "top_k_experts": 2, "moe_intermediate_size": 22, "final_logit_softcapping": 4.0,
    },
    "llama4_text": {
        "num_hidden_layers": 3, "no_rope_layer_interval": 2, "moe_layers": [0, 2], "head_dim": 20,
        "attention_chunk_size": 13, "floor_scale": 7, "attn_scale": 0.3, "num_local_experts": 5,
        "num_experts_per_tok": 2, "intermediate_size": 22, "intermediate_size_mlp": 52,
    },
    "ministral3": {
        "head_dim": 20,
        "rope_parameters": _YARN | {"rope_theta": 1e4, "llama_4_scaling_beta": 0.3},
    },
    "deepseek_v2": _DEEPSEEK_EXPERTS | _LATENT | {"topk_method": "group_limited_greedy"},
    "deepseek_v3": _DEEPSEEK_EXPERTS | _LATENT,
    "glm4_moe": _DEEPSEEK_EXPERTS | {"head_dim": 20, "use_qk_norm": True, "attention_bias": True},
    "granitemoehybrid": {
        "num_hidden_layers": 3, "layer_types": ["mamba", "attention", "mamba"],
        "mamba_expand": 1, "mamba_n_heads": 8, "mamba_n_groups": 2, "mamba_d_state": 10,
        "mamba_chunk_size": 16, "intermediate_size": 22, "shared_intermediate_size": 52,
        "num_local_experts": 5, "embedding_multiplier": 3.0, "attention_multiplier": 0.2,
        "residual_multiplier": 0.7, "logits_scaling": 1.5, "position_embedding_type": "nope",
    },
    "nemotron_h": _GROUPED_EXPERTS | {
        "num_hidden_layers": 5, "hybrid_override_pattern": "M-*EM", "head_dim": 20,
        "mamba_num_heads": 6, "mamba_head_dim": 14, "n_groups": 2, "ssm_state_size": 10,
        "chunk_size": 16, "time_step_limit": [0.2, 1.5], "moe_latent_size": 36,
        "moe_shared_expert_intermediate_size": 27,
    },
}  # fmt: skip
"""What each family adds to the tiny Llama's config, so that its own features have an effect."""


_SPECIAL = {
    "A_log": (-2.0, 1.0),  # Some heads remember for tens of tokens.
    "dt_bias": (0.0, 0.5),
    "D": (1.0, 0.2),
    "linear_attn.norm.weight": (1.0, 0.2),
    "sinks": (1.0, 1.0),
    "e_score_correction_bias": (0.0, 0.1),
    "layer_scalar": (0.8, 0.1),
    "router.scale": (8.0, 1.0),  # It is divided by the square root of the width.
    "per_expert_scale": (1.0, 0.2),
}
"""The mean and the spread of the tensors that are neither matrices, gains nor biases."""
_BY_FAN_IN = re.compile(r"\.gate\.|_gate\.|router|conv|in_proj|mixer|shared_")
_NORMS_ADD_ONE = ("gemma2", "gemma3", "qwen3_5", "qwen3_next")


def tiny_config(family: str) -> dict[str, Any]:
    """A family that is not listed gets Llama's sizes, under Llama's names."""
    tokens = {"vocab_size": 333, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    return tokens | TINY.get(family, TINY["llama"]) | _LIKE_LLAMA.get(family, {})


def tiny_model(family: str, folder: Path, seed: int = 0, **config: Any) -> Any:
    """Save a float32 model with no tokenizer to `folder`, and return it as transformers runs it.

    Every parameter is random, norms and biases too, so that none can be dropped unnoticed.
    """
    from transformers import AutoConfig, AutoModelForCausalLM

    # Only eager attention honours every option, and only eager experts accept every width.
    settings = AutoConfig.for_model(family, **copy.deepcopy(tiny_config(family) | config))
    if hasattr(settings, "_experts_implementation"):
        settings._experts_implementation = "eager"
    model = AutoModelForCausalLM.from_config(settings, attn_implementation="eager")
    randomise(model, seed)
    model.save_pretrained(folder)
    return model.eval()


def randomise(model: Any, seed: int = 0) -> None:
    """Draw every parameter and saved buffer of a model of transformers, at a sensible scale."""
    import torch
    from numpy.random import default_rng

    rng, family = default_rng(seed), model.config.model_type
    buffers = [(name, each) for name, each in model.named_buffers() if name.endswith((*_SPECIAL,))]
    with torch.no_grad():
        for name, tensor in (*model.named_parameters(), *buffers):
            mean, spread = _distribution(family, name, tensor.shape)
            tensor.copy_(torch.as_tensor(rng.normal(mean, spread, tensor.shape)))


def _distribution(family: str, name: str, shape: tuple[int, ...]) -> tuple[float, float]:
    for ending, distribution in _SPECIAL.items():
        if name.endswith(f".{ending}"):
            return distribution
    if family.startswith("gemma4") and name.endswith("q_norm.weight"):
        return 0.4, 0.1  # Nothing else scales its scores.
    if len(shape) < 2:
        return name.endswith("weight") and not family.startswith(_NORMS_ADD_ONE), 0.2
    # Scale a gate or a router by its fan-in, or it would saturate.
    fan = shape[-1] if _BY_FAN_IN.search(name) else min(shape[-2:])
    return 0.0, 1.2 * max(fan, 1) ** -0.5
