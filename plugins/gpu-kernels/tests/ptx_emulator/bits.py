"""Moves, logic, shifts and fields of bits."""

import numpy as np

from ptx_emulator.arithmetic import LOGIC
from ptx_emulator.decoding import defines, elements
from ptx_emulator.formats import DTYPES, UNSIGNED

NIBBLES = np.arange(0, 16, 4, dtype=np.uint32)


@defines("mov")
def move(d):
    targets, sources = map(elements, d.operands)
    if len(targets) == len(sources) == 1:
        write, read = d.writer(*targets, d.type), d.reader(*sources, d.type)
        return lambda threads: write(threads, read(threads))
    bits = 8 * DTYPES[d.type].itemsize
    result, source = f"b{bits // len(targets)}", f"b{bits // len(sources)}"
    write, read = d.vector_writer(targets, result), d.vector_reader(sources, source)
    return lambda threads: write(threads, read(threads).view(DTYPES[result]))


@defines("cvta", "to global")
def same_address(d):
    return d.elementwise(lambda address: address)


@defines("and or xor not")
def logic(d):
    return d.elementwise(LOGIC.get(d.name, np.invert))


@defines("lop3")
def truth_table(d):
    def compute(a, b, c, table):
        result = np.zeros_like(a)
        for row in range(8):
            if table[0] >> row & 1:
                result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    return d.elementwise(compute)


@defines("shl shr")
def shift(d):
    """In numpy as in PTX, a shift by the whole width or more leaves only zeros, or the sign."""
    function, dtype = np.left_shift if d.name == "shl" else np.right_shift, DTYPES[d.type]
    if d.operands[2].isdigit():
        return d.elementwise(function)
    return d.elementwise(
        lambda x, count: function(x, np.minimum(count, 64).astype(dtype)), None, [d.type, "u32"]
    )


@defines("shf", "l r wrap clamp")
def funnel_shift(d):
    def compute(low, high, count):
        both = high.astype(np.uint64) << 32 | low
        count = count & 31 if "wrap" in d else np.minimum(count, 32)
        return (both << count >> 32 if "l" in d else both >> count).astype(np.uint32)

    return d.elementwise(compute)


@defines("bfe")
def extract(d):
    dtype = DTYPES[d.type]
    bits = 8 * dtype.itemsize

    def compute(x, start, length):
        start, length = (np.minimum(each & 255, bits).astype(dtype) for each in (start, length))
        return x >> start << (bits - length) >> (bits - length)

    return d.elementwise(compute, None, [d.type, "u32", "u32"])


@defines("bfi")
def insert(d):
    def compute(field, x, start, length):
        start, length = ((each & 255).astype(x.dtype) for each in (start, length))
        mask = ((1 << length) - 1) << start
        return x & ~mask | field << start & mask

    return d.elementwise(compute, None, [d.type, d.type, "u32", "u32"])


@defines("prmt")
def permute(d):
    def compute(a, b, selector):
        both, choices = b.astype(np.uint64) << 32 | a, selector >> NIBBLES[:, None]
        chosen = (both >> 8 * (choices & 7)).astype(np.uint8)
        chosen = np.where(choices & 8, (chosen >> 7) * 255, chosen)
        return np.ascontiguousarray(chosen.T).view(np.uint32).ravel()

    return d.elementwise(compute)


@defines("popc clz brev")
def count_or_reverse(d):
    size = DTYPES[d.type].itemsize

    def compute(x):
        bits = np.unpackbits(x.view(np.uint8), bitorder="little").reshape(len(x), -1)[:, ::-1]
        if d.name == "brev":
            return np.packbits(bits.ravel(), bitorder="little").view(UNSIGNED[size])
        return (bits if d.name == "popc" else bits.cumsum(1) == 0).sum(1, dtype=np.uint32)

    return d.elementwise(compute, d.type if d.name == "brev" else "u32")
