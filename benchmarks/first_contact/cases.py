"""Published models, cut to a layer or two so that all fit on one GPU at once.

Every matrix of a layer has its real shape. Most vocabularies are cut, and some sets of experts.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

ROUNDING, FP8 = 3, 24
"""An error may be so many times that of transformers in bfloat16. E4M3 has 4 bits less."""


class Case(NamedTuple):
    family: str
    config: Mapping[str, Any]
    gib: float = 3
    """The GPU memory that it needs."""
    options: Mapping[str, Any] = {}
    """Those of `LLM`."""
    format: str | None = None
    """How the checkpoint is quantised."""
    longest: int = 300
    """The tokens of its longest prompt."""
    margin: float = ROUNDING


def _sizes(
    width: int, inner: int, heads: int, kv_heads: int, layers: int = 2, **more: Any
) -> dict[str, Any]:
    return {
        "hidden_size": width, "intermediate_size": inner, "num_attention_heads": heads,
        "num_key_value_heads": kv_heads, "num_hidden_layers": layers, "vocab_size": 8192,
        "max_position_embeddings": 32768, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
    } | more  # fmt: skip


_ONE_OF_EACH = ["sliding_attention", "full_attention"]
_8B, _1B = _sizes(4096, 14336, 32, 8), _sizes(2048, 8192, 32, 8)
_GEMMA3_4B = _sizes(
    2560, 10240, 8, 4, head_dim=256, query_pre_attn_scalar=256, sliding_window=1024,
    layer_types=_ONE_OF_EACH, vocab_size=262_208,
)  # fmt: skip
_GEMMA4_E4B = _sizes(
    2560, 10240, 8, 2, head_dim=256, global_head_dim=512, sliding_window=512,
    layer_types=_ONE_OF_EACH, hidden_size_per_layer_input=256, vocab_size_per_layer_input=8192,
    final_logit_softcapping=30.0,
)  # fmt: skip
_QWEN3_30B = _sizes(
    2048, 6144, 32, 4, 1, head_dim=128, num_experts=128, num_experts_per_tok=8,
    moe_intermediate_size=768, norm_topk_prob=True,
)  # fmt: skip
_MIXTRAL = _sizes(4096, 14336, 32, 8, 1, num_local_experts=4)
_GPT_OSS = _sizes(
    2880, 2880, 64, 8, head_dim=64, num_local_experts=16, num_experts_per_tok=4,
    sliding_window=128, max_position_embeddings=131_072,
)  # fmt: skip
_DEEPSEEK_V3 = _sizes(
    7168, 18432, 128, 128, 1, q_lora_rank=1536, kv_lora_rank=512, qk_nope_head_dim=128,
    qk_rope_head_dim=64, v_head_dim=128, first_k_dense_replace=0, moe_intermediate_size=2048,
    n_routed_experts=12, n_group=4, topk_group=2, num_experts_per_tok=4,
)  # fmt: skip
_QWEN3_NEXT = _sizes(
    2048, 5120, 16, 2, head_dim=256, full_attention_interval=2, linear_num_key_heads=16,
    linear_num_value_heads=32, linear_key_head_dim=128, linear_value_head_dim=128, num_experts=128,
    num_experts_per_tok=10, moe_intermediate_size=512, shared_expert_intermediate_size=512,
    mlp_only_layers=[1],
)  # fmt: skip
_NEMOTRON_NANO = _sizes(
    2688, 1856, 32, 2, 3, hybrid_override_pattern="M*E", head_dim=128, mamba_num_heads=64,
    mamba_head_dim=64, n_groups=8, ssm_state_size=128, n_routed_experts=32, num_experts_per_tok=6,
    moe_intermediate_size=1856, moe_shared_expert_intermediate_size=3712,
    chunk_size=32,  # The memory of transformers' scan grows with it.
)  # fmt: skip
_BERT_LARGE = _sizes(1024, 4096, 16, 16, max_position_embeddings=512)

CASES = {
    "llama": Case(
        "llama", _8B | {"vocab_size": 128_256, "tie_word_embeddings": True}, 7, longest=16384
    ),
    "eager": Case("llama", _1B, 2, {"enforce_eager": True}),
    "invariant": Case("llama", _8B, 3, {"batch_invariant": True}),
    "fp8_cache": Case("llama", _8B, 3, {"kv_cache_dtype": "fp8"}, margin=FP8),
    "lora": Case("llama", _8B, 3, {"enable_lora": True}),
    "gemma3": Case("gemma3_text", _GEMMA3_4B, 6, longest=1100),
    "gemma4": Case("gemma4_text", _GEMMA4_E4B, longest=600),
    "qwen3_moe": Case("qwen3_moe", _QWEN3_30B, 4),
    "mixtral": Case("mixtral", _MIXTRAL, 5),
    "gpt_oss": Case("gpt_oss", _GPT_OSS, 5),
    "deepseek": Case("deepseek_v3", _DEEPSEEK_V3, 5),
    "qwen3_next": Case("qwen3_next", _QWEN3_NEXT, 4),
    "nemotron_h": Case("nemotron_h", _NEMOTRON_NANO, 4),
    "bert": Case("bert", _BERT_LARGE, 2, longest=512),
    "awq": Case("llama", _8B, format="awq"),
    "gptq": Case("llama", _8B, format="gptq"),
    "fp8": Case("llama", _8B, format="fp8", margin=FP8),  # A kernel may round activations too.
    "mxfp4": Case("gpt_oss", _GPT_OSS, 5, format="mxfp4"),
    "gguf": Case("qwen3", _sizes(4096, 12288, 32, 8, head_dim=128), format="Q4_K_M"),
}
