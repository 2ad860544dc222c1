"""Window pools: windowed layers with a table of their own, whose old blocks are freed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from core.graph import functions as f
from core.graph.ops import GroupedQuery
from core.plugin import SPARE_BLOCK, Attention, ChunkedAttention, Graph, Node, Paged, SinkAttention
from core.testing.conformance.bench import Bench
from core.testing.conformance.check import CheckGroup, expect
from core.testing.conformance.device import Device
from core.testing.conformance.graphs import Graphs
from core.testing.conformance.maths import Array
from core.testing.conformance.sequence import BenchSeq

group = CheckGroup("windows")

POOL = 8
"""The blocks of each pool, which are fewer than the full layers have."""


class PooledBench(Bench):
    """Gives each window a pool, and frees and reuses a block as soon as the contract allows."""

    def __init__(self, device: Device, output: Node, size: int) -> None:
        caches = Graph.ending_at(output).caches.values()
        windows = sorted(
            {each.window for each in caches if isinstance(each, Paged) and each.window}
        )
        about = f"attention with a pool for each window of {windows}, whose old blocks are reused,"
        super().__init__(
            device,
            output,
            about,
            context=5 * size,
            sequences=2,
            tokens=2 * size,
            room=2,
            block_size=size,
            windows=dict.fromkeys(windows, POOL),
        )
        self.pools = {window: (1 + self._rng.permutation(POOL)).tolist() for window in windows}

    def step(
        self, counts: Mapping[BenchSeq, int], rows: Iterable[int] | None = None
    ) -> dict[BenchSeq, Array]:
        size = self.settings.block_size
        for sequence, count in counts.items():
            tables = sequence.window_blocks = sequence.window_blocks or {n: [] for n in self.pools}
            for window, table in tables.items():
                while len(table) * size < sequence.cached + count:
                    table.append(self.pools[window].pop(0))
        outputs = super().step(counts, rows)
        for sequence in counts:
            for window, table in (sequence.window_blocks or {}).items():
                behind = max(sequence.cached - window + 1, 0) // size
                self.pools[window][:0] = [each for each in table[:behind] if each != SPARE_BLOCK]
                table[:behind] = [SPARE_BLOCK] * behind
        return outputs


def _layers(device: Device, block_size: int) -> Node:
    """A full layer and a windowed one, and each newer kind with a window that the worker runs."""
    graphs, size = Graphs(), device.head_size()
    common = 4, 2, size, 1.5 * size**-0.5

    def layer(op: GroupedQuery) -> Node:
        q, k, v = (graphs.input(heads * size) for heads in (4, 2, 2))
        return f.attention(q, k, v, op)

    window = block_size // 2 + 3
    output = layer(Attention(*common)) + layer(Attention(*common, window))
    newer = (
        SinkAttention(*common, graphs.weight(4), window),
        ChunkedAttention(*common, 2 * block_size + 3),
    )
    return sum((each for each in map(layer, newer) if device.runs(each)), output)


@group.check()
def pools(device: Device) -> None:
    size = min(device.capabilities.block_sizes or [8], key=lambda size: abs(size - 8))
    with PooledBench(device, _layers(device, size), size) as bench:
        found = bench.footprint
        expect(
            min(found.windows.values()) > 0 and sum(found.windows.values()) < found.per_block,
            f"Footprint.windows is {dict(found.windows)} and per_block is {found.per_block}, but "
            "the first are parts of the second, which also counts the full layers",
        )
        first, second = bench.sequence(5 * size), bench.sequence(4 * size)
        prefills = (2 * size - 1, 1), (1, size + 1), (size + 2, size), (size - 3, 1)
        for counts in *prefills, (1, 1), (1, 1):
            bench.advance(dict(zip((first, second), counts, strict=True)))
