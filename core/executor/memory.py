"""Whether a model fits a device, and how large its KV cache is."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from core.config import EngineConfig
from core.graph.nodes import Graph
from core.plugin import Capabilities, Footprint, Memory, Settings
from core.weights.weight import Weight, itemsize, quantized_bytes

log = logging.getLogger(__name__)

DEFAULT_UTILIZATION = 0.9
SHARED_HEADROOM = 0.1
SHARED_CACHE_BYTES = 4 << 30
SHARED_PREFIX_BYTES = 16 << 20
QUANTIZED_BYTES: dict[str | None, float] = {"int8": 1, "int4": 0.5}
"""Bytes per quantised parameter. Scales come on top, and show in the worker's footprint."""


@dataclass(frozen=True)
class Pool:
    """The memory of a device or a host before loading, and the ranks that allocate from it."""

    memory: Memory
    ranks: tuple[int, ...] = (0,)
    replicas: int = 1
    """How many copies of the model share it."""


def _size(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


def _budget(config: EngineConfig, pool: Pool) -> tuple[int, str]:
    """The bytes available for weights and KV cache together, and advice on how to get more."""
    share, memory = config.gpu_memory_utilization or DEFAULT_UTILIZATION, pool.memory
    # Shared memory also holds this process's requests and results, which a full cache must not
    # push over a container's limit.
    free = int(memory.free * (1 - SHARED_HEADROOM)) if memory.shared else memory.free
    if (allowed := int(share * memory.total / pool.replicas)) < free:
        fewer = " or lower data_parallel_size" if pool.replicas > 1 else ""
        return allowed, f"raise gpu_memory_utilization (now {share}){fewer}"
    return free, "free some memory"


def check_weights_fit(
    config: EngineConfig,
    graphs: Sequence[Graph],
    settings: Settings,
    capabilities: Capabilities,
    pool: Pool,
) -> None:
    """Raise if the weights of the pool's ranks exceed its budget. `graphs` is indexed by rank."""
    weights = [weight for rank in pool.ranks for weight in graphs[rank].weights]
    each = QUANTIZED_BYTES.get(settings.quantization, itemsize(settings.dtype))

    def as_stored(weight: Weight) -> int:
        """The size in the file's format. Zero if it is dequantised, or requantised smaller."""
        size = (capabilities.keeps_quantized and quantized_bytes(weight)) or 0
        return 0 if settings.quantization and size > weight.size * each else size

    kept = [as_stored(weight) for weight in weights]
    needed = sum(size or weight.size * each for size, weight in zip(kept, weights, strict=True))
    precision = "their file's formats" if any(kept) else settings.quantization or settings.dtype
    budget, remedy = _budget(config, pool)
    if needed > budget:
        raise ValueError(
            f"Too little memory: the weights take {_size(needed)} in {precision}, but the "
            f"{config.device} device has {_size(budget)} to give; {remedy}, "
            "or use a smaller model or dtype"
        )


def cache_blocks(
    config: EngineConfig, settings: Settings, pools: Sequence[Pool], costs: Sequence[Footprint]
) -> int:
    """The number of KV blocks, not counting `SPARE_BLOCK`. `costs` has a footprint per pool."""
    blocks, remedy = min(
        _blocks_in(config, settings, pool, cost) for pool, cost in zip(pools, costs, strict=True)
    )
    if blocks * settings.block_size < settings.max_model_len:
        log.warning(
            "The KV cache holds %d tokens, fewer than max_model_len=%d, so longer requests will "
            "be refused; %s",
            *(blocks * settings.block_size, settings.max_model_len, remedy),
        )
    return blocks


def _blocks_in(
    config: EngineConfig, settings: Settings, pool: Pool, cost: Footprint
) -> tuple[int, str]:
    memory = pool.memory
    budget, remedy = _budget(config, pool)
    per_block = max(cost.per_block, 1)
    per_context = -(-settings.max_model_len // settings.block_size)
    if (override := config.num_gpu_blocks_override) or config.kv_cache_memory_bytes:
        name = "num_gpu_blocks_override" if override else "kv_cache_memory_bytes"
        # The override counts blocks of the requested size, which the plugin may not support.
        tokens = (override or 0) * (config.block_size or settings.block_size)
        blocks = -(-tokens // settings.block_size)
        blocks = blocks or (config.kv_cache_memory_bytes or 0) // per_block
        remedy = f"raise {name}"
        if (blocks + 1) * per_block > memory.free - cost.fixed:
            raise ValueError(
                f"Too little memory: {name} asks for a cache of {_size(blocks * per_block)}, but "
                f"only {_size(max(memory.free - cost.fixed, 0))} is free beside the model; lower it"
            )
    else:
        blocks = (budget - cost.fixed) // per_block - 1
        if memory.cache_limit is not None and memory.cache_limit // per_block < blocks:
            blocks, remedy = memory.cache_limit // per_block, "set kv_cache_memory_bytes"
        if memory.shared and config.gpu_memory_utilization is None:
            blocks = min(blocks, max(SHARED_CACHE_BYTES // pool.replicas // per_block, per_context))
        if pool.replicas > 1:
            # Other replicas may be about to load, or may be loaded already. So take only a share
            # of what is free, but at least one full context.
            fair = int(memory.free * (1 - SHARED_HEADROOM)) // pool.replicas - cost.fixed
            blocks = min(blocks, max(fair // per_block - 1, per_context))
        # More blocks would only hold old prefixes, and a tiny model would get millions.
        blocks = min(blocks, max(settings.max_num_seqs, 128) * per_context)
    if blocks < 1:
        raise ValueError(
            f"Too little memory for a KV cache: the model takes {_size(cost.fixed)}, and a block "
            f"{per_block:,} bytes; {remedy}, or lower max_model_len or max_num_batched_tokens"
        )
    return blocks, remedy


def prefix_allowance(config: EngineConfig, memory: Memory, cost: Footprint, blocks: int) -> int:
    """The initial limit on prefix cache blocks that no running request uses."""
    explicit = config.kv_cache_memory_bytes or config.num_gpu_blocks_override
    if explicit or config.gpu_memory_utilization or not memory.shared:
        return blocks
    return max(cost.fixed // 16, SHARED_PREFIX_BYTES) // max(cost.per_block, 1)
