"""Divides a device's cache memory among the cache groups: full, windowed and recurrent layers."""

from __future__ import annotations

import bisect
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from core.config import EngineConfig
from core.errors import TooLittleMemory
from core.executor.memory import SHARED_HEADROOM, Pool, budget, size_text
from core.plugin import Footprint, GroupSizes, Settings

log = logging.getLogger(__name__)

SHARED_CACHE_BYTES = 4 << 30
SHARED_PREFIX_BYTES = 16 << 20
MIN_CONTEXTS = 128
"""A cache of no set size holds `max_num_seqs` whole contexts at most, or this many if more."""
RECURRENT_CONTEXT = 4096
"""The pools are balanced for sequences of this length if they have a state, or of two windows."""
FULL_SHARE = 0.75
"""The least share of the memory for the full layers, if it cannot hold one whole context."""


class PoolSize(NamedTuple):
    size: int
    """Blocks or slots, not counting the spare one."""
    allowance: int
    """The initial limit on those that hold a prefix which no running request uses."""


@dataclass(frozen=True)
class CacheSizes:
    full: PoolSize
    windows: Mapping[int, PoolSize] = field(default_factory=dict)
    states: PoolSize | None = None
    lazy: bool = False
    """Whether unused prefixes cost memory that other programs might need."""

    @property
    def groups(self) -> GroupSizes:
        return GroupSizes(
            windows={window: pool.size + 1 for window, pool in self.windows.items()},
            state_slots=self.states.size + 1 if self.states else 0,
        )


class Cost(NamedTuple):
    """What the model costs in one pool of memory."""

    footprint: Footprint
    per_state: int = 0


