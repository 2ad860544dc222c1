"""Steps that reach a real model's sizes along one axis, at little cost."""

from __future__ import annotations

import itertools
from dataclasses import replace

import numpy as np

from core.testing.conformance.maths import Array
from core.testing.conformance.sequence import BenchSeq
from core.testing.conformance.sweep import SweepBench


def _powers_of_two(first: int, stop: int) -> list[int]:
    return [1 << bits for bits in range(stop.bit_length()) if first <= 1 << bits < stop]


def short(bench: SweepBench) -> None:
    """Several rows and then few, since backends choose kernels by the row count."""
    bench.finish(bench.sequence(18), bench.sequence(3), decoded=1)


def many_rows_and_few(bench: SweepBench) -> None:
    long_chunk(bench)
    short(bench)


def high_tokens(bench: SweepBench) -> None:
    size = bench.sizes.vocabulary
    tokens = [size - 1, *(n + 1 for n in _powers_of_two(256, size - 1)), size - 2]
    bench.finish(bench.sequence(len(tokens), tokens))


def far_positions(bench: SweepBench) -> None:
    """A few tokens from each power of two on, of which the last is decoded. It caches no keys."""
    context = bench.settings.max_model_len
    starts = sorted({0, *_powers_of_two(256, context - 6), context - 3})
    positions = np.add.outer(starts, np.arange(3)).ravel()
    sequence = bench.at(positions, bench.allocate(1) * -(-context // bench.settings.block_size))
    for _ in starts:
        for count in 2, 1:
            bench.advance({sequence: count})


def haystack(bench: SweepBench) -> BenchSeq:
    """A sequence that fills the context. All of it is filler, but for a few tokens, the needles.

    The blocks without a needle are one and the same, so only the needles have to be run. Each ends
    a block, at distances that double from either end, or starts the next. Among them are the edges
    of the window and of the last chunk. The last four tokens are left to run.
    """
    size = bench.settings.block_size
    count = bench.settings.max_model_len // size
    distances = _powers_of_two(max(1024 // size, 1), count)
    ends = np.array([1, *distances, *(count - each for each in distances)]) * size
    last = np.arange(max(count * size - 4, 0), count * size)
    positions: Array = np.union1d([*(ends - 1), *(each * size for each in distances)], last)
    table = bench.allocate(1) * count
    for block in np.unique(positions // size):
        (table[block],) = bench.allocate(1)
    bench.fill(sorted(set(table)), token=bench.sizes.vocabulary)
    sequence = bench.at(positions, table)
    while sequence.left > len(last):
        bench.step({sequence: 1}, rows=[])
    return sequence


def long_context(bench: SweepBench) -> None:
    """The end comes first, as it shows best which needles are missed. Then shorter contexts.

    Of the two decodes at the end, the first has a context that no size of a part divides.
    """
    sequence = haystack(bench)
    bench.finish(sequence, bench.sequence(3), decoded=2)
    for needle in range(1, len(sequence.tokens) // 3):
        bench.step({replace(sequence, cached=needle): 1})


def two_long_contexts(bench: SweepBench) -> None:
    bench.finish(haystack(bench), haystack(bench), decoded=2)


def long_chunk(bench: SweepBench) -> None:
    """One step of as many tokens and scored rows as the settings allow, and a decode after it."""
    settings = bench.settings
    count = min(settings.max_num_batched_tokens, settings.max_model_len - 1)
    sequence = bench.sequence(count + 1)
    rows = np.linspace(count - 1, 0, min(count, settings.max_scored_rows), dtype=int)[::-1]
    bench.step({sequence: count}, rows.tolist())
    bench.step({sequence: 1})


def chunks_of_any_size(bench: SweepBench) -> None:
    """Also a step between each two powers of two, and a long chunk that follows cached tokens."""

    def run(count: int) -> None:
        bench.step({sequence: count}, range(max(count - settings.max_scored_rows, 0), count))

    long_chunk(bench)
    if not bench.mixes:  # Each would be padded to the longest.
        return
    settings = bench.settings
    count = min(settings.max_num_batched_tokens, settings.max_model_len - 1)
    sequence = bench.sequence(count // 2 + 16)
    for size in _powers_of_two(8, count // 2):
        sequence.cached = 0
        run(size + 7)
    sequence.cached = 0
    run(min(77, sequence.left - 1))
    run(sequence.left)


def many_sequences(bench: SweepBench) -> None:
    """They start in one step, at several lengths, and then all decode."""
    settings = bench.settings
    kinds = [bench.sequence(length) for length in (2, 9, 3, 5, 8, 2, 4)]
    bench.release(*kinds)
    running = [
        replace(kind, blocks=bench.allocate(len(kind.tokens)))
        for kind in itertools.islice(itertools.cycle(kinds), settings.max_num_seqs)
    ]
    longest = settings.max_num_batched_tokens // len(running) if bench.mixes else 1
    counts = {sequence: min(sequence.left - 1, longest) for sequence in running}
    bench.step(counts, (np.cumsum(list(counts.values())) - 1).tolist())
    bench.step(dict.fromkeys(running[::-1], 1))


def high_blocks(bench: SweepBench) -> None:
    """Ids that collide if their high bits are dropped, and the highest, if they are rounded."""
    size, highest = bench.settings.block_size, max(bench.free)
    ids = dict.fromkeys([highest, 1, highest - 1, *(1 + n for n in _powers_of_two(64, highest))])
    bench.free = list(ids)
    if bench.graph.state_bytes:  # A sequence's slot is its first block.
        running = [replace(bench.at(np.arange(2), []), blocks=[slot] * 2) for slot in ids]
    else:
        most = bench.settings.max_model_len // size
        counts = np.diff([*range(0, len(ids), most), len(ids)])
        running = [bench.sequence(count * size) for count in counts.tolist()]
    bench.finish(*running, decoded=1)
