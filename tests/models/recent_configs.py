"""Published config.json files of the hybrid, MoE and latent families, shrunk to awkward sizes.

The keys keep their spelling and their switches. Windows, chunks and RoPE's original length are
short enough to matter within 60 tokens.
"""

SIZES = {
    "vocab_size": 335, "hidden_size": 60, "num_attention_heads": 6, "num_key_value_heads": 2,
    "max_position_embeddings": 96, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0,
    "torch_dtype": "bfloat16",
}  # fmt: skip
BASE = SIZES | {"hidden_act": "silu", "rms_norm_eps": 1e-6, "num_hidden_layers": 2}
DENSE = BASE | {"intermediate_size": 77}
UNTIED, TIED = {"tie_word_embeddings": False}, {"tie_word_embeddings": True}
YARN = {"factor": 4, "beta_fast": 32, "beta_slow": 1, "original_max_position_embeddings": 24}
TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}


def remote_code(module, name):
    return {
        "auto_map": {
            "AutoConfig": f"configuration_{module}.{name}Config",
            "AutoModelForCausalLM": f"modeling_{module}.{name}ForCausalLM",
        }
    }


def wrapped(model_type, text, vision, **keys):
    return {"model_type": model_type, "text_config": text, "vision_config": vision, **keys}


QWEN_TOWER = {
    "depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "patch_size": 2,
    "out_hidden_size": 60, "num_position_embeddings": 4, "deepstack_visual_indexes": [],
}  # fmt: skip
MROPE = {"mrope_interleaved": True, "mrope_section": [1, 1, 1], "rope_type": "default"}
DELTA_NET = BASE | {
    "num_hidden_layers": 3, "full_attention_interval": 2, "head_dim": 24, "mlp_only_layers": [],
    "linear_conv_kernel_dim": 4, "linear_key_head_dim": 10, "linear_num_key_heads": 2,
    "linear_num_value_heads": 6, "linear_value_head_dim": 7,
}  # fmt: skip
QWEN3_5 = DELTA_NET | {
    "attention_bias": False, "attn_output_gate": True, "mamba_ssm_dtype": "float32",
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False,
    "rope_parameters": MROPE | {"rope_theta": 10000000, "partial_rotary_factor": 0.25},
}  # fmt: skip
QWEN_EXPERTS = {"num_experts": 11, "num_experts_per_tok": 3, "moe_intermediate_size": 13}
SHARED = {"shared_expert_intermediate_size": 9}
QWEN3_VL = DENSE | {"head_dim": 14, "rope_theta": 5000000, "rope_scaling": MROPE}

GEMMA4 = SIZES | {
    "model_type": "gemma4_text", "hidden_activation": "gelu_pytorch_tanh", "rms_norm_eps": 1e-6,
    "intermediate_size": 37, "head_dim": 10, "global_head_dim": 20, "sliding_window": 11,
    "final_logit_softcapping": 30.0, "tie_word_embeddings": True, "attention_bias": False,
    "vocab_size_per_layer_input": 335,
    "rope_parameters": {
        "full_attention": {
            "partial_rotary_factor": 0.25, "rope_theta": 1000000.0, "rope_type": "proportional",
        },
        "sliding_attention": {"rope_theta": 10000.0, "rope_type": "default"},
    },
}  # fmt: skip
GEMMA4_TOWER = TOWER | {
    "num_key_value_heads": 1, "head_dim": 8, "patch_size": 2, "position_embedding_size": 4,
}  # fmt: skip
ALTERNATING = ["sliding_attention", "full_attention"]

LLAMA4 = BASE | {
    "model_type": "llama4_text", "num_hidden_layers": 4, "head_dim": 14, "rope_theta": 500000.0,
    "attention_chunk_size": 13, "floor_scale": 7, "no_rope_layers": [], "intermediate_size": 13,
    "intermediate_size_mlp": 37, "num_local_experts": 5, "num_experts_per_tok": 1,
    "for_llm_compressor": False,
}  # fmt: skip
LLAMA4_TOWER = TOWER | {
    "image_size": 4, "patch_size": 2, "vision_output_dim": 8, "projector_input_dim": 8,
    "projector_output_dim": 8,
}  # fmt: skip
PIXTRAL = TOWER | {"model_type": "pixtral", "head_dim": 8, "image_size": 4, "patch_size": 2}

