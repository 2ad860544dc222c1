"""The architectures with states, sinks or shared caches: a config, and the keys it converts to."""

from typing import NamedTuple

import numpy as np


class Case(NamedTuple):
    family: str
    config: dict
    architecture: str
    keys: dict
    options: dict


SMALL = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"

QWEN = SMALL | {
    "num_hidden_layers": 3, "layer_types": [LINEAR, FULL, LINEAR], "head_dim": 32,
    "linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 32, "linear_value_head_dim": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5,
                        "mrope_section": [3, 3, 2], "mrope_interleaved": True},
}  # fmt: skip
QWEN_KEYS = {
    "ssm.conv_kernel": 4, "ssm.state_size": 32, "ssm.group_count": 2, "ssm.time_step_rank": 6,
    "ssm.inner_size": 192, "attention.recurrent_layers": [True, False, True],
    "full_attention_interval": 4, "rope.freq_base": 500.0, "rope.dimension_count": 16,
    "rope.dimension_sections": [3, 3, 2, 0],
}  # fmt: skip
DRAFT_BLOCK = {"blk.3.nextn.eh_proj.weight": np.ones((64, 128), "f4")}
DRAFT_BLOCK |= {"blk.3.attn_norm.weight": np.ones(64, "f4")}

GEMMA = SMALL | {
    "head_dim": 16, "global_head_dim": 32, "sliding_window": 11, "final_logit_softcapping": 4.0,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 100.0},
        FULL: {"rope_type": "proportional", "rope_theta": 900.0, "partial_rotary_factor": 0.375},
    },
}  # fmt: skip
GEMMA_KEYS = {
    "attention.key_length": 32, "attention.key_length_swa": 16, "attention.sliding_window": 11,
    "rope.dimension_count": 32, "rope.dimension_count_swa": 16, "final_logit_softcapping": 4.0,
    "rope.freq_base": 900.0, "rope.freq_base_swa": 100.0,
}  # fmt: skip
DIVISORS = {"rope_freqs.weight": np.array([1] * 6 + [1e30] * 10, "f4")}
UNUSED_KEYS = {"blk.2.attn_k.weight": np.ones((32, 64), "f4")}

NEWER = {
    "qwen35": Case(
        "qwen3_5_text", QWEN, "qwen35",
        QWEN_KEYS | {"block_count": 4, "nextn_predict_layers": 1,
                     "attention.recurrent_layers": [True, False, True, False]},
        {"kinds": ["Q8_0", "Q4_0", "F16"], "extra": DRAFT_BLOCK},
    ),
    "qwen35moe": Case(
        "qwen3_5_moe_text",
        QWEN | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32,
                "shared_expert_intermediate_size": 96},
        "qwen35moe",
        QWEN_KEYS | {"expert_count": 5, "expert_used_count": 2, "expert_feed_forward_length": 32,
                     "expert_shared_feed_forward_length": 96,
                     "attention.recurrent_layers": None, "full_attention_interval": 2},
        {"fuse": True},
    ),
    "gpt-oss": Case(
        "gpt_oss",
        SMALL | {"head_dim": 32, "sliding_window": 11, "num_local_experts": 5,
                 "num_experts_per_tok": 2, "num_hidden_layers": 2, "layer_types": [SLIDING, FULL],
                 "swiglu_limit": 7.0, "rope_theta": 500.0,
                 "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "truncate": False,
                                  "original_max_position_embeddings": 64}},
        "gpt-oss",
        {"expert_count": 5, "expert_used_count": 2, "expert_feed_forward_length": 96,
         "attention.sliding_window": 11, "rope.freq_base": 500.0, "rope.scaling.type": "yarn",
         "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 64},
        {"kinds": ["MXFP4"]},
    ),
    "lfm2": Case(
        "lfm2",
        SMALL | {"num_hidden_layers": 3, "layer_types": ["conv", FULL, "conv"], "conv_L_cache": 3,
                 "block_auto_adjust_ff_dim": True, "block_multiple_of": 32,
                 "block_ffn_dim_multiplier": 1.0},
        "lfm2",
        {"attention.head_count_kv": [0, 2, 0], "feed_forward_length": 64, "shortconv.l_cache": 3,
         "rope.freq_base": 1e6},
        {"kinds": ["Q8_0"]},
    ),
    "gemma4, shared caches": Case(
        "gemma4_text",
        GEMMA | {"num_hidden_layers": 4, "layer_types": [SLIDING, FULL] * 2,
                 "num_kv_shared_layers": 2, "use_double_wide_mlp": True,
                 "hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 333,
                 "attention_k_eq_v": False, "enable_moe_block": False},
        "gemma4",
        GEMMA_KEYS | {"attention.sliding_window_pattern": [True, False] * 2,
                      "attention.shared_kv_layers": 2, "feed_forward_length": [96, 96, 192, 192],
                      "embedding_length_per_layer_input": 32},
        {"extra": DIVISORS | UNUSED_KEYS, "fuse": True},
    ),
    "gemma4, experts": Case(
        "gemma4_text",
        GEMMA | {"num_hidden_layers": 2, "layer_types": [SLIDING, FULL], "attention_k_eq_v": True,
                 "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0,
                 "num_kv_shared_layers": 0, "use_double_wide_mlp": False, "enable_moe_block": True,
                 "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 32},
        "gemma4",
        GEMMA_KEYS | {"attention.sliding_window_pattern": [True, False],
                      "attention.head_count_kv": [2, 1], "attention.shared_kv_layers": 0,
                      "embedding_length_per_layer_input": 0, "expert_count": 5,
                      "expert_used_count": 2, "expert_feed_forward_length": 32},
        {"extra": DIVISORS, "kinds": ["Q8_0"]},
    ),
}  # fmt: skip
