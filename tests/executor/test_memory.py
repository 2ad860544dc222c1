import pytest

from core.config import EngineConfig
from core.executor.memory import Pool, cache_blocks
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
    assert cache_blocks(config, SETTINGS, [pool], [cost]) == blocks


@pytest.mark.parametrize(("asked", "blocks"), [(None, 3), (16, 3), (64, 12), (8, 2)])
def test_a_count_of_blocks_keeps_its_tokens_when_their_size_is_replaced(asked, blocks):
    config = EngineConfig(model="any", num_gpu_blocks_override=3, block_size=asked)
    pool, cost = Pool(Memory(total=1000, free=1000)), Footprint(fixed=100, per_block=10)
    assert cache_blocks(config, SETTINGS, [pool], [cost]) == blocks
