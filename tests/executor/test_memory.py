from dataclasses import replace

import pytest

from core.config import EngineConfig
from core.executor.cache_sizes import Cost, size_cache
from core.executor.memory import Pool
from core.plugin import Footprint, Memory, Settings

SETTINGS = Settings(
    dtype="float32",
    block_size=16,
    max_model_len=64,
    max_num_seqs=4,
    max_num_batched_tokens=64,
    max_scored_rows=64,
)


@pytest.mark.parametrize(
    ("limit", "options", "blocks"),
    [(None, {}, 79), (10**6, {}, 79), (300, {}, 30), (300, {"kv_cache_memory_bytes": 500}, 50)],
)
def test_a_device_may_limit_the_default_cache(limit, options, blocks):
    pool = Pool(Memory(total=1000, free=1000, cache_limit=limit))
    config, cost = EngineConfig(model="any", **options), Footprint(fixed=100, per_block=10)
    assert size_cache(config, SETTINGS, [pool], [Cost(cost)]).full.size == blocks


@pytest.mark.parametrize(("asked", "blocks"), [(None, 3), (16, 3), (64, 12), (8, 2)])
def test_a_count_of_blocks_keeps_its_tokens_when_their_size_is_replaced(asked, blocks):
    config = EngineConfig(model="any", num_gpu_blocks_override=3, block_size=asked)
    pool, cost = Pool(Memory(total=1000, free=1000)), Footprint(fixed=100, per_block=10)
    assert size_cache(config, SETTINGS, [pool], [Cost(cost)]).full.size == blocks


LONG = replace(SETTINGS, max_model_len=32_000, max_num_seqs=64, max_num_batched_tokens=1024)
GEMMA = Cost(Footprint(fixed=0, per_block=6000, windows={1024: 5000}))
HYBRID = Cost(Footprint(fixed=0, per_block=1000), per_state=100_000)


def sized(*costs, settings=LONG, **options):
    pools = [Pool(Memory(total=10**12, free=10**12))] * len(costs)
    return size_cache(EngineConfig(model="any", **options), settings, pools, costs)


def bytes_of(sizes, cost):
    windows = cost.footprint.windows
    windowed = sum(pool.size * windows.get(window, 0) for window, pool in sizes.windows.items())
    states = sizes.states.size * cost.per_state if sizes.states else 0
    return sizes.full.size * (cost.footprint.per_block - sum(windows.values())) + windowed + states


def test_five_windowed_layers_in_six_hold_32000_tokens_in_a_quarter_of_the_memory():
    sizes = sized(GEMMA, kv_cache_memory_bytes=32_000 // 16 * 6000 // 4)
    assert sizes.full.size * 16 >= 32_000 and sizes.windows[1024].size * 16 > 1024 + 1024


@pytest.mark.parametrize("size", [500_000, 1_234_567, 3_000_000, 50_000_000, 10**9])
@pytest.mark.parametrize("costs", [[GEMMA], [HYBRID], [GEMMA, HYBRID]])
def test_the_groups_together_fill_the_cache_and_no_more(costs, size):
    sizes = sized(*costs, kv_cache_memory_bytes=size)
    assert size - 6000 < max(bytes_of(sizes, cost) for cost in costs) <= size


def test_with_room_to_spare_every_sequence_gets_its_window_and_its_states():
    sizes = sized(GEMMA, HYBRID, kv_cache_memory_bytes=10**9)
    assert sizes.windows[1024].size * 16 > 64 * 1024 and sizes.states.size > 2 * 64


def test_a_window_as_long_as_the_context_needs_no_pool():
    sizes = sized(GEMMA, settings=replace(LONG, max_model_len=1024), kv_cache_memory_bytes=600_000)
    assert (sizes.full.size, sizes.windows) == (100, {})


@pytest.mark.parametrize(
    "cost",
    [
        Cost(Footprint(fixed=0, per_block=5000, windows={1024: 5000})),
        Cost(Footprint(fixed=0, per_block=0), per_state=100_000),
    ],
)
def test_blocks_that_no_layer_fills_are_not_counted_by_the_byte(cost):
    assert sized(cost, kv_cache_memory_bytes=10**10).full.size == 128 * 32_000 // 16


def test_a_cache_too_small_for_the_states_says_so():
    with pytest.raises(ValueError, match=r"recurrent states 0\.4 MiB; raise kv_cache_memory_bytes"):
        sized(HYBRID, kv_cache_memory_bytes=300_000)
