"""Each instruction is decoded once, to a step: a function that does it for all `Threads`."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ptx_emulator.errors import Unsupported
from ptx_emulator.formats import DTYPES, UNSIGNED
from ptx_emulator.threads import SPECIAL, literal

WORD = DTYPES["u32"]


class Definition(NamedTuple):
    decode: Callable
    modifiers: frozenset[str]
    together: int | None
    """How many neighbouring threads must reach it at once. `None` is a whole block."""


DEFINITIONS = {}


def defines(names, modifiers="", together=1):
    """Registers a function from a `Decoder` to a step, with every modifier that it heeds."""

    def register(decode):
        definition = Definition(decode, frozenset(modifiers.split()), together)
        DEFINITIONS.update(dict.fromkeys(names.split(), definition))
        return decode

    return register


def definition_of(instruction):
    definition = DEFINITIONS.get(instruction.name)
    if definition is None or not definition.modifiers.issuperset(instruction.modifiers):
        raise Unsupported(instruction.text)
    return definition


def decode(kernel, instruction):
    decoder = Decoder(kernel, instruction)
    step = definition_of(instruction).decode(decoder)
    if instruction.guard is None:
        return step
    guard = decoder.reader(instruction.guard, "pred")

    def guarded(threads):
        before = threads.active, threads.guarded
        threads.active, threads.guarded = threads.active & guard(threads), kernel.registers
        if threads.active.any():
            step(threads)
        threads.active, threads.guarded = before

    return guarded


class Decoder:
    """One instruction, and functions that read and write its operands."""

    def __init__(self, kernel, instruction):
        self.kernel, self.text, self.place = kernel, instruction.text, instruction.place
        self.name, self.modifiers, self.types, self.operands = instruction[:4]
        self.type = self.types[-1] if self.types else None

    def __contains__(self, modifier):
        return modifier in self.modifiers

    def among(self, choices, default=None):
        return next((each for each in self.modifiers if each in choices), default)

    def require(self, condition):
        if not condition:
            raise Unsupported(self.text)

    def reader(self, operand, kind):
        """A register that is wider than the type gives its low bits."""
        dtype, kernel = DTYPES[kind], self.kernel
        if operand[0] == "!":
            read = self.reader(operand[1:], kind)
            return lambda threads: ~read(threads)
        if operand in kernel.registers or operand in SPECIAL:
            size = kernel.registers.get(operand, WORD).itemsize
            if size != dtype.itemsize:
                own = UNSIGNED[size]
                return lambda threads: threads.registers[operand].view(own).astype(dtype)
        elif operand in kernel.variables:
            operand = kernel.variables[operand].ctypes.data, dtype
        elif operand in kernel.symbols:
            operand = kernel.symbols[operand], dtype
        else:
            self.require(operand[0] in "-0123456789")
            operand = literal(operand, kind), dtype
        return lambda threads: threads.registers[operand].view(dtype)

    def writer(self, operand, kind):
        """A register that is wider than the type is filled as the type's sign says."""
        if operand == "_":
            return lambda threads, values: None
        self.require(operand in self.kernel.registers)
        dtype, size = DTYPES[kind], self.kernel.registers[operand].itemsize
        if size == dtype.itemsize:
            return lambda threads, values: threads.write(operand, values)
        wide = UNSIGNED[size]
        return lambda threads, values: threads.write(operand, values.view(dtype).astype(wide))

    def vector_reader(self, operand, kind):
        """Gives a row for each thread."""
        readers = [self.reader(each, kind) for each in elements(operand)]
        return lambda threads: np.ascontiguousarray(np.array([r(threads) for r in readers]).T)

    def vector_writer(self, operand, kind):
        writers = [self.writer(each, kind) for each in elements(operand)]

        def write(threads, rows):
            for writer, values in zip(writers, np.ascontiguousarray(rows.T), strict=True):
                writer(threads, values)

        return write

    def address(self, operand, space):
        read = self.reader(operand.base, "s64" if space == "global" else "s32")
        return lambda threads: read(threads) + operand.offset

    def elementwise(self, function, result=None, sources=None):
        """The step that writes a function of the other operands to the first."""
        target, *operands = self.operands
        sources = sources or [self.type] * len(operands)
        self.require(len(sources) == len(operands) and isinstance(target, str))
        write = self.writer(target, result or self.type)
        match list(map(self.reader, operands, sources)):
            case [a]:
                return lambda threads: write(threads, function(a(threads)))
            case [a, b]:
                return lambda threads: write(threads, function(a(threads), b(threads)))
            case readers:
                return lambda threads: write(threads, function(*[r(threads) for r in readers]))


def elements(operand):
    return operand if isinstance(operand, list) else [operand]
