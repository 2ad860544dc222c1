import random
from array import array
from types import SimpleNamespace

import pytest

from core.engine.block_table import BlockTable
from core.engine.kv_cache import KvCacheManager
from core.executor.cache_sizes import CacheSizes, PoolSize
from core.plugin import SPARE_BLOCK

BLOCK = 4


def manager(blocks, caching, allowance):
    settings = SimpleNamespace(block_size=BLOCK)
    return KvCacheManager(CacheSizes(PoolSize(blocks, allowance)), settings, caching)


def start(cache, tokens):
    """Admit and compute a sequence. Returns its table and how many tokens were found."""
    table, tokens = BlockTable(), array("i", tokens)
    found = cache.admit(table, tokens, len(tokens) - 1)
    if found is not None:
        cache.advance(table, tokens, len(tokens))
    return table, found


def visit(cache, tokens):
    table, found = start(cache, tokens)
    cache.release(table)
    return found


def prompt(name, blocks):
    return [name] * (blocks * BLOCK + 1)


def test_only_whole_blocks_before_the_last_token_are_shared():
    cache = manager(16, True, 16)
    first, _ = start(cache, range(12))
    second, found = start(cache, range(12))
    assert found == 8
    assert first.ids[:2] == second.ids[:2] and first.ids[2] != second.ids[2]


def test_equal_tokens_after_another_prefix_are_not_shared():
    cache = manager(16, True, 16)
    visit(cache, [1] * 4 + [2] * 4 + [0])
    visit(cache, [3] * 4 + [0])
    assert visit(cache, [3] * 4 + [2] * 4 + [0]) == 4


def test_the_end_of_the_least_recently_used_prefix_goes_first():
    cache = manager(5, True, 5)
    for name, blocks in (1, 2), (2, 2), (1, 2), (3, 1):
        visit(cache, prompt(name, blocks))
    assert visit(cache, prompt(1, 2)) == 2 * BLOCK
    assert visit(cache, prompt(2, 2)) == BLOCK


def test_prefixes_that_nobody_asks_for_again_stay_within_the_allowance():
    cache, touched = manager(1000, True, 10), set()
    for name in range(100):
        table, _ = start(cache, prompt(name, 3))
        touched.update(table.ids)
        cache.release(table)
    assert len(touched) <= 10 + 4


def test_the_allowance_does_not_limit_running_sequences():
    cache = manager(100, True, 0)
    visit(cache, prompt(1, 10))
    assert start(cache, prompt(2, 99))[1] == 0
    assert cache.pools[0].free == 0


def test_the_allowance_grows_to_hold_prefixes_that_come_back():
    cache = manager(1000, True, 4)
    rounds = [[visit(cache, prompt(name, 5)) for name in range(20)] for _ in range(4)]
    assert sum(rounds[1]) < 20 * 5 * BLOCK
    assert rounds[-1] == [5 * BLOCK] * 20


@pytest.mark.parametrize("seed", range(20))
def test_random_use_against_a_model_of_the_memory(seed):
    rng = random.Random(seed)
    size, caching = rng.randint(4, 40), seed % 5 != 0
    cache = manager(size, caching, rng.choice([0, 3, size]))
    live, memory, hits = [], {}, 0  # memory[block] is the whole prefix that was computed into it.

    def compute(table, tokens, first):
        for index in range(first // BLOCK, len(table.ids)):
            assert sum(table.ids[index] in other.ids for other, _ in live) == 1
            memory[table.ids[index]] = tokens[: (index + 1) * BLOCK]
        cache.advance(table, tokens, len(tokens))

    for _ in range(500):
        action, free = rng.random(), cache.pools[0].free
        if action < 0.35 or not live:
            table = BlockTable()
            tokens = array("i", rng.choices([0, 1], [8, 1], k=rng.randint(1, 18)))
            found = cache.admit(table, tokens, len(tokens) - 1)
            if found is None:
                assert not table.ids and cache.pools[0].free == free < len(tokens) / BLOCK
                continue
            hits += found
            live.append((table, tokens))
            compute(table, tokens, found)
        elif action < 0.65:
            table, tokens = rng.choice(live)
            if cache.grow(table, len(tokens) + 1):
                tokens.append(0)
                compute(table, tokens, len(tokens) - 1)
            else:
                assert free == 0
        elif action < 0.68:
            cache.uncache(rng.choice(live)[0])
        elif action < 0.99:
            cache.release(live.pop(rng.randrange(len(live)))[0])
        else:
            cache.reset_prefix_cache()

        held = {block for table, _ in live for block in table.ids}
        assert cache.pools[0].free == size - len(held)
        assert held <= set(range(size + 1)) - {SPARE_BLOCK}
        for table, tokens in live:
            ends = range(BLOCK, len(tokens) + BLOCK, BLOCK)
            assert [memory[block] for block in table.ids] == [tokens[:end] for end in ends]
    assert bool(hits) == caching
