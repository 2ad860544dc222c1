"""Resolving the user's options against a worker's capabilities, before anything is loaded.

An unsupported option that only tunes speed is adjusted, with a warning. One that would change the
output is an error, which says what would work.
"""

from __future__ import annotations

import logging
from dataclasses import replace

from core.config import EngineConfig
from core.executor.buckets import encoder_shapes, enumerate_shapes
from core.executor.lowering import missing_ops
from core.graph.nodes import Graph
from core.plugin import Buckets, Capabilities, DType, Receive, Send, Settings

log = logging.getLogger(__name__)


def resolve_settings(
    config: EngineConfig, graph: Graph, context: int, capabilities: Capabilities
) -> Settings:
    """`context` is the model's context length, or the shorter one that the user asked for."""
    check_graph(graph, capabilities, config.device)
    if config.batch_invariant and not capabilities.batch_invariant:
        raise ValueError(
            f"The {config.device} plugin cannot promise the same bits in any batch; leave out "
            "batch_invariant, or use another device"
        )
    if config.kv_cache_dtype not in (caches := ("auto", *capabilities.kv_cache_dtypes)):
        raise ValueError(
            f"The {config.device} plugin cannot run kv_cache_dtype={config.kv_cache_dtype!r}; "
            f"use {' or '.join(map(repr, caches))}, or another device"
        )
    tokens = config.max_num_batched_tokens or capabilities.default_max_num_batched_tokens
    sequences = config.max_num_seqs or capabilities.default_max_num_seqs
    if buckets := capabilities.buckets:
        _check_buckets(buckets, config.device)
    if buckets and not buckets.decode_only:
        tokens = _clamp(buckets.prefill_tokens, tokens, config, "max_num_batched_tokens")
        sequences = _clamp(buckets.decode_sequences, sequences, config, "max_num_seqs")
        context = _clamp_context(buckets, context, config)
    if graph.is_encoder:  # Each text must fit in one step, and there are no decodes to capture.
        if buckets := None if buckets is None or buckets.decode_only else buckets:
            whole = replace(buckets, prefill_context=buckets.prefill_tokens)
            context, sequences = _clamp_context(whole, context, config), 1
        tokens = max(tokens, context)
    if sequences > tokens and config.max_num_seqs:
        log.warning(
            "Each sequence needs a token in every step, so max_num_batched_tokens=%d limits "
            "max_num_seqs to %d; raise it to run more at once",
            *(tokens, tokens),
        )
    sequences = min(sequences, tokens)
    settings = Settings(
        dtype=_dtype(config, graph, capabilities),
        block_size=_block_size(config, capabilities),
        max_model_len=context,
        max_num_seqs=sequences,
        max_num_batched_tokens=min(tokens, sequences * context),
        max_scored_rows=capabilities.max_scored_rows,
        quantization=config.rounding if config.rounding in capabilities.quantizations else None,
        kv_cache_dtype=config.kv_cache_dtype,
        enforce_eager=config.enforce_eager,
        batch_invariant=config.batch_invariant,
    )
    if _halves_cache(config, graph, settings) and "float16" in capabilities.kv_cache_dtypes:
        settings = replace(settings, kv_cache_dtype="float16")
    if buckets is None:
        return settings
    if graph.is_encoder:  # Its pooler picks one row at most.
        settings = replace(settings, max_scored_rows=1)
        return replace(settings, shapes=encoder_shapes(buckets, settings))
    return replace(settings, shapes=enumerate_shapes(buckets, settings))


def check_graph(graph: Graph, capabilities: Capabilities, device: str) -> None:
    if missing := [op.name for op in missing_ops(graph, capabilities)]:
        raise ValueError(
            f"This model needs {', '.join(missing)}, which the {device} plugin lacks; use another "
            f"device, or a model that needs only {', '.join(sorted(capabilities.ops))}"
        )
    for op in graph.attentions.values():
        if capabilities.head_sizes is not None and op.head_size not in capabilities.head_sizes:
            sizes = sorted(capabilities.head_sizes)
            listed = sizes if len(sizes) <= 32 else f"some from {sizes[0]} to {sizes[-1]}"
            raise ValueError(
                f"This model has heads of size {op.head_size}, but the {device} plugin runs only "
                f"{listed}; use another device, or a model with one of those sizes"
            )


