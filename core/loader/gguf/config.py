"""Rebuilding config.json from a GGUF file's metadata.

Settings that the converter drops get the values that llama.cpp assumes when it runs the file.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from core.loader.gguf.metadata import Hyperparameters, read_keys
from core.loader.gguf.tensors import read_vector
from core.weights.gguf import Contents

Config = dict[str, Any]


def read_hyperparameters(file: Contents) -> Hyperparameters:
    if (kind := file.metadata.get("general.type", "model")) != "model":
        raise ValueError(f"{file.path} is a GGUF file of type {kind!r:.40}; pass one of a model")
    if file.architecture not in ARCHITECTURES:
        raise ValueError(
            f"{file.path} has the architecture {file.architecture!r:.40}. From GGUF, core reads "
            f"only {', '.join(ARCHITECTURES)}; try the model as transformers saves it"
        )
    keys = read_keys(Hyperparameters, file, file.architecture)
    if keys.block_count > len(file.tensors):
        raise ValueError(
            f"{file.path} claims {keys.block_count:,} layers, but holds {len(file.tensors)} "
            "tensors; it is damaged, or only a vocabulary"
        )
    return keys


def read_config(file: Contents, keys: Hyperparameters) -> Config:
    shared = {
        "vocab_size": _rows(file, "token_embd.weight"),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        # Explicitly None, or transformers would fill in the ids of another vocabulary.
        **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"]),
    }
    return shared | ARCHITECTURES[file.architecture](file, keys)


def _rows(file: Contents, name: str) -> int:
    if name not in file.tensors or len(file.tensors[name].shape) < 2:
        raise ValueError(f"{file.path} has no matrix {name}; download it again")
    return file.tensors[name].shape[-2]


def _gpt2(file: Contents, keys: Hyperparameters) -> Config:
    return {
        "model_type": "gpt2",
        "n_embd": keys.embedding_length,
        "n_layer": keys.block_count,
        "n_head": keys.heads,
        "layer_norm_epsilon": keys.epsilon,
        # The converter does not write the model's own values of these two.
        "n_inner": _rows(file, "blk.0.ffn_up.weight"),
        "n_positions": _rows(file, "position_embd.weight"),
    }


def _decoder(model_type: str, file: Contents, keys: Hyperparameters) -> Config:
    config = {
        "model_type": model_type,
        "hidden_size": keys.embedding_length,
        "intermediate_size": keys.feed_forward_length or keys.embedding_length,
        "num_hidden_layers": keys.block_count,
        "num_attention_heads": keys.heads,
        "num_key_value_heads": keys.kv_heads or keys.heads,
        "head_dim": keys.head_size,
        "max_position_embeddings": keys.context_length,
        "rms_norm_eps": keys.rms_epsilon,
        "attention_bias": "blk.0.attn_output.bias" in file.tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in file.tensors,
        "rope_theta": keys.rope_theta,
        "rope_scaling": _rope_scaling(file, keys),
    }
    if keys.rope_dimensions not in (None, keys.head_size):  # Round up: `Rotary` truncates.
        share = (keys.rope_dimensions or 0) / max(keys.head_size, 1)
        config["partial_rotary_factor"] = math.nextafter(share, math.inf)
    return config


def _rope_scaling(file: Contents, keys: Hyperparameters) -> Config | None:
    factor = 1.0 if keys.scaling == "none" else keys.factor or keys.older_factor or 1.0
    original = keys.original_length or keys.context_length
    long, short, always = (
        (read_vector(file, name) * factor).tolist() if name in file.tensors else None
        for name in ("rope_factors_long.weight", "rope_factors_short.weight", "rope_freqs.weight")
    )
    if always:  # Llama 3's scaling, precomputed: a divisor for each frequency, at any length.
        long, short, original = always, always, keys.context_length
    if keys.scaling == "yarn":
        if long or short:
            raise ValueError(f"{file.path} has rope factors on top of YaRN; use the original model")
        return _yarn(keys) | {"factor": factor, "original_max_position_embeddings": original}
    if long or short or keys.scaling == "longrope":
        return {
            "rope_type": "longrope",
            "long_factor": long,
            "short_factor": short,
            "original_max_position_embeddings": original,
            "attention_factor": keys.attn_factor or 1.0,
        }
    return {"rope_type": "linear", "factor": factor} if factor != 1 else None


def _yarn(keys: Hyperparameters) -> Config:
    yarn = {"beta_fast": keys.beta_fast, "beta_slow": keys.beta_slow}
    yarn["attn_factor"] = keys.attn_factor
    # One key holds either YaRN's attention factor, which is at least 1, or a correction to it.
    if either := keys.yarn_attn_factor:
        yarn["attention_factor" if either >= 1 else "attn_factor"] = either
    return {"rope_type": "yarn"} | {name: value for name, value in yarn.items() if value}


def _llama(file: Contents, keys: Hyperparameters) -> Config:
    window = {"sliding_window": keys.window or None}
    if keys.expert_count:
        experts = {
            "num_local_experts": keys.expert_count,
            "num_experts_per_tok": keys.expert_used_count,
        }
        return _decoder("mixtral", file, keys) | window | experts
    return _decoder("mistral" if keys.window else "llama", file, keys) | window


def _phi3(file: Contents, keys: Hyperparameters) -> Config:
    return _decoder("phi3", file, keys) | {
        "sliding_window": keys.window or None,
        "original_max_position_embeddings": keys.original_length or keys.context_length,
    }


def _qwen3_moe(file: Contents, keys: Hyperparameters) -> Config:
    layers = range(keys.block_count)
    dense = [index for index in layers if f"blk.{index}.ffn_gate_inp.weight" not in file.tensors]
    sparse = min(set(layers).difference(dense), default=0)
    return _decoder("qwen3_moe", file, keys) | {
        "num_experts": keys.expert_count,
        "num_experts_per_tok": keys.expert_used_count,
        "moe_intermediate_size": _rows(file, f"blk.{sparse}.ffn_up_exps.weight"),
        "norm_topk_prob": keys.expert_weights_norm,
        "mlp_only_layers": dense,
    }


def _gemma(model_type: str, file: Contents, keys: Hyperparameters, layers_of_27b: int) -> Config:
    is_27b = keys.block_count == layers_of_27b
    config = _decoder(model_type, file, keys) | {
        "query_pre_attn_scalar": keys.embedding_length // keys.heads if is_27b else keys.head_size,
        "final_logit_softcapping": keys.final_logit_softcapping or None,
    }
    slides = keys.window_pattern
    if isinstance(slides, int):
        slides = [not slides or (index + 1) % slides != 0 for index in range(keys.block_count)]
    if keys.window:
        config["sliding_window"] = keys.window
    elif model_type == "gemma3_text":
        slides = [False] * keys.block_count
    if slides is not None:
        config["layer_types"] = ["sliding_attention" if s else "full_attention" for s in slides]
    return config


def _gemma2(file: Contents, keys: Hyperparameters) -> Config:
    cap = {"attn_logit_softcapping": keys.attn_logit_softcapping or None}
    return _gemma("gemma2", file, keys, layers_of_27b=46) | cap


def _gemma3(file: Contents, keys: Hyperparameters) -> Config:
    local = {"rope_local_base_freq": keys.local_rope_theta}
    return _gemma("gemma3_text", file, keys, layers_of_27b=62) | local


ARCHITECTURES: dict[str, Callable[[Contents, Hyperparameters], Config]] = {
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gpt2": _gpt2,
    "llama": _llama,
    "phi3": _phi3,
    "qwen2": lambda file, keys: _decoder("qwen2", file, keys),
    "qwen3": lambda file, keys: _decoder("qwen3", file, keys),
    "qwen3moe": _qwen3_moe,
    "smollm3": lambda file, keys: _decoder("smollm3", file, keys),
}
