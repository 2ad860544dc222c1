"""A launch's accesses to global memory, checked afterwards against PTX's memory model.

Two accesses to one place, of which one writes, need an order. Within a warp the program gives it,
within a block a barrier, and between blocks a chain of releases and acquires. Two atomics need
none, nor do two writes of one value. So a race is found whichever way this run happened to go.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from ptx_emulator.errors import Fault
from ptx_emulator.formats import WARP

WHO = np.dtype([(name, np.int32) for name in ("time", "block", "warp", "barriers")])


class Kind(NamedTuple):
    writes: bool
    place: str
    atomic: bool = False
    acquires: bool = False
    releases: bool = False


class Access(NamedTuple):
    kind: Kind
    who: np.ndarray
    addresses: np.ndarray
    size: int
    rows: np.ndarray | None
    """What a plain store wrote."""


class Log:
    def __init__(self):
        self.accesses = []
        self.early = []
        """Those of threads that had yet to wait for the launch before."""

    def add(self, kind, threads, chosen, addresses, size, rows=None):
        who = np.empty(len(chosen), WHO)
        who["time"], who["block"] = len(self.accesses), threads.blocks[threads.block[chosen]]
        who["warp"], who["barriers"] = chosen % threads.size // WARP, threads.barriers[chosen]
        self.accesses.append(Access(kind, who, addresses, size, rows))
        if threads.early is not None and (early := threads.early[chosen]).any():
            self.early.append(Access(kind, who[early], addresses[early], size, None))

    def writes(self):
        return Ranges([each for each in self.accesses if each.kind.writes])

    def check(self):
        written = self.writes()
        shared = [each for each in self.accesses if written.may_meet(each)]
        if not shared:
            return
        first, second = _conflicts(shared, [each.kind for each in self.accesses])
        unordered = ~_in_order(first, second)
        if unordered.any():
            pairs = np.stack([first[unordered], second[unordered]], 1)
            pairs = np.unique(pairs.view("V32")).view(WHO).reshape(-1, 2)
            if len(races := pairs[~self._synchronised(*pairs.T)]):
                raise Fault("a race in global memory" + "".join(map(self._describe, races[0])))

    def check_early(self, running):
        """`running` has the writes of the launches that may not have ended."""
        for access in self.early:
            if access.kind.writes or any(each.meets(access) for each in running):
                described = self._describe(access.who[0])
                raise Fault(f"an access that must follow griddepcontrol.wait{described}")

    def _describe(self, who):
        kind = self.accesses[who["time"]].kind
        verb = "writes" if kind.writes else "reads"
        return f"\n  warp {who['warp']} of block {who['block']} {verb} at {kind.place}"

    def _synchronised(self, first, second):
        """Follows the news of each first access, through the atomics in their order."""
        reached, posted, heard = np.zeros(len(first), bool), {}, defaultdict(list)
        for kind, everyone, addresses, *_ in self.accesses:
            if not (kind.acquires or kind.releases):
                continue
            for who, address in zip(everyone, addresses.tolist(), strict=True):
                if kind.acquires and address in posted:
                    heard[who["block"]].append((who, posted[address]))
                    reached |= posted[address] & _in_order(who, second)
                if kind.releases:
                    news = _in_order(first, who) | posted.get(address, False)
                    for hearer, known in heard[who["block"]]:
                        news |= known & _in_order(hearer, who)
                    posted[address] = news
        return reached


class Ranges:
    """The bytes that some accesses touch."""

    def __init__(self, accesses):
        none = np.zeros(1, np.int64)
        starts = np.concatenate([none, *(each.addresses for each in accesses)])
        stops = np.concatenate([none, *(each.addresses + each.size for each in accesses)])
        order = np.argsort(starts)
        self.starts, self.stops = starts[order], np.maximum.accumulate(stops[order])

    def _overlap(self, starts, stops):
        return self.stops[np.searchsorted(self.starts, stops) - 1] > starts

    def may_meet(self, access):
        return self._overlap(access.addresses.min(), access.addresses.max() + access.size)

    def meets(self, access):
        return self._overlap(access.addresses, access.addresses + access.size).any()


def _in_order(first, second):
    same_warp = (first["warp"] == second["warp"]) & (first["time"] < second["time"])
    return (first["block"] == second["block"]) & (
        same_warp | (first["barriers"] < second["barriers"])
    )


def _conflicts(accesses, kinds):
    """Pairs each access with the last write before it, and each read with the next write too."""
    cell = min(8, *(each.size for each in accesses))
    parts = [_cells(each, cell) for each in accesses]
    cells, values, who = (np.concatenate(each) for each in zip(*parts, strict=True))
    order = np.argsort(cells, kind="stable")
    cells, values, who, index = cells[order], values[order], who[order], np.arange(len(order))
    writes, atomic = np.array([(each.writes, each.atomic) for each in kinds])[who["time"]].T

    last = np.maximum.accumulate(np.where(writes, index, -1))
    following = np.minimum.accumulate(np.where(writes, index, len(index))[::-1])[::-1]
    a, b = np.concatenate([last[:-1], index[~writes]]), np.r_[index[1:], following[~writes]]
    inside = (a >= 0) & (b < len(index))
    a, b = a[inside], b[inside]
    alike = writes[a] & writes[b] & ~atomic[a] & ~atomic[b] & (values[a] == values[b])
    conflict = (cells[a] == cells[b]) & ~(atomic[a] & atomic[b]) & ~alike
    return who[a[conflict]], who[b[conflict]]


def _cells(access, cell):
    count = access.size // cell
    cells = (access.addresses[:, None] // cell + np.arange(count)).ravel()
    values = np.zeros(len(cells), f"u{cell}") if access.rows is None else access.rows
    return cells, values.view(f"u{cell}").ravel(), access.who.repeat(count)
