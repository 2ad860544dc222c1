"""vLLM's options that core has no field for."""

from __future__ import annotations

import logging
from typing import Any

log = logging.getLogger(__name__)

# vLLM options that only tune its speed or logging: accepted, with a warning.
WITHOUT_EFFECT = frozenset({
    "async_scheduling", "attention_backend", "compilation_config", "cpu_offload_gb",
    "disable_cascade_attn", "disable_custom_all_reduce", "disable_hybrid_kv_cache_manager",
    "disable_log_stats", "enable_chunked_prefill", "enable_expert_parallel",
    "long_prefill_token_threshold", "max_cpu_loras",
    "max_parallel_loading_workers", "optimization_level", "prefix_caching_hash_algo",
    "safetensors_load_strategy", "stream_interval", "swap_space", "use_tqdm_on_load",
})  # fmt: skip

# vLLM options that are not implemented, each with the values that leave the feature off.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "config_format": ("auto", "hf", "gguf"),
}
UNSUPPORTED_PER_REQUEST: dict[str, tuple[Any, ...]] = {"lora_request": ()}

# Values of vLLM's options that mean the same as core's default.
SAME_AS_DEFAULT: dict[str, tuple[Any, ...]] = {
    "distributed_executor_backend": ("uni",),
    "load_format": ("safetensors", "pt", "hf", "gguf"),
    "max_model_len": (-1, "-1", "auto"),
    "quantization": ("gguf",),
    "tokenizer_mode": ("hf",),
}


def drop_idle(arguments: dict[str, Any]) -> dict[str, Any]:
    """Remove the arguments that change nothing in core, with one line of notice."""
    for name, values in SAME_AS_DEFAULT.items():
        if arguments.get(name) in values:
            del arguments[name]
    given = [name for name in arguments if name in WITHOUT_EFFECT]
    if ignored := [name for name in given if arguments.pop(name) is not None]:
        log.warning("These options have no effect in core: %s", ", ".join(ignored))
    return arguments
