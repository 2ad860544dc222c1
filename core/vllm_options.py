"""vLLM 0.33's options that core has no field for: each has no effect, or is refused by name."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping, Set
from typing import Any

log = logging.getLogger(__name__)

Lacking = Mapping[str, Mapping[str, tuple[Any, ...]]]
"""For each missing feature, its options, each with the values that leave the feature off."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _off(switches: str = "", others: str = "", **defaults: Any) -> dict[str, tuple[Any, ...]]:
    """`switches` are off when False, `others` when empty, and the rest at their default."""
    return {
        **dict.fromkeys(switches.split(), (False,)),
        **dict.fromkeys(others.split(), ("", [], {})),
        **{name: (value,) for name, value in defaults.items()},
    }


# These tune only vLLM's speed, memory or logs, or a feature that is itself refused below.
IDLE = {
    "Kernels and compilation": _names("""
        attention_backend attention_config compilation_config cudagraph_capture_sizes
        disable_cascade_attn engram_config gdn_prefill_backend ir_op_priority kda_decode_backend
        kda_prefill_backend kernel_config kv_sharing_fast_prefill linear_backend mamba_backend
        mamba_cache_philox_rounds mamba_config mamba_ssu_algorithm max_cudagraph_capture_size
        moe_backend monokernel optimization_level performance_mode replayssm_buffer_len
        sparse_indexer_topk_backend use_fp64_gumbel use_replayssm
        enable_mamba_cache_stochastic_rounding"""),
    "Scheduling": _names("""
        async_scheduling disable_chunked_mm_input enable_chunked_prefill
        long_prefill_token_threshold long_prefill_token_threshold_adaptive max_num_active_seqs
        max_num_scheduled_tokens prefill_schedule_interval renderer_num_workers
        scheduler_reserve_full_isl stream_interval watermark"""),
    "Caches and memory": _names("""
        cpu_offload_gb cpu_offload_params disable_hybrid_kv_cache_manager enable_cumem_allocator
        enable_mamba_shared_prefix_checkpoint kv_offloading_backend mamba_block_size
        mamba_cache_mode offload_backend offload_group_size offload_num_in_group offload_params
        offload_prefetch_step prefix_cache_retention_interval prefix_caching_hash_algo
        prefix_match_unit sleep_mode_backend sleep_mode_offload_cudagraph
        sleep_preserve_parameter_names swa_bounded_replay swap_space"""),
    "Loading": _names("""
        allow_deprecated_quantization fail_on_environ_validation max_parallel_loading_workers
        pt_load_map_location safetensors_load_strategy safetensors_prefetch_block_size
        safetensors_prefetch_num_threads use_tqdm_on_load"""),
    "Parallelism": _names("""
        all2all_backend cp_kv_cache_interleave_size cpu_distributed_timeout_seconds
        dbo_decode_token_threshold dbo_prefill_token_threshold dcp_comm_backend
        dcp_kv_cache_interleave_size dcp_q_replicate disable_custom_all_reduce dp_sync_interval
        elastic_ep_max_dp_size enable_batch_sharded_sampling enable_dbo enable_ep_weight_filter
        enable_eplb enable_expert_parallel enable_hc_sp enable_shm_tensor_arena eplb_config
        expert_placement_strategy numa_bind numa_bind_cpus numa_bind_nodes ubatch_size"""),
    "Adapters": _names("fully_sharded_loras lora_dtype max_cpu_loras specialize_active_lora"),
    "Images and video": _names("""
        media_io_kwargs mm_device_do_normalize mm_encoder_attn_backend mm_encoder_fp8_scale_path
        mm_encoder_fp8_scale_save_margin mm_encoder_fp8_scale_save_path mm_encoder_tp_mode
        mm_hasher_algorithm mm_ipc_gpu_memory_gb mm_processor_cache_type mm_processor_device
        mm_shm_cache_max_object_size_mb mm_tensor_ipc skip_mm_profiling video_pruning_method
        video_pruning_rate"""),
    "Logs and metrics": _names("""
        aggregate_engine_logging cudagraph_metrics enable_log_requests
        enable_logging_iteration_details enable_mfu_metrics enable_mm_processor_stats
        jit_monitor_mode jit_monitor_verbose kv_cache_metrics kv_cache_metrics_sample log_level
        show_hidden_metrics_for_version watchdog_config"""),
    "Outside `core serve`": _names("disable_log_stats served_model_name shutdown_timeout"),
}
WITHOUT_EFFECT: frozenset[str] = frozenset().union(*IDLE.values())
LIBRARY_SWITCHES = re.compile(r"(en|dis)able_[a-z]+_(autotune|comm_suspend|for_dp_synchronization)")
"""These have no effect either. Each is named after the vendor's library that it tunes."""