ROUTER = {
    "n_routed_experts": 12, "n_shared_experts": 1, "num_experts_per_tok": 3, "n_group": 1,
    "topk_group": 1, "moe_intermediate_size": 13, "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
}  # fmt: skip
DEEPSEEK = DENSE | ROUTER | UNTIED | {
    "num_key_value_heads": 6, "first_k_dense_replace": 1, "moe_layer_freq": 1, "ep_size": 1,
    "kv_lora_rank": 18, "qk_nope_head_dim": 10, "qk_rope_head_dim": 6, "v_head_dim": 11,
    "rope_theta": 10000, "attention_bias": False,
}  # fmt: skip
NEMOTRON = SIZES | UNTIED | remote_code("nemotron_h", "NemotronH") | {
    "model_type": "nemotron_h", "attention_bias": False, "chunk_size": 16, "conv_kernel": 4,
    "expand": 2, "head_dim": 14, "intermediate_size": 37, "layer_norm_epsilon": 1e-5,
    "mamba_head_dim": 7, "mamba_hidden_act": "silu", "mamba_num_heads": 8, "n_groups": 4,
    "mamba_proj_bias": False, "mlp_bias": False, "mlp_hidden_act": "relu2", "ssm_state_size": 9,
    "residual_in_fp32": False, "sliding_window": None, "time_step_floor": 0.0001,
    "time_step_max": 0.1, "time_step_min": 0.001, "time_step_limit": [0.0, float("inf")],
    "use_bias": False, "use_conv_bias": True, "num_hidden_layers": 4,
}  # fmt: skip

