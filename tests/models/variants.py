"""The variants of each family that are held against transformers."""

import json

import pytest
import transformers
from transformers import CONFIG_MAPPING

from core import LLM

MODERN = int(transformers.__version__.partition(".")[0]) >= 5
ORIGINAL = 24
"""The length that scaled ropes were trained on. The windows are shorter still."""

ODD = {"hidden_size": 60, "intermediate_size": 77, "vocab_size": 335}
"""Six heads of 10."""
LINEAR = {"rope_type": "linear", "factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": ORIGINAL}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
WINDOWS = {"use_sliding_window": True, "sliding_window": 11}
NEWER_WINDOW = {"sliding_window": 11} if MODERN else {}
"""For families in which transformers 4.44 heeds a window only under flash attention."""
THREE = {"num_hidden_layers": 3}


def longrope(pairs):
    factors = {"short_factor": [1 + i / 4 for i in range(pairs)]}
    factors["long_factor"] = [1.5 + i for i in range(pairs)]
    scaling = {"type": "longrope"} | factors
    return {"rope_scaling": scaling, "original_max_position_embeddings": ORIGINAL}


# One of each family, with as much switched on as goes together.
FAMILIES = {
    "llama": ODD | {"rope_scaling": LLAMA3, "attention_bias": True, "mlp_bias": True},
    "mistral": ODD | {"head_dim": 14},
    "qwen2": ODD | (WINDOWS | {"max_window_layers": 1, "rope_scaling": YARN} if MODERN else {}),
    "qwen3": ODD | WINDOWS | {"max_window_layers": 1, "attention_bias": True},
    "smollm3": ODD | WINDOWS | THREE,
    "gemma2": ODD | THREE,
    "gemma3_text": ODD | THREE | {"rope_scaling": LINEAR, "rope_local_base_freq": 50.0},
    "phi3": ODD
    | NEWER_WINDOW
    | (longrope(3) | {"partial_rotary_factor": 0.6} if MODERN else longrope(5)),
    "mixtral": ODD | NEWER_WINDOW,
    "qwen3_moe": ODD | THREE | {"head_dim": 14, "mlp_only_layers": [1], "norm_topk_prob": True},
    "opt": {"hidden_size": 60, "ffn_dim": 77, "word_embed_proj_dim": 23},
    "gpt2": {"n_embd": 42, "n_head": 6, "n_inner": 71},
}
RECENT_FAMILIES = [
    "qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "gpt_oss", "gemma4_text", "llama4_text",
    "ministral3", "deepseek_v2", "deepseek_v3", "glm4_moe", "lfm2", "granitemoehybrid",
    "nemotron_h",
]  # fmt: skip
"""Their tiny models have their features switched on already."""


def is_known(family, folder):
    """If this transformers is too old for `family`, checks that its user is told so."""
    if family in CONFIG_MAPPING:
        return True
    (folder / "config.json").write_text(json.dumps({"model_type": family}))
    with pytest.raises(ValueError, match=f"(?is){family}.*upgrade"):
        LLM(folder, device="cpu")
    return False
