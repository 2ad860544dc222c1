"""The matrix units: `mma` for a warp, `wgmma` for four, and the moves of their fragments.

A lane is one of 8 rows by 4 columns. In every fragment, a register is 4 bytes of one row of a
matrix of 8 rows by 16 bytes.
"""

import functools

import numpy as np

from ptx_emulator.decoding import defines
from ptx_emulator.errors import Fault
from ptx_emulator.formats import DTYPES, WARP, canonical, widen

WARPGROUP = 4 * WARP
MMA_SHAPES = "m16n8k4 m16n8k8 m16n8k16 m16n8k32"
WGMMA_SHAPES = " ".join(f"m64n{n}k{k}" for n in range(8, 257, 8) for k in (8, 16, 32))


def _numbers(rows, kind):
    """In float64 the sum of a row is all but exact, so it does not depend on BLAS's order."""
    return widen(rows, kind).astype(np.float64)


def _left(registers, kind):
    """For each warp, 16 rows. Registers go down, and then across."""
    tiles = registers.reshape(-1, 8, 4, registers.shape[1] // 2, 2).transpose(0, 4, 1, 3, 2)
    return _numbers(np.ascontiguousarray(tiles).reshape(len(tiles), 16, -1), kind)


def _right(registers, kind):
    tiles = registers.reshape(-1, 8, 4, registers.shape[1]).swapaxes(2, 3)
    return _numbers(np.ascontiguousarray(tiles).reshape(len(tiles), 8, -1), kind).swapaxes(1, 2)


def _fragments(products):
    """A thread holds pairs of neighbours, from both halves of each 8 columns in turn."""
    columns = products.shape[-1]
    tiles = products.reshape(-1, 2, 8, columns // 8, 4, 2).transpose(0, 2, 4, 3, 1, 5)
    return tiles.reshape(-1, columns // 2)


@defines("mma", f"sync aligned row col satfinite {MMA_SHAPES}", together=WARP)
def warp_product(d):
    result, left, right, _ = d.types
    d.require(result in ("f32", "s32") and d.among(("row", "col")) == "row")
    write = d.vector_writer(d.operands[0], result)
    a, b, c = map(d.vector_reader, d.operands[1:], ("b32", "b32", result))

    def step(threads):
        products = _left(a(threads), left) @ _right(b(threads), right)
        write(threads, canonical((_fragments(products) + c(threads)).astype(DTYPES[result])))

    return step


@defines(
    "wgmma",
    f"mma_async fence commit_group wait_group sync aligned satfinite {WGMMA_SHAPES}",
    together=None,
)
def warpgroup_product(d):
    if "fence" in d:
        return lambda threads: None
    if "commit_group" in d:
        return lambda threads: threads.shared.products.commit(threads.active)
    if "wait_group" in d:
        left = int(d.operands[0], 0)
        return lambda threads: threads.shared.finish_products(threads.active, left)

    result, left, right = d.types
    sums, a, b, accumulates, *flags = d.operands
    d.require(result in ("f32", "s32") and set(flags[:2]) <= {"1"})
    transposed = ["0", "0", *flags[2:]]
    if isinstance(a, list):
        registers = d.vector_reader(a, "b32")

        def read_a(threads, leaders):
            return _left(registers(threads), left).reshape(-1, 64, 32 // DTYPES[left].itemsize)[
                leaders // WARPGROUP
            ]
    else:
        read_a = _described(d, a, left, 64, transposed[-2] == "1")
    read_b = _described(d, b, right, 2 * len(sums), transposed[-1] == "1")
    read, write = d.vector_reader(sums, result), d.vector_writer(sums, result)
    keeps = d.reader(accumulates, "pred")

    def step(threads):
        chosen = np.flatnonzero(threads.active)
        leaders = chosen[::WARPGROUP]
        products = read_a(threads, leaders) @ read_b(threads, leaders).swapaxes(1, 2)
        before = np.where(keeps(threads)[:, None], read(threads), 0)
        after = threads.spread(_fragments(products), chosen) + before
        write(threads, canonical(after.astype(DTYPES[result])))

    return step


def _described(d, operand, kind, rows, transposed):
    """Reads a matrix in shared memory, of `rows` by 32 bytes, for each warpgroup."""
    read_descriptor = d.reader(operand, "b64")

    def read(threads, leaders):
        descriptors = read_descriptor(threads)[leaders].tolist()
        addresses = np.array([_pieces(each, rows, transposed) for each in descriptors])
        owners = leaders.repeat(addresses.shape[1])
        data = threads.shared.start_product(owners, addresses.ravel())
        numbers = _numbers(data.view(DTYPES[kind]), kind)
        if transposed:
            return numbers.reshape(len(leaders), 16, rows).swapaxes(1, 2)
        return numbers.reshape(len(leaders), rows, -1)

    return read


@functools.cache
def _pieces(descriptor, rows, transposed):
    """The addresses of its pieces of 16 bytes, by the ISA's table of canonical layouts."""
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    width = (16, 128, 64, 32)[descriptor >> 62]
    if descriptor >> 49 & 7:
        raise Fault("a matrix descriptor has a base offset, which Triton never gives")
    if transposed:
        line, piece = np.ogrid[:16, : rows // 8]
        across, down = (stride, leading) if width == 16 else (leading, stride)
        offsets = piece * 16 // width * across + piece * 16 % width
    else:
        line, piece = np.ogrid[:rows, :2]
        down, offsets = stride, piece * (leading if width == 16 else 16)
    addresses = (start + line // 8 * down + line % 8 * width + offsets).ravel()
    return addresses ^ (addresses >> 7 & width // 16 - 1) << 4


@defines("ldmatrix stmatrix", "sync aligned m8n8 x1 x2 x4 trans shared", together=WARP)
def move_matrices(d):
    """Each 8 lanes give the addresses of the rows of one matrix."""
    loads = d.name == "ldmatrix"
    registers, address = d.operands if loads else d.operands[::-1]
    address, count = d.address(address, "shared"), len(registers)
    read, write = d.vector_reader(registers, "b32"), loads and d.vector_writer(registers, "b32")

    def turned(rows):
        tiles = rows.view(np.uint16).reshape(-1, count, 8, 8)
        return np.ascontiguousarray(tiles.swapaxes(2, 3) if "trans" in d else tiles)

    def step(threads):
        shared, chosen = threads.shared, np.flatnonzero(threads.active)
        givers = chosen.reshape(-1, WARP)[:, : 8 * count].ravel()
        addresses = address(threads)[givers]
        if loads:
            words = turned(shared.load(givers, addresses, 16)).view(np.uint32)
            words = words.reshape(-1, count, WARP).swapaxes(1, 2).reshape(-1, count)
            write(threads, threads.spread(words, chosen))
        else:
            words = read(threads)[chosen].reshape(-1, WARP, count).swapaxes(1, 2)
            rows = turned(np.ascontiguousarray(words)).view(np.uint8).reshape(-1, 16)
            shared.store(givers, addresses, rows)

    return step