class _Layout:
    """The pools, as a function of the full layers' blocks and a number of typical sequences."""

    def __init__(self, settings: Settings, costs: Sequence[Cost]) -> None:
        self._settings, self._recurrent = settings, any(cost.per_state for cost in costs)
        listed = {window for cost in costs for window in cost.footprint.windows}
        self._windows = sorted(window for window in listed if window < settings.max_model_len)
        self.grouped = bool(self._windows or self._recurrent)
        self.context = self.blocks_of(settings.max_model_len)
        typical = max([RECURRENT_CONTEXT * self._recurrent, *(2 * n for n in self._windows)])
        self.typical = min(self.blocks_of(typical), self.context)

    def blocks_of(self, tokens: int) -> int:
        return -(-tokens // self._settings.block_size)

    def windows(self, blocks: int, sequences: int) -> dict[int, int]:
        step = self.blocks_of(self._settings.max_num_batched_tokens)
        return {n: min(sequences * (self.blocks_of(n) + 1) + step, blocks) for n in self._windows}

    def slots(self, sequences: int) -> int:
        """A running sequence takes two slots, and the rest hold snapshots."""
        return 3 * sequences + 1 if self._recurrent else 0

    def full_bytes(self, cost: Cost) -> int:
        """At least 1, since the engine counts these blocks even if no layer keeps every token."""
        pooled = sum(cost.footprint.windows.get(window, 0) for window in self._windows)
        return max(cost.footprint.per_block - pooled, 1)

    def bytes(self, cost: Cost, blocks: int, sequences: int) -> int:
        each, windows = cost.footprint.windows, self.windows(blocks, sequences)
        windowed = sum(count * each.get(window, 0) for window, count in windows.items())
        return blocks * self.full_bytes(cost) + windowed + self.slots(sequences) * cost.per_state


def size_cache(
    config: EngineConfig, settings: Settings, pools: Sequence[Pool], costs: Sequence[Cost]
) -> CacheSizes:
    """One whole context comes first. The rest is divided to run the most typical sequences."""
    layout, pairs = _Layout(settings, costs), list(zip(pools, costs, strict=True))
    limits = [(*_cache_bytes(config, layout, pool, cost), cost) for pool, cost in pairs]
    most_sequences = max(settings.max_num_seqs, MIN_CONTEXTS)

    def fits(blocks: int, sequences: int) -> bool:
        return all(layout.bytes(cost, blocks, sequences) <= room for room, _, cost in limits)

    if override := config.num_gpu_blocks_override:
        # The override counts blocks of the requested size, which the plugin may not support.
        blocks = layout.blocks_of(override * (config.block_size or settings.block_size))
        sequences = _largest(min(most_sequences, blocks), lambda n: fits(blocks, n)) or 1
    else:
        # More blocks would only hold old prefixes, and a tiny model would get millions.
        most = most_sequences * layout.context
        if any(layout.full_bytes(cost) > 1 for cost in costs):
            most = config.kv_cache_memory_bytes or most
        longest = _largest(most, lambda blocks: fits(blocks, 1))
        least = layout.context if longest >= layout.context else int(FULL_SHARE * longest)
        sequences = _largest(most_sequences, lambda n: fits(max(n * layout.typical, least), n)) or 1
        blocks = _largest(most, lambda blocks: fits(blocks, sequences))

    _, remedy, cost = min(
        limits, key=lambda limit: limit[0] - layout.bytes(limit[2], blocks + 1, sequences)
    )
    if blocks < 1:
        states = f" and recurrent states {size_text(layout.slots(1) * cost.per_state)}" * bool(
            cost.per_state
        )
        raise TooLittleMemory(
            f"Too little memory for a KV cache: the model takes {size_text(cost.footprint.fixed)}, "
            f"and a block {max(cost.footprint.per_block, 1):,} bytes{states}; {remedy}, or lower "
            "max_model_len or max_num_batched_tokens"
        )
    for pool, each in pairs:
        _check_set_size(config, pool, each, layout.bytes(each, blocks, sequences))
    if blocks * settings.block_size < settings.max_model_len:
        log.warning(
            "The KV cache holds %d tokens, fewer than max_model_len=%d, so longer requests will "
            "be refused; %s",
            *(blocks * settings.block_size, settings.max_model_len, remedy),
        )
    if layout.grouped and sequences < min(settings.max_num_seqs, blocks // layout.typical // 4):
        log.warning(
            "To hold one context of %d tokens, the cache has windows or states for only about %d "
            "sequences; lower max_model_len to run more at once",
            *(settings.max_model_len, sequences),
        )
    return _with_allowances(config, layout, pools[0], costs[0], blocks, sequences)


def _largest(most: int, holds: Callable[[int], bool]) -> int:
    """The largest number up to `most` for which `holds`, as it does for all smaller ones; or 0."""
    return bisect.bisect_left(range(1, most + 1), True, key=lambda n: not holds(n))


def _spare_bytes(cost: Cost) -> int:
    return max(cost.footprint.per_block, 1) + cost.per_state


def _cache_bytes(config: EngineConfig, layout: _Layout, pool: Pool, cost: Cost) -> tuple[int, str]:
    """The bytes for the cache, beside its spare blocks, and advice on how to get more."""
    memory, taken = pool.memory, cost.footprint.fixed + _spare_bytes(cost)
    if config.kv_cache_memory_bytes and not config.num_gpu_blocks_override:
        return config.kv_cache_memory_bytes, "raise kv_cache_memory_bytes"
    total, remedy = budget(config, pool)
    room, context = total - taken, layout.bytes(cost, layout.context, 1)
    if config.num_gpu_blocks_override:
        return room, "raise num_gpu_blocks_override"
    if memory.cache_limit is not None and memory.cache_limit < room:
        room, remedy = memory.cache_limit, "set kv_cache_memory_bytes"
    if memory.shared and config.gpu_memory_utilization is None:
        usual = SHARED_CACHE_BYTES // pool.replicas
        # One group cannot lend to another, so a whole context comes on top of the usual size.
        room = min(room, usual + context if layout.grouped else max(usual, context))
    if pool.replicas > 1:
        # Other replicas may be about to load, or may be loaded already. So take only a share
        # of what is free, but at least one full context.
        fair = int(memory.free * (1 - SHARED_HEADROOM)) // pool.replicas - taken
        room = min(room, max(fair, context))
    return room, remedy


def _check_set_size(config: EngineConfig, pool: Pool, cost: Cost, wanted: int) -> None:
    name = "num_gpu_blocks_override" if config.num_gpu_blocks_override else "kv_cache_memory_bytes"
    free = pool.memory.free - cost.footprint.fixed
    if getattr(config, name) and wanted + _spare_bytes(cost) > free:
        raise TooLittleMemory(
            f"Too little memory: {name} asks for a cache of {size_text(wanted)}, but only "
            f"{size_text(max(free, 0))} is free beside the model; lower it"
        )


def _with_allowances(
    config: EngineConfig, layout: _Layout, pool: Pool, cost: Cost, blocks: int, sequences: int
) -> CacheSizes:
    is_set = config.kv_cache_memory_bytes or config.num_gpu_blocks_override
    lazy = pool.memory.shared and not (is_set or config.gpu_memory_utilization)
    spare = max(cost.footprint.fixed // 16, SHARED_PREFIX_BYTES)

    def sized(count: int, each: int) -> PoolSize:
        return PoolSize(count, spare // max(each, 1) if lazy else count)

    per_block, windows = cost.footprint.per_block, layout.windows(blocks, sequences)
    return CacheSizes(
        sized(blocks, layout.full_bytes(cost)),
        {window: sized(count, per_block) for window, count in windows.items()},
        sized(slots, cost.per_state) if (slots := layout.slots(sequences)) else None,
        lazy,
    )
