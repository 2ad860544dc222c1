"""Loads, stores, atomics and asynchronous copies."""

import numpy as np

from ptx_emulator.arithmetic import LOGIC, OF_INTEGERS
from ptx_emulator.decoding import defines, elements
from ptx_emulator.errors import Fault
from ptx_emulator.formats import DTYPES, FLOATS, narrow, widen
from ptx_emulator.parser import Address

SPACES = "global", "shared", "local", "param"
ORDERS = "weak volatile relaxed acquire release acq_rel cta gpu sys"
HINTS = (
    "nc ca cg cs cv lu wb wt L1::evict_first L1::evict_last L1::evict_normal L1::no_allocate "
    "L2::cache_hint L2::64B L2::128B L2::256B"
)
ACCESS = f"{' '.join(SPACES)} {ORDERS} {HINTS} v2 v4 v8"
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


def _target(d, operand):
    """Gives the memory, the active threads and their addresses."""
    space = d.among(SPACES)
    d.require(space)
    address = d.address(operand, space)

    def target(threads):
        chosen = np.flatnonzero(threads.active)
        return threads.memories[space], chosen, address(threads)[chosen]

    return target


@defines("ld", ACCESS)
def load(d):
    registers, address = d.operands[:2]
    dtype = DTYPES[d.type]
    if "param" in d:
        d.require(address.base in d.kernel.parameters and not address.offset)
        write = d.writer(registers, d.type)
        return lambda threads: write(
            threads, threads.registers[threads.memories["param"][address.base], dtype]
        )
    write, target = d.vector_writer(registers, d.type), _target(d, address)
    size = dtype.itemsize * len(elements(registers))

    def step(threads):
        memory, chosen, addresses = target(threads)
        write(threads, threads.spread(memory.load(chosen, addresses, size).view(dtype), chosen))

    return step


@defines("st", ACCESS)
def store(d):
    target, read = _target(d, d.operands[0]), d.vector_reader(d.operands[1], d.type)

    def step(threads):
        memory, chosen, addresses = target(threads)
        memory.store(chosen, addresses, read(threads).take(chosen, 0).view(np.uint8))

    return step


@defines("atom red", f"{ACCESS} noftz {' '.join(ATOMICS)}")
def atomic(d):
    result, address, *operands = d.operands if d.name == "atom" else ("_", *d.operands)
    kind, dtype, function = d.type, DTYPES[d.type], ATOMICS[d.among(ATOMICS)]
    target, readers = _target(d, address), [d.vector_reader(each, kind) for each in operands]
    write = d.vector_writer(result, kind) if result != "_" else lambda threads, rows: None
    d.require("L2::cache_hint" not in d)

    def combine(*values):
        if kind in FLOATS:
            return narrow(function(*(widen(x, kind) for x in values)), kind)
        return function(*values)

    def step(threads):
        memory, chosen, addresses = target(threads)
        given = [read(threads)[chosen] for read in readers]
        places, first, place = np.unique(addresses, return_index=True, return_inverse=True)
        seen = np.empty_like(given[0])
        with memory.atomically(chosen[first], places, seen[0].nbytes) as cells:
            values = cells.view(dtype)
            for turn in _turns(place, threads.memories["order"]):
                seen[turn] = values[place[turn]]
                values[place[turn]] = combine(seen[turn], *(x[turn] for x in given))
        write(threads, threads.spread(seen, chosen))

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
    d.require("L2::cache_hint" not in d)
    target, source = d.address(d.operands[0], "shared"), d.address(d.operands[1], "global")
    size, read_length = int(d.operands[2], 0), d.reader(d.operands[-1], "u32")

    def step(threads):
        chosen = np.flatnonzero(threads.active)
        lengths, data = read_length(threads)[chosen], np.zeros((len(chosen), size), np.uint8)
        if (lengths % size).any():
            raise Fault("cp.async copies a part of its size, which Triton never asks for")
        if len(real := chosen[lengths > 0]):
            data[lengths > 0] = threads.memories["global"].load(real, source(threads)[real], size)
        threads.memories["shared"].start_copy(chosen, target(threads)[chosen], data)

    return step


def _group_of_copies(d):
    def step(threads):
        shared = threads.memories["shared"]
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
