"""Loads, stores, atomics and asynchronous copies."""

import numpy as np

from ptx_emulator.arithmetic import LOGIC, OF_INTEGERS
from ptx_emulator.decoding import defines, elements
from ptx_emulator.errors import Fault
from ptx_emulator.formats import DTYPES, FLOATS, narrow, widen
from ptx_emulator.parser import Address
from ptx_emulator.races import Kind

SPACES = "global", "shared", "local", "param"
ATOMIC_ORDERS = "volatile", "relaxed", "acquire", "release", "acq_rel"
HINTS = (
    "nc ca cg cs cv lu wb wt L1::evict_first L1::evict_last L1::evict_normal L1::no_allocate "
    "L2::cache_hint L2::64B L2::128B L2::256B"
)
ACCESS = " ".join([*SPACES, *ATOMIC_ORDERS, HINTS, "weak cta gpu sys v2 v4 v8"])
ATOMICS = {
    **{name: OF_INTEGERS[name] for name in ("add", "min", "max")},
    **LOGIC,
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
}


def shared_bytes(instruction):
    """How many bytes of shared memory each of its addresses stands for, if any."""
    if "shared" not in instruction.modifiers or instruction.name == "fence":
        return None
    if instruction.name == "cp":
        return int(instruction.operands[2], 0)
    if instruction.name.endswith("matrix"):
        return 16
    data = next(each for each in instruction.operands if not isinstance(each, Address))
    return DTYPES[instruction.types[-1]].itemsize * len(elements(data))


class Place:
    """The memory operand of an instruction."""

    def __init__(self, d, operand, size, space=None):
        self.space, self.size = space or d.among(SPACES), size
        d.require(self.space)
        self.address, self.kind = d.address(operand, self.space), _kind(d)

    def locate(self, threads, chosen, stored=None):
        """Gives the memory, and the addresses of the chosen threads."""
        addresses = self.address(threads)[chosen]
        if self.space != "global":
            return getattr(threads, self.space), addresses
        threads.launch.log.add(self.kind, threads, chosen, addresses, self.size, stored)
        return threads.launch.memory, addresses

    def load(self, threads, chosen):
        memory, addresses = self.locate(threads, chosen)
        return memory.load(chosen, addresses, self.size)


def _kind(d):
    """In a kernel with a fence between blocks, every atomic is taken to have one on each side."""
    reads, writes = d.name in ("ld", "cp", "atom"), d.name in ("st", "atom", "red")
    atomic = d.name in ("atom", "red") or bool(d.among(ATOMIC_ORDERS))
    if not atomic or "cta" in d:
        return Kind(writes, d.place, atomic)
    both = "acq_rel" in d or any(map(_is_fence_between_blocks, d.kernel.instructions))
    acquires, releases = reads and (both or "acquire" in d), writes and (both or "release" in d)
    return Kind(writes, d.place, atomic, acquires, releases)


def _is_fence_between_blocks(instruction):
    scopes = {"gl", "gpu", "sys"}.intersection(instruction.modifiers)
    return instruction.name in ("fence", "membar") and bool(scopes)


@defines("ld", ACCESS)
def load(d):
    registers, address = d.operands[:2]
    dtype = DTYPES[d.type]
    if "param" in d:
        d.require(address.base in d.kernel.parameters and not address.offset)
        write = d.writer(registers, d.type)
        return lambda threads: write(
            threads, threads.registers[threads.launch.arguments[address.base], dtype]
        )
    write = d.vector_writer(registers, d.type)
    place = Place(d, address, dtype.itemsize * len(elements(registers)))

    def step(threads):
        chosen = np.flatnonzero(threads.active)
        write(threads, threads.spread(place.load(threads, chosen).view(dtype), chosen))

    return step


@defines("st", ACCESS)
def store(d):
    address, registers = d.operands[:2]
    read = d.vector_reader(registers, d.type)
    place = Place(d, address, DTYPES[d.type].itemsize * len(elements(registers)))

    def step(threads):
        chosen = np.flatnonzero(threads.active)
        rows = read(threads).take(chosen, 0).view(np.uint8)
        memory, addresses = place.locate(threads, chosen, rows)
        memory.store(chosen, addresses, rows)

    return step


@defines("atom red", f"{ACCESS} noftz {' '.join(ATOMICS)}")
def atomic(d):
    result, address, *operands = d.operands if d.name == "atom" else ("_", *d.operands)
    kind, dtype, function = d.type, DTYPES[d.type], ATOMICS[d.among(ATOMICS)]
    place = Place(d, address, dtype.itemsize * len(elements(operands[0])))
    readers = [d.vector_reader(each, kind) for each in operands]
    write = d.vector_writer(result, kind) if result != "_" else lambda threads, rows: None
    d.require("L2::cache_hint" not in d)

    def combine(*values):
        if kind in FLOATS:
            return narrow(function(*(widen(x, kind) for x in values)), kind)
        return function(*values)

    def step(threads):
        active, given = np.flatnonzero(threads.active), [read(threads) for read in readers]
        seen = np.zeros_like(given[0])
        for turn in _turns(place.address(threads)[active], threads.launch.order):
            chosen = active[turn]
            memory, addresses = place.locate(threads, chosen)
            seen[chosen] = memory.get(chosen, addresses, place.size).view(dtype)
            changed = combine(seen[chosen], *(each[chosen] for each in given))
            memory.set(chosen, addresses, changed.view(np.uint8))
        write(threads, seen)

    return step


def _turns(places, order):
    """The threads in a random order, as sets in which no two have the same place."""
    queue = np.lexsort([order.random(len(places)), places])
    ranks = np.arange(len(queue)) - np.searchsorted(places[queue], places[queue])
    return np.split(queue[np.argsort(ranks)], np.bincount(ranks).cumsum()[:-1])


@defines("cp", f"async commit_group wait_group wait_all shared global {HINTS}")
def copy(d):
    if "shared" not in d:
        return _group_of_copies(d)
    operands = d.operands[:-1] if "L2::cache_hint" in d else d.operands
    size, read_length = int(operands[2], 0), d.reader(operands[-1], "u32")
    target, source = d.address(operands[0], "shared"), Place(d, operands[1], size, "global")

    def step(threads):
        chosen = np.flatnonzero(threads.active)
        lengths, data = read_length(threads)[chosen], np.zeros((len(chosen), size), np.uint8)
        if (lengths % size).any():
            raise Fault("cp.async copies a part of its size, which Triton never asks for")
        if len(real := chosen[lengths > 0]):
            data[lengths > 0] = source.load(threads, real)
        threads.shared.start_copy(chosen, target(threads)[chosen], data)

    return step


def _group_of_copies(d):
    def step(threads):
        shared = threads.shared
        if "wait_group" not in d:
            shared.copies.commit(threads.active)
        if "commit_group" not in d:
            shared.finish_copies(threads.active, int(d.operands[0], 0) if d.operands else 0)

    return step


@defines("createpolicy", "fractional L2::evict_first L2::evict_last L2::evict_normal")
def cache_policy(d):
    return lambda threads: None


@defines("prefetch", "global L1 L2 L2::evict_last L2::evict_normal")
def prefetch(d):
    return lambda threads: None
