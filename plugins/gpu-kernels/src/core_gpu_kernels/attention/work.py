"""The list of work that the attention kernel goes through, which the host makes once a step.

A row is one token's query for one head. The rows of a sequence that share a KV head are cut into
tiles, so that grouped queries fill the matrix units even in decode, whatever their ratio. All the
tiles' keys are laid end to end, and each program of a fixed grid takes an equal stretch. A tile
that a boundary cuts has several parts, which are merged in the order of their keys.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from core.plugin import Batch, Shape
from core_gpu_kernels.bounded import bounded
from core_gpu_kernels.kernels.attention import FAR, Item, Schedule, Sight
from core_gpu_kernels.tuning import FEW_ROWS, tiles

Ints = NDArray[np.int32]

SETUP = 1
"""What it costs to begin and end a tile of rows, in tiles of keys."""
SMALLEST_SHARE = 2
"""In tiles of keys. A smaller part would take longer to merge than to compute."""
MOST_BLOCKS = 1 << 22
"""The entries of a block table that a graph has room for."""
NO_WORK = np.zeros(0, np.int32)


@dataclass(frozen=True)
class Planner:
    """Makes the `meta` of every op with these heads and this sight: the fields of `Work`."""

    group: int
    kv_heads: int
    sight: Sight
    """It only divides the work. The kernel finds each row's keys for itself."""
    paged: bool
    short: Schedule
    long: Schedule

    def __call__(self, batch: Batch) -> tuple[NDArray[Any], ...]:
        starts, cached = batch.starts, batch.cached
        sequences = np.zeros((4, len(cached)), np.int32)
        sequences[0], sequences[2] = starts[:-1], cached
        counts = np.subtract(starts[1:], starts[:-1], out=sequences[1])
        slots = table = NO_WORK
        if self.paged:
            slots, table = cache_slots(batch), self._flat_table(batch, counts, sequences[3])
        # With positions rounded up, a decode keeps its list until it enters another tile of keys.
        rounded = cached | self.short.tile.columns - 1
        lists = _lists(self, counts.tobytes(), rounded.tobytes(), len(batch.tokens), batch.shape)
        return slots, sequences, table, *lists

    def _flat_table(self, batch: Batch, counts: Ints, offsets: Ints) -> NDArray[Any]:
        """The blocks that the step reads, end to end. Block i of s is at `offsets[s] + i`."""
        size, before, rows, own, total = batch.block_size, self.sight.span, [], [], 0
        each = zip(batch.block_table, batch.cached.tolist(), counts.tolist(), strict=False)
        for blocks, cached, count in each:
            first, stop = max(cached - before, 0) // size, tiles(cached + count, size)
            rows.append(blocks[first:stop])
            own.append(total - first)
            total += stop - first
        offsets[: len(own)], table = own, np.concatenate(rows)
        if shape := batch.shape:
            widest = min(shape.blocks, (before + shape.tokens) // size + 2)
            return bounded(table, min(shape.sequences * widest, MOST_BLOCKS))
        return table


def cache_slots(batch: Batch) -> Ints:
    """Where each token's key and value go, or -1 for padding."""
    count, size = batch.starts[-1], batch.block_size
    slots = np.empty(len(batch.tokens), np.int32)
    if batch.shape and batch.shape.tokens == batch.shape.sequences:
        block, offset = np.divmod(batch.cached[:count], size)
        slots[:count] = batch.block_table[batch.starts[:count], block] * size + offset
    else:
        slots[:] = batch.slots()
    slots[count:] = -1
    return slots


@functools.lru_cache(16)
def _lists(
    planner: Planner, counted: bytes, rounded: bytes, tokens: int, shape: Shape | None
) -> tuple[Ints, Ints, Ints]:
    """The counters of arrivals, and the lists for the short tile and for the long one."""
    counts, cached = np.frombuffer(counted, np.int32), np.frombuffer(rounded, np.int32)
    short, long, group = planner.short, planner.long, planner.group
    one_launch = short.segment is not None or tokens <= FEW_ROWS or tokens == len(counts)
    is_long = (np.ones_like(counts) if one_launch else counts) * group > 2 * short.tile.rows
    lists = []
    for schedule, members in (short, ~is_long), (long, is_long):
        # What a graph launches must follow from its shape.
        if not (members.any() or (shape and not one_launch)):
            lists.append(NO_WORK)
            continue
        work = listed(schedule, _row_tiles(planner, schedule, counts * members, cached))
        if shape:
            most = tiles(tokens * group, schedule.tile.rows) + len(counts) + schedule.slots
            room = schedule.programs + 1 + most * len(Item._fields)
            work = np.pad(work, (0, room - len(work)))
        lists.append(work)
    return np.zeros(max(short.slots, long.slots) * planner.kv_heads, np.int32), lists[0], lists[1]


class RowTiles(NamedTuple):
    """Each tile's sequence and first row, and the tiles of keys that it sees: `low` to `high`."""

    sequence: NDArray[Any]
    row: NDArray[Any]
    low: NDArray[Any]
    high: NDArray[Any]


def _row_tiles(planner: Planner, schedule: Schedule, counts: Ints, cached: Ints) -> RowTiles:
    (rows, keys), group, sight = schedule.tile[:2], planner.group, planner.sight
    sequence, index = _runs(-(-counts * group // rows))
    row, cached, count = index * rows, cached[sequence] * planner.paged, counts[sequence]
    first, last = cached + row // group, cached + (row + rows - 1) // group
    low = first // sight.chunk * sight.chunk if sight.chunk else first - sight.before
    high = np.minimum(last + sight.after, cached + count - 1)
    return RowTiles(sequence, row, np.maximum(low, 0) // keys, high // keys + 1)


def listed(schedule: Schedule, row_tiles: RowTiles) -> Ints:
    """Where each program's items begin, and where the last one's end; and then the `Item`s."""
    sequence, row, low, high = row_tiles
    if not len(sequence):
        return np.zeros(schedule.programs + 1, np.int32)
    ends = np.cumsum(high - low + SETUP)
    begins = ends - (high - low + SETUP)
    share = max(tiles(int(ends[-1]), schedule.programs), SMALLEST_SHARE)

    marks = np.arange(share, ends[-1], share)
    cut = ends.searchsorted(marks, "right")
    at = marks - begins[cut] + low[cut]
    cut, at = cut[inside := (at > low[cut]) & (at < high[cut])], at[inside]
    if schedule.segment:
        cut, at = _into_segments(schedule, np.unique(cut), low, high)
    places = np.sort(np.concatenate([begins, begins[cut] + at - low[cut]]))
    program = (places + np.append(places[1:], ends[-1]) - 1) // 2 // share

    parts = 1 + np.bincount(cut, minlength=len(sequence))
    tile, part = _runs(parts)
    key = (places - begins[tile] + low[tile]) * schedule.tile.columns
    slots = np.where(parts > 1, parts, 0)
    items = Item(
        sequence=sequence[tile],
        row=row[tile],
        low=np.where(part, key, 0),
        high=np.where(part + 1 < parts[tile], np.roll(key, -1), FAR),
        part=part,
        parts=parts[tile],
        slot=(np.cumsum(slots) - slots)[tile],
    )
    # Programs that begin at their tile's first key read the same keys at the same time.
    order = np.argsort(2 * program + (part > 0), kind="stable")
    bounds = program.searchsorted(np.arange(schedule.programs + 1))
    return np.concatenate([bounds, np.stack(items, 1)[order].ravel()]).astype(np.int32)


def _into_segments(
    schedule: Schedule, chosen: NDArray[Any], low: NDArray[Any], high: NDArray[Any]
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Cut these tiles at every segment, the longest first, as far as there are slots."""
    assert schedule.segment is not None
    size = schedule.segment // schedule.tile.columns
    chosen = chosen[np.argsort(low[chosen] - high[chosen], kind="stable")]
    cuts = (high[chosen] - 1) // size - low[chosen] // size
    owner, index = _runs(np.where(np.cumsum(cuts + 1) <= schedule.slots, cuts, 0))
    return chosen[owner], (low[chosen[owner]] // size + 1 + index) * size


def _runs(lengths: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """For runs of these lengths, end to end: each element's run, and its index there."""
    run = np.repeat(np.arange(len(lengths)), lengths)
    return run, np.arange(len(run)) - (np.cumsum(lengths) - lengths)[run]