LACKING: Lacking = {
    "ranks that are launched by hand, and uses Ray for several machines": _off(
        "data_parallel_external_lb data_parallel_hybrid_lb data_parallel_multi_port_external_lb",
        """data_parallel_address data_parallel_rank data_parallel_rpc_port data_parallel_size_local
        data_parallel_start_rank""",
        data_parallel_backend="mp", master_addr="127.0.0.1", master_port=29501, nnodes=1,
        node_rank=0,
    ),
    "context parallelism": _off(decode_context_parallel_size=1, prefill_context_parallel_size=1),
    "elastic and fault-tolerant expert parallelism": _off(
        "enable_elastic_ep enable_fault_tolerance", "fault_tolerance_config"
    ),
    "a choice of devices by index, which their vendor's variable makes": _off("", "device_ids"),
    "cache transfer, offloading and disaggregated serving": _off(
        "mm_encoder_only tokens_only",
        "ec_manager_config ec_transfer_config kv_events_config kv_transfer_config",
        kv_offloading_size=0,
    ),
    "weight transfer between processes": _off("", "weight_transfer_config"),
    "vLLM's plugins and custom classes": _off(
        "",
        """additional_config io_processor_plugin logits_processors model_class_overrides
        reasoning_parser_plugin scheduler_cls worker_extension_cls""",
        worker_cls="auto",
    ),
    "other sources of a model's files": _off(
        "", "code_revision hf_config_path model_loader_extra_config model_weights",
        ignore_patterns=["original/**/*"],
    ),
    "a separate precision or window for some layers": {
        **_off(
            "disable_sliding_window",
            "kv_cache_dtype_skip_layers mm_encoder_attn_dtype quantization_config",
        ),
        **dict.fromkeys(["mamba_cache_dtype", "mamba_ssm_cache_dtype"], ("auto", "float32")),
    },
    "embeddings as input": _off("enable_mm_embeds enable_prompt_embeds"),
    "images between the texts of a template that takes only strings": _off(
        "interleave_mm_strings"
    ),
    "adapters for towers, experts and classifiers in a batch": _off(
        "enable_mixed_moe_lora_format enable_moe_shared_loras enable_tower_connector_lora",
        "default_mm_loras max_lora_cls_labels",
    ),
    "extra outputs and trace replay": _off(
        "enable_return_routed_experts enable_trace_replay return_sampling_mask",
        "aux_output_config", per_request_spec_decode_metrics="none",
    ),
    "watermarks, diffusion and thinking budgets": _off(
        "", "diffusion_config reasoning_config watermark_config"
    ),
    "vLLM's profilers and settings of logs and metrics": _off(
        "enable_layerwise_nvtx_tracing ray_workers_use_nsight",
        """collect_detailed_traces custom_histogram_buckets log_config_file logging_config
        profiler_config""",
    ),
    "a limit on queued tokens, though it has one on requests": _off("", "max_num_queued_tokens"),
    "this option outside `core serve`": _off(
        "", "max_num_queued_reqs otlp_traces_endpoint reasoning_parser"
    ),
    "other formats of config": {"config_format": ("auto", "hf", "gguf")},
}  # fmt: skip
UNSUPPORTED = {name: off for options in LACKING.values() for name, off in options.items()}
UNSUPPORTED_PER_REQUEST: dict[str, tuple[Any, ...]] = {"lora_request": ()}

SERVER_IDLE = _names("""
    api_server_count cohere_is_reasoning_model disable_fastapi_docs enable_flash_late_interaction
    enable_log_deltas enable_log_outputs enable_offline_docs fingerprint_mode fingerprint_value
    log_error_stack max_log_len trust_request_mm_kwargs""")
SERVER_LACKING: Lacking = {
    "servers for one part of a deployment": _off(
        "enable_scale_out headless",
        """data_parallel_supervisor_port dp_supervisor_probe_failure_threshold
        dp_supervisor_probe_interval_s dp_supervisor_probe_timeout_s""",
    ),
    "gRPC": _off("grpc", "grpc_port"),
    "plugins and tools in the server": _off("", "middleware tool_parser_plugin tool_server"),
    "such changes to the rendering of chats": _off(
        "exclude_tools_when_tool_choice_none", "reasoning_effort_map",
        anthropic_disabled_thinking_effort="auto", cohere_format="cmd4", response_role="assistant",
        tool_strict_level="auto",
    ),
    "such settings of HTTP": _off(
        "enable_ssl_refresh", "h11_max_header_count h11_max_incomplete_event_size",
        sse_keep_alive_interval=0,
    ),
}  # fmt: skip

DRAFT_IDLE = _names("""
    attention_backend disable_eagle_block_drop disable_lookahead_block_hashes
    disable_padded_drafter_batch draft_lm_head_quantization enable_adaptive_verification
    enforce_eager index_share_for_mtp_iteration kv_cache_dtype moe_backend
    num_speculative_tokens_per_batch_size suffix_decoding_max_cached_requests
    suffix_decoding_max_spec_factor suffix_decoding_max_tree_depth suffix_decoding_min_token_prob
    use_local_argmax_reduction""")
DRAFT_LACKING: Lacking = {
    "such drafting": _off(
        "parallel_drafting use_heterogeneous_vocab",
        "code_revision draft_load_config synthetic_acceptance_length synthetic_acceptance_rates",
        rejection_sample_method="standard",
    )
}

