"""Instructions by which threads exchange registers, or wait for each other."""

import numpy as np

from ptx_emulator.arithmetic import LOGIC, OF_INTEGERS
from ptx_emulator.decoding import defines, elements
from ptx_emulator.formats import WARP


@defines("shfl", "sync up down bfly idx", together=WARP)
def shuffle(d):
    mode = d.modifiers[1]
    writers = list(map(d.writer, elements(d.operands[0]), ("b32", "pred")))
    read, read_lane, read_limits = (d.reader(operand, "s32") for operand in d.operands[1:4])

    def step(threads):
        lane, given, limits = threads.lane, read_lane(threads) & 31, read_limits(threads)
        segment = limits >> 8 & 31
        limit = lane & segment | limits & 31 & ~segment
        match mode:
            case "up":
                source = lane - given
            case "down":
                source = lane + given
            case "bfly":
                source = lane ^ given
            case "idx":
                source = lane & segment | given & ~segment
        inside = source >= limit if mode == "up" else source <= limit
        values = read(threads)[threads.index + (source - lane) * inside]
        for write, result in zip(writers, (values, inside), strict=False):
            write(threads, result)

    return step


def _across_members(d, source, reduce):
    """`reduce` gets each thread's row of its warp's values, and which of them are members."""
    write, read = d.writer(d.operands[0], d.type), d.reader(d.operands[1], source)
    read_members = d.reader(d.operands[2], "b32")

    def step(threads):
        values, masks = read(threads).reshape(-1, WARP), read_members(threads)
        if (masks == 0xFFFFFFFF).all():
            return write(threads, reduce(values, True).repeat(WARP))
        members = masks[:, None] >> np.arange(WARP) & 1 == 1
        return write(threads, reduce(values.repeat(WARP, 0), members))

    return step


@defines("redux", "sync add min max and or xor", together=WARP)
def reduction(d):
    d.require(d.type != "f32")
    name = d.modifiers[1]
    function = (OF_INTEGERS | LOGIC)[name]

    def reduce(values, members):
        limits = np.iinfo(values.dtype)
        neutral = {"min": limits.max, "max": limits.min, "and": limits.max}.get(name, 0)
        return function.reduce(values, 1, values.dtype, initial=neutral, where=members)

    return _across_members(d, d.type, reduce)


@defines("vote", "sync ballot any all", together=WARP)
def vote(d):
    def reduce(votes, members):
        if "ballot" in d:
            return np.packbits(votes & members, bitorder="little").view(np.uint32)
        return (np.any if "any" in d else np.all)(votes, 1, where=members)

    return _across_members(d, "pred", reduce)


@defines("bar barrier", "cta warp sync aligned", together=None)
def barrier(d):
    if "warp" in d:
        return lambda threads: None
    d.require(d.operands == ("0",))

    def step(threads):
        threads.barriers += threads.active
        threads.shared.after(threads.barriers)

    return step


@defines("fence membar", "proxy async shared global sc acq_rel acquire release cta gl gpu sys")
def fence(d):
    if "proxy" in d:
        return lambda threads: threads.shared.proxy_fence(threads)
    return lambda threads: None  # `transfers` takes the fences of a kernel into account.


@defines("griddepcontrol", "wait launch_dependents")
def dependent_launch(d):
    def step(threads):
        if threads.early is None:
            return
        if "wait" in d:
            threads.early &= ~threads.active
        elif (threads.early & threads.active).any():
            threads.launch.overtaken = True

    return step