def check_split(shards: list[Graph], capabilities: Capabilities, config: EngineConfig) -> None:
    """The worker runs the whole graph, so an op that it lacks in a shard is due to an option."""
    missing = {op.name for shard in shards for op in missing_ops(shard, capabilities)}
    between_stages = missing & {Send.name, Receive.name}
    needs = {
        "tensor_parallel_size": missing - between_stages,
        "pipeline_parallel_size": between_stages,
    }
    if asked := [f"{name}={getattr(config, name)}" for name, ops in needs.items() if ops]:
        raise ValueError(
            f"The {config.device} plugin cannot run {' or '.join(asked)}, since it lacks "
            f"{', '.join(sorted(missing))}; use 1, or another device. data_parallel_size needs no "
            "collectives"
        )


def _check_buckets(buckets: Buckets, device: str) -> None:
    """Plugins read bucket sizes from environment variables, so they may be invalid."""
    for name, sizes in vars(buckets).items():
        if isinstance(sizes, tuple) and min(sizes, default=1) < 1:
            raise ValueError(
                f"The {device} plugin's {name} buckets are {list(sizes)}; each must be 1 or more"
            )


def _dtype(config: EngineConfig, graph: Graph, capabilities: Capabilities) -> DType:
    if config.dtype != "auto":
        if config.dtype not in capabilities.dtypes:
            raise ValueError(
                f"The {config.device} plugin cannot run dtype={config.dtype!r}; "
                f"use one of {', '.join(capabilities.dtypes)}"
            )
        return config.dtype
    if (stored := graph.stored_dtype) is None:
        return capabilities.dtypes[0]
    if stored in capabilities.dtypes:
        return stored
    log.warning(
        "The %s plugin cannot run %s; using %s", config.device, stored, capabilities.dtypes[0]
    )
    return capabilities.dtypes[0]


def _halves_cache(config: EngineConfig, graph: Graph, settings: Settings) -> bool:
    """A quantised GGUF file is made for llama.cpp, whose KV cache is in float16."""
    is_default = config.dtype == config.kv_cache_dtype == "auto"
    return is_default and settings.dtype == "float32" and graph.stored_dtype is None


def _block_size(config: EngineConfig, capabilities: Capabilities) -> int:
    wanted = config.block_size or capabilities.default_block_size
    if capabilities.block_sizes is None or wanted in capabilities.block_sizes:
        return wanted
    nearest = min(capabilities.block_sizes, key=lambda size: (abs(size - wanted), -size))
    if config.block_size:
        log.warning("The %s plugin has no block_size=%d; using %d", config.device, wanted, nearest)
    return nearest


def _clamp(sizes: tuple[int, ...], wanted: int, config: EngineConfig, name: str) -> int:
    largest = max(sizes, default=wanted)
    if wanted > largest and getattr(config, name):
        log.warning(
            "%s=%d is beyond the %s plugin's largest bucket; using %d",
            *(name, wanted, config.device, largest),
        )
    return min(wanted, largest)


def _clamp_context(buckets: Buckets, wanted: int, config: EngineConfig) -> int:
    contexts = buckets.prefill_context, buckets.decode_context
    largest = min(max(sizes, default=wanted) for sizes in contexts)
    default = None if config.max_model_len else buckets.default_max_model_len
    if default and default < min(wanted, largest):
        log.warning(
            "The %s plugin limits max_model_len to %d by default, since a longer context takes "
            "memory and compilations; set it to go up to %d",
            *(config.device, default, min(wanted, largest)),
        )
        return default
    if wanted <= largest:
        return wanted
    if config.max_model_len:
        raise ValueError(
            f"max_model_len={wanted} is beyond the {config.device} plugin's largest context "
            f"bucket; set it to {largest} or less"
        )
    log.warning("The %s plugin's buckets limit max_model_len to %d", config.device, largest)
    return largest
