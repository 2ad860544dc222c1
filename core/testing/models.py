"""Tiny random models, made and saved by transformers, with no network."""

from __future__ import annotations

import copy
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
_LIKE_LLAMA: dict[str, dict[str, Any]] = {
    "mistral": _WINDOW,
    "qwen3": {"head_dim": 20},
    "smollm3": {"no_rope_layer_interval": 2},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 4.0},
    "gemma3_text": _GEMMA | {"sliding_window_pattern": 2},
    "mixtral": {"num_local_experts": 5},
    "qwen3_moe": {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 44},
}
"""What each family adds to the tiny Llama's config, so that its own features have an effect."""


def tiny_config(family: str) -> dict[str, Any]:
    """A family that is not listed gets Llama's sizes, under Llama's names."""
    tokens = {"vocab_size": 333, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    return tokens | TINY.get(family, TINY["llama"]) | _LIKE_LLAMA.get(family, {})


def tiny_model(family: str, folder: Path, seed: int = 0, **config: Any) -> Any:
    """Save a float32 model with no tokenizer to `folder`, and return it as transformers runs it.

    Every parameter is random, norms and biases too, so that none can be dropped unnoticed.
    """
    import torch
    from numpy.random import default_rng
    from transformers import AutoConfig, AutoModelForCausalLM

    # Only eager attention honours every option, and only eager experts accept every width.
    settings = AutoConfig.for_model(family, **copy.deepcopy(tiny_config(family) | config))
    if hasattr(settings, "_experts_implementation"):
        settings._experts_implementation = "eager"
    model = AutoModelForCausalLM.from_config(settings, attn_implementation="eager")
    rng = default_rng(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_gain = parameter.ndim == 1 and name.endswith("weight") and "gemma" not in family
            # Scale a router by its fan-in, or its top expert would get all of the weight.
            is_router = name.endswith(".gate.weight")
            fan = parameter.shape[-1] if is_router else min(parameter.shape[-2:])
            spread = 0.2 if parameter.ndim == 1 else 1.2 * fan**-0.5
            parameter.copy_(torch.from_numpy(rng.normal(is_gain, spread, parameter.shape)))
    model.save_pretrained(folder)
    return model.eval()
