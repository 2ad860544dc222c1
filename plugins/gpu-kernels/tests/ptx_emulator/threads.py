"""The state of some blocks that run together. A register is an array, with a value a thread."""

import numpy as np

from ptx_emulator.formats import DTYPES, UNSIGNED, WARP, narrow
from ptx_emulator.memory import LocalMemory
from ptx_emulator.shared_memory import SharedMemory

POISON = 0x7FF9_7FC1_7FC1_7FC1
"""What a register holds before it is written: NaN in every width, and no valid address."""


class Registers(dict):
    """No array in it is ever changed, so a move need not copy."""

    def __init__(self, kernel, count):
        self.kernel, self.count = kernel, count

    def __missing__(self, name):
        if isinstance(name, tuple):
            bits, dtype = name
        else:
            bits, dtype = POISON, self.kernel.registers[name]
        self[name] = values = np.full(self.count, np.uint64(bits).astype(UNSIGNED[dtype.itemsize]))
        if dtype.kind == "b":
            self[name] = values = values != 0
        return values


class Threads:
    def __init__(self, launch, blocks, cell):
        kernel, size, grid = launch.kernel, launch.size, launch.grid
        self.launch, self.blocks, self.size, self.count = launch, blocks, size, len(blocks) * size
        self.index = np.arange(self.count)
        self.block, self.lane = self.index // size, self.index % WARP
        self.registers = Registers(kernel, self.count)
        self.active = np.ones(self.count, bool)
        self.guarded = ()
        """The registers whose values the threads that are not active still need."""
        self.carry = np.zeros(self.count, bool)
        self.barriers = np.ones(self.count, np.uint32)
        """One more than the number that each has passed."""
        self.early = np.ones(self.count, bool) if launch.dependent else None
        """Those that have yet to wait for the launch before."""
        self.shared = SharedMemory(self, launch.shared, cell)
        self.local = LocalMemory("local", self.count, kernel.local_bytes)

        thread, places = self.index % size, np.unravel_index(blocks[self.block], grid, order="F")
        special = {"%laneid": self.lane, "%warpid": thread // WARP}
        for axis, place, side, own, width in zip(
            "xyz", places, grid, (thread, 0, 0), (size, 1, 1), strict=True
        ):
            special |= {f"%ctaid.{axis}": place, f"%nctaid.{axis}": side}
            special |= {f"%tid.{axis}": own, f"%ntid.{axis}": width}
        for name, value in special.items():
            self.registers[name] = np.full(self.count, value, np.uint32)

    def write(self, name, values):
        if name in self.guarded:
            values = np.where(self.active, values, self.registers[name].view(values.dtype))
        self.registers[name] = values

    def spread(self, values, chosen):
        """Rows for the `chosen` threads, as rows for all."""
        if len(chosen) == self.count:
            return values
        every = np.zeros((self.count, *values.shape[1:]), values.dtype)
        every[chosen] = values
        return every


SPECIAL = {"%laneid", "%warpid"} | {
    f"%{name}.{axis}" for name in ("tid", "ntid", "ctaid", "nctaid") for axis in "xyz"
}


def literal(text, kind):
    """Its bits, as an operand of that type."""
    if text[:2].lower() in ("0f", "0d"):
        return int(text[2:], 16)
    if "." in text:
        bits = narrow(np.array([float(text)]), kind)
        return int(bits.view(UNSIGNED[DTYPES[kind].itemsize])[0])
    return int(text.rstrip("U"), 0) % 2**64