RECENT = {
    "Qwen3.5-27B": wrapped(
        "qwen3_5", QWEN3_5 | {"model_type": "qwen3_5_text", "intermediate_size": 77}, QWEN_TOWER,
        **UNTIED,
    ),
    "Qwen3.5-35B-A3B": wrapped(
        "qwen3_5_moe", QWEN3_5 | QWEN_EXPERTS | SHARED | {"model_type": "qwen3_5_moe_text"},
        QWEN_TOWER, **UNTIED,
    ),
    "Qwen3-Next": DENSE | DELTA_NET | QWEN_EXPERTS | SHARED | UNTIED | {
        "model_type": "qwen3_next", "decoder_sparse_step": 1, "norm_topk_prob": True,
        "partial_rotary_factor": 0.25, "rope_scaling": None, "rope_theta": 10000000,
        "use_sliding_window": False,
    },
    "Qwen3-VL-2B": wrapped(
        "qwen3_vl", QWEN3_VL | TIED | {"model_type": "qwen3_vl_text"}, QWEN_TOWER, **TIED
    ),
    "Qwen3-VL-30B-A3B": wrapped(
        "qwen3_vl_moe",
        QWEN3_VL | QWEN_EXPERTS | {
            "model_type": "qwen3_vl_moe_text", "decoder_sparse_step": 1, "mlp_only_layers": [],
            "norm_topk_prob": True,
        },
        QWEN_TOWER, **UNTIED,
    ),
    "gpt-oss-20b": BASE | UNTIED | {
        "model_type": "gpt_oss", "attention_bias": True, "head_dim": 14, "intermediate_size": 29,
        "layer_types": ALTERNATING, "sliding_window": 11, "num_local_experts": 7,
        "num_experts_per_tok": 4, "experts_per_token": 4, "swiglu_limit": 1.5,
        "initial_context_length": 24, "rope_theta": 150000,
        "rope_scaling": YARN | {"rope_type": "yarn", "truncate": False},
    },
    "gemma-4-E2B": wrapped(
        "gemma4",
        GEMMA4 | {
            "num_hidden_layers": 5, "layer_types": ["sliding_attention", *ALTERNATING * 2],
            "num_key_value_heads": 1, "num_global_key_value_heads": None, "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True, "hidden_size_per_layer_input": 7, "num_experts": None,
            "top_k_experts": None, "moe_intermediate_size": None,
            "use_bidirectional_attention": None,
        },
        GEMMA4_TOWER, **TIED,
        audio_config=TOWER | {"subsampling_conv_channels": [8, 4], "output_proj_dims": 8},
    ),
    "gemma-4-26B-A4B": wrapped(
        "gemma4",
        GEMMA4 | {
            "num_hidden_layers": 2, "layer_types": ALTERNATING, "attention_k_eq_v": True,
            "num_key_value_heads": 6, "num_global_key_value_heads": 2, "num_kv_shared_layers": 0,
            "use_double_wide_mlp": False, "hidden_size_per_layer_input": 0,
            "enable_moe_block": True, "num_experts": 11, "top_k_experts": 3,
            "moe_intermediate_size": 13, "use_bidirectional_attention": "vision",
        },
        GEMMA4_TOWER, **TIED, audio_config=None,
    ),
    "Llama-4-Scout": wrapped(
        "llama4",
        LLAMA4 | {
            "interleave_moe_layer_step": 1, "use_qk_norm": True,
            "rope_scaling": {
                "rope_type": "llama3", "factor": 16.0, "low_freq_factor": 1.0,
                "high_freq_factor": 1.0, "original_max_position_embeddings": 24,
            },
        },
        LLAMA4_TOWER,
    ),
    "Mistral-Small-3.1": wrapped(
        "mistral3",
        DENSE | {
            "model_type": "mistral", "head_dim": 14, "rope_theta": 1e9, "sliding_window": None,
        },
        PIXTRAL,
    ),
    "Ministral-3": wrapped(
        "mistral3",
        DENSE | TIED | {
            "model_type": "ministral3", "head_dim": 14, "sliding_window": None,
            "rope_parameters": YARN | {
                "rope_type": "yarn", "type": "yarn", "rope_theta": 1e6, "mscale": 1.0,
                "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1,
            },
        },
        PIXTRAL, **TIED,
    ),
    "DeepSeek-V2-Lite": DEEPSEEK | remote_code("deepseek", "DeepseekV2") | {
        "model_type": "deepseek_v2", "q_lora_rank": None, "n_shared_experts": 2, "seq_aux": True,
        "norm_topk_prob": False, "routed_scaling_factor": 1.0, "scoring_func": "softmax",
        "topk_method": "greedy",
        "rope_scaling": YARN | {"type": "yarn", "mscale": 0.707, "mscale_all_dim": 0.707},
    },
    "DeepSeek-V3": DEEPSEEK | remote_code("deepseek", "DeepseekV3") | {
        "model_type": "deepseek_v3", "q_lora_rank": 23, "n_group": 4, "topk_group": 2,
        "kv_lora_rank": 19, "qk_nope_head_dim": 9,  # In V2, transformers needs even ones.
        "scoring_func": "sigmoid", "topk_method": "noaux_tc", "num_nextn_predict_layers": 1,
        "rope_scaling": YARN | {"type": "yarn", "mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "GLM-4.7": DENSE | ROUTER | UNTIED | {
        "model_type": "glm4_moe", "attention_bias": True, "first_k_dense_replace": 1,
        "head_dim": 12, "partial_rotary_factor": 0.5, "rope_scaling": None, "rope_theta": 1000000,
        "use_qk_norm": True, "num_nextn_predict_layers": 1,
    },
    "LFM2.5": SIZES | {
        "model_type": "lfm2", "num_hidden_layers": 3, "block_auto_adjust_ff_dim": True,
        "block_dim": 60, "block_ff_dim": 100, "intermediate_size": 100, "block_multiple_of": 7,
        "block_ffn_dim_multiplier": 1.0, "block_norm_eps": 1e-5, "block_use_swiglu": True,
        "conv_L_cache": 3, "conv_bias": False, "conv_dim": 60, "norm_eps": 1e-5,
        "layer_types": ["conv", "full_attention", "conv"], "tie_embedding": True,
        "use_pos_enc": True, "rope_parameters": {"rope_theta": 1e6, "rope_type": "default"},
    },
    "granite-4.0-h-tiny": BASE | TIED | {
        "model_type": "granitemoehybrid", "num_hidden_layers": 3, "intermediate_size": 13,
        "layer_types": ["mamba", "attention", "mamba"], "attention_multiplier": 0.1,
        "embedding_multiplier": 12, "logits_scaling": 6, "residual_multiplier": 0.22,
        "mamba_chunk_size": 16, "mamba_conv_bias": True, "mamba_d_conv": 4, "mamba_d_head": 15,
        "mamba_d_state": 9, "mamba_expand": 2, "mamba_n_groups": 1, "mamba_n_heads": 8,
        "mamba_proj_bias": False, "normalization_function": "rmsnorm", "num_local_experts": 11,
        "num_experts_per_tok": 3, "position_embedding_type": "nope", "rope_scaling": None,
        "rope_theta": 10000, "shared_intermediate_size": 37,
    },
    "Nemotron-H": NEMOTRON | {"hybrid_override_pattern": "M*M-", "rms_norm_eps": 1e-5},
    "Nemotron-3-Super": NEMOTRON | ROUTER | {
        "hybrid_override_pattern": "ME*E", "moe_shared_expert_intermediate_size": 27,
        "moe_latent_size": 22, "mamba_ssm_cache_dtype": "float32", "norm_eps": 1e-5,
        "num_nextn_predict_layers": 1, "mtp_hybrid_override_pattern": "*E", "rope_theta": 10000,
        "partial_rotary_factor": 1.0,
    },
}  # fmt: skip