# How a flag is written, where its name or the values above do not tell.
SWITCHES = _names("""
    aggregate_engine_logging allow_deprecated_quantization async_scheduling
    cohere_is_reasoning_model cudagraph_metrics dcp_q_replicate fail_on_environ_validation
    fully_sharded_loras jit_monitor_verbose kv_cache_metrics kv_sharing_fast_prefill log_error_stack
    long_prefill_token_threshold_adaptive mm_device_do_normalize monokernel numa_bind
    scheduler_reserve_full_isl skip_mm_profiling sleep_mode_offload_cudagraph specialize_active_lora
    swa_bounded_replay trust_request_mm_kwargs""")
LISTS = _names("""
    collect_detailed_traces cpu_offload_params cudagraph_capture_sizes device_ids ignore_patterns
    kv_cache_dtype_skip_layers logits_processors numa_bind_cpus numa_bind_nodes offload_params
    served_model_name sleep_preserve_parameter_names""")

# Values of options that core has.
SAME_AS_DEFAULT: dict[str, tuple[Any, ...]] = {
    "distributed_executor_backend": ("uni",),
    "load_format": ("safetensors", "pt", "hf", "gguf"),
    "max_model_len": (-1, "-1", "auto"),
    "quantization": ("gguf",),
    "tokenizer_mode": ("hf",),
}
FASTER_LOADERS = ("fastsafetensors", "instanttensor", "npcache", "runai_streamer")
SHORTHANDS = {
    "spec_method": "method",
    "spec_model": "model",
    "spec_tokens": "num_speculative_tokens",
}
"""Options that set one key of `speculative_config`."""
KEYS_THAT_MATTER = {"attention_config": "use_non_causal", "media_io_kwargs": "image"}
"""In an option without effect, the one key that would change results."""

ENGINE_OPTIONS = frozenset({*WITHOUT_EFFECT, *UNSUPPORTED, *SHORTHANDS})


def sift(arguments: dict[str, Any], idle: Set[str], lacking: Lacking) -> list[str]:
    """Remove a table's options from `arguments`, and return the idle ones that were given."""
    for feature, options in lacking.items():
        for name, off in options.items():
            value = arguments.pop(name, None)
            if value is not None and value not in off:
                shown = f"={value!r:.60}" if isinstance(value, int | float | str) else ""
                raise ValueError(
                    f"{name}{shown} is not supported; leave it out, as core lacks {feature}"
                )
    return [name for name in sorted(idle & arguments.keys()) if arguments.pop(name) is not None]


def translate(arguments: dict[str, Any]) -> list[str]:
    """Turn vLLM's engine options into core's, in place. Returns those that have no effect."""
    for name, key in KEYS_THAT_MATTER.items():
        if isinstance(keys := arguments.get(name), Mapping) and keys.get(key):
            raise ValueError(f"The key {key!r} of {name} is not supported; leave it out")
    if arguments.get("data_parallel_size_local") is not None:
        sizes = arguments["data_parallel_size_local"], arguments.get("data_parallel_size") or 1
        if str(sizes[0]) == str(sizes[1]):  # Every replica is local anyway.
            del arguments["data_parallel_size_local"]
    switches = set(filter(LIBRARY_SWITCHES.fullmatch, arguments))
    idle = sift(arguments, WITHOUT_EFFECT | switches, LACKING)
    for name, values in SAME_AS_DEFAULT.items():
        if arguments.get(name) in values:
            del arguments[name]
    if arguments.get("load_format") in FASTER_LOADERS:
        idle.append(f"load_format={arguments.pop('load_format')}")
    in_bfloat16 = str(arguments.get("dtype") or "auto").endswith(("auto", "bfloat16"))
    if in_bfloat16 and arguments.get("kv_cache_dtype") == "bfloat16":
        idle.append(f"kv_cache_dtype={arguments.pop('kv_cache_dtype')}")
    return idle + _translate_speculation(arguments)


def _translate_speculation(arguments: dict[str, Any]) -> list[str]:
    whole = arguments.get("speculative_config") or {}
    short = {name: arguments.pop(name, None) for name in SHORTHANDS}
    if not isinstance(whole, Mapping):
        return []  # Validation will refuse it.
    keys = dict(whole)
    for name, key in SHORTHANDS.items():
        if short[name] is not None and keys.setdefault(key, short[name]) != short[name]:
            raise ValueError(f"{name} and speculative_config disagree on {key!r}; give only one")
    idle = sift(keys, DRAFT_IDLE, DRAFT_LACKING)
    if keys != whole:
        arguments["speculative_config"] = keys
    return [f"speculative_config.{key}" for key in idle]


def drop_idle(arguments: dict[str, Any]) -> dict[str, Any]:
    """`translate`, with one line of notice."""
    if idle := translate(arguments):
        log.warning("These options have no effect in core: %s", ", ".join(idle))
    return arguments
