"""Builds a native program: reusable activation buffers, packed weights and instructions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from core.plugin import Weight
from core_plugin_cpu.codings import BOUNDS, Coding
from core_plugin_cpu.instructions import Columns, declarations, snake_case
from core_plugin_cpu.named import Floats
from core_plugin_cpu.native import FORMATS, NONE, STRIP, Engine
from core_plugin_cpu.packed import PackedCache
from core_plugin_cpu.packing import Strips
from core_plugin_cpu.smoothing import Smoothing
from core_plugin_cpu.updates import Current, Updates, as_loaded

FLOAT32 = FORMATS["float32"]
Read = Callable[[Weight], Floats]


@dataclass(frozen=True)
class Buffer:
    id: int
    width: int
    format: int
    picked: bool
    depth: int
    """Rows per token: 1, or the number of experts per token."""


@dataclass(frozen=True)
class Value:
    """Some columns of a buffer: what the attention backend gets in place of a tensor."""

    builder: Builder
    buffer: Buffer
    first: int
    width: int


@dataclass(frozen=True)
class Stack:
    """Weight matrices that share an input, packed as one."""

    matrix: int
    factors: int
    bias: int
    firsts: list[int]
    """The first output column of each matrix."""
    width: int


def padded(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


class Builder:
    def __init__(
        self, engine: Engine, codings: Mapping[Weight, Coding], cache: PackedCache
    ) -> None:
        self.engine, self.codings, self._cache = engine, codings, cache
        self.updates = Updates()
        self.names: dict[bool, list[str]] = {False: [], True: []}
        """Instruction names: False for those on every token, True for those on the picked rows."""
        self._declarations = declarations()
        self._shapes: dict[int, str] = {}
        self._operand_format = engine.call("cpu_operand_format")
        self._free: dict[tuple[int, int, bool, int], list[Buffer]] = defaultdict(list)
        self._matrices: dict[
            tuple[tuple[Weight, ...], bool, Smoothing | None], tuple[int, int]
        ] = {}

    def operand_format(self, weight: Weight) -> int:
        """The activation format that a matmul with `weight` reads, and can write."""
        return FLOAT32 if self.codings[weight].integer else self._operand_format

    def value(self, width: int, picked: bool, format: int = FLOAT32, depth: int = 1) -> Value:
        kind = width, format, picked, depth
        free = self._free[kind]
        buffer = free.pop() if free else Buffer(self.engine.call("cpu_buffer", *kind), *kind)
        return Value(self, buffer, 0, width)

    def release(self, buffer: Buffer) -> None:
        self._free[buffer.width, buffer.format, buffer.picked, buffer.depth].append(buffer)

    def emit(self, name: str, out: Value, /, *, label: str | None = None, **fields: Any) -> Value:
        """Append an instruction of `csrc/arguments.h`. `label` is its name in a profile."""
        given = {
            field: Columns(x.buffer.id, x.first, x.width) if isinstance(x, Value) else x
            for field, x in {"out": out, **fields}.items()
        }
        opcode, arguments = self._declarations.pack(name, given)
        self.engine.call("cpu_emit", opcode, arguments, len(arguments))
        shape = self._shapes.get(fields.get("matrix", fields.get("up", NONE)), "")
        self.names[out.buffer.picked].append(f"{label or snake_case(name)} {shape}".strip())
        return out

    @contextmanager
    def operand(self, x: Value, weight: Weight) -> Iterator[Value]:
        """`x` in the format that a product with `weight` takes."""
        if x.buffer.format == self.operand_format(weight):
            yield x
            return
        copy = self.value(x.width, x.buffer.picked, self.operand_format(weight))
        yield self.emit("Elementwise", copy, label="convert", a=x)
        self.release(copy.buffer)

    def constant(self, values: ArrayLike) -> int:
        return self.engine.call("cpu_vector", *_floats(values))

    def vector(self, weight: Weight) -> int:
        return self.derived(lambda read: read(weight))

    def derived(self, make: Callable[[Read], ArrayLike]) -> int:
        """A vector that is made again whenever one of the weights that `make` reads changes."""
        engine, sources = self.engine, []

        def noted(weight: Weight) -> Floats:
            sources.append(weight)
            return weight.read_float32()

        def write(current: Current) -> None:
            values = make(lambda weight: current(weight).read_float32())
            engine.call("cpu_fill_vector", vector, *_floats(values))

        vector = self.constant(make(noted))
        self.updates.watch(sources, write)
        return vector

    def stack(
        self,
        layers: Sequence[tuple[Weight, Weight | None]],
        gated: bool = False,
        smoothing: Smoothing | None = None,
    ) -> Stack:
        """Each matrix starts a strip of its own; a gated pair shares each strip, half and half."""
        weights = tuple(weight for weight, _ in layers)
        counts = [weight.shape[0] for weight in weights]
        if gated:
            run, firsts, outputs = STRIP // 2, [0, STRIP // 2], 2 * padded(counts[0], STRIP // 2)
        else:
            run, firsts = (
                STRIP,
                [sum(padded(n, STRIP) for n in counts[:i]) for i in range(len(counts))],
            )
            outputs = firsts[-1] + counts[-1]

        key = weights, gated, smoothing
        if key not in self._matrices:  # A tied embedding is found here.
            groups = [weights] if gated else [(weight,) for weight in weights]
            self._matrices[key] = self._matrix(outputs, groups, smoothing=smoothing)

        def biases(read: Read) -> Floats:
            values = np.zeros(outputs, np.float32)
            for first, (_, bias) in zip(firsts, layers, strict=True):
                if bias is not None:
                    rows = np.arange(bias.size)
                    values[first + rows // run * STRIP + rows % run] = read(bias)
            return values

        bias = self.derived(biases) if any(bias is not None for _, bias in layers) else NONE
        return Stack(*self._matrices[key], bias, firsts, counts[0] if gated else outputs)

    def bounds(self, weight: Weight) -> int:
        """A rounded copy of a matrix, whose products are upper bounds of the matrix's own."""
        return self._matrix(weight.shape[0], [(weight,)], BOUNDS)[0]

    def parts(self, *weights: Sequence[Weight]) -> int:
        """One matrix of every expert's or head's weight, or gated pair, each in its own strips."""
        shapes = {weight.shape for each in weights for weight in each}
        if len(shapes) != 1:
            raise ValueError(f"Experts must have one shape, not {sorted(shapes)}")
        ((outputs, _),) = shapes
        size = len(weights) * padded(outputs, STRIP // len(weights))
        return self._matrix(len(weights[0]) * size, list(zip(*weights, strict=True)))[0]

    def part_biases(self, *biases: Sequence[Weight] | None) -> int:
        """The vector of biases for a matrix from `parts`, in the order of its outputs."""
        if (some := next(filter(None, biases), None)) is None:
            return NONE
        run, count, size = STRIP // len(biases), len(some), some[0].size

        def in_order(read: Read) -> Floats:
            values = np.zeros((len(biases), count, padded(size, run)), np.float32)
            for rows, each in zip(values, biases, strict=True):
                if each:
                    rows[:, :size] = [read(bias) for bias in each]
            return values.reshape(len(biases), -1, run).swapaxes(0, 1)

        return self.derived(in_order)

    def _matrix(
        self,
        outputs: int,
        groups: Sequence[Sequence[Weight]],
        coding: Coding | None = None,
        smoothing: Smoothing | None = None,
    ) -> tuple[int, int]:
        """Pack the groups one after another. The weights within a group share each strip.

        Returns the matrix, and the vector of the factors that divide its columns, if any.
        """
        engine, inputs = self.engine, groups[0][0].shape[1]
        coding = coding or self.codings[groups[0][0]]
        matrix = engine.call("cpu_matrix", outputs, inputs, coding.native())
        self._shapes[matrix] = f"{inputs} to {outputs}"
        parts: list[Strips] = []
        for weights in groups:
            parts.append(Strips(engine, matrix, coding, parts[-1].stop if parts else 0, weights))
        factors = smoothing.factors(as_loaded) if smoothing else None
        if not self._cache.restore(matrix, groups, coding, smoothing.gain if smoothing else None):
            for part in parts:
                part.pack(factors=factors)
        if smoothing is None or factors is None:
            for part in parts:
                self.updates.watch(part.weights, part.pack)
            return matrix, NONE

        def smooth_again(current: Current) -> None:
            factors = smoothing.factors(current)
            engine.call("cpu_fill_vector", vector, *_floats(factors))
            for part in parts:
                part.pack(current, factors)

        vector = self.constant(factors)
        self.updates.watch((smoothing.gain, *smoothing.matrices), smooth_again)
        return matrix, vector


def _floats(values: ArrayLike) -> tuple[bytes, int]:
    floats = np.asarray(values, np.float32)
    return floats.tobytes(), floats.size
