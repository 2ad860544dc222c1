"""Runs a grid. Many blocks go at once, in a random order, with their threads in lockstep."""

import functools
import itertools
import math
import re
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from ptx_emulator import arithmetic, bits, matrices, transfers, warps  # noqa: F401
from ptx_emulator.decoding import Decoder, decode, definition_of
from ptx_emulator.errors import Fault
from ptx_emulator.memory import GlobalMemory
from ptx_emulator.parser import parse
from ptx_emulator.races import Log
from ptx_emulator.threads import Threads

MOST_THREADS, MOST_SHARED = 8192, 2 << 20
"""Of the blocks that run together. More would spill from the host's caches."""
MOST_JUMPS = 200_000
JUMPS = "bra", "ret", "exit"
REGISTER = re.compile(r"%[\w$]+")


class Launch:
    def __init__(self, kernel, grid, size, shared, arguments, spans, order, dependent):
        """`arguments` are each parameter's bits, and `spans` the memory that may be touched."""
        self.kernel, self.grid, self.size, self.shared = kernel, grid, size, shared
        self.arguments = dict(zip(kernel.parameters, arguments, strict=True))
        tables = [(x.ctypes.data, x.ctypes.data + x.nbytes) for x in kernel.variables.values()]
        self.memory, self.log, self.order = GlobalMemory([*spans, *tables]), Log(), order
        self.dependent = dependent
        """It may start before the launch before it has ended."""
        self.overtaken = False
        """It let the next launch start, before it had waited for the last."""


class Stretch(NamedTuple):
    """A basic block: instructions that are entered at the first, and left after the last."""

    steps: list
    together: set[int | None]
    condition: object
    """Reads which threads go to `target`. The others go to `following`."""
    target: int | None
    following: int


class Program:
    def __init__(self, ptx):
        self.kernel = kernel = parse(ptx)
        code = kernel.instructions
        jumps = [i for i, instruction in enumerate(code) if instruction.name in JUMPS]
        targets = [kernel.labels[code[i].operands[0]] for i in jumps if code[i].operands]
        starts = sorted({0, len(code), *targets, *(i + 1 for i in jumps)})
        spans = list(itertools.pairwise(starts))
        self.stretches = {start: self._stretch(code[start:stop], stop) for start, stop in spans}
        self.lasting = _lasting(kernel, [code[start:stop] for start, stop in spans])
        self.cell = min(filter(None, map(transfers.shared_bytes, code)), default=16)

    def _stretch(self, code, stop):
        kernel, last, condition, target = self.kernel, code[-1], None, stop
        if last.name in JUMPS:
            code, target = code[:-1], kernel.labels[last.operands[0]] if last.operands else None
            condition = last.guard and Decoder(kernel, last).reader(last.guard, "pred")
        steps = [(decode(kernel, instruction), instruction) for instruction in code]
        together = {definition_of(instruction).together for instruction in code}
        return Stretch(steps, together, condition, target, stop)

    def run(self, launch):
        blocks = launch.order.permutation(math.prod(launch.grid))
        at_once = min(MOST_THREADS // launch.size, MOST_SHARED // max(launch.shared, 1))
        with np.errstate(all="ignore"):
            for first in range(0, len(blocks), at_once):
                self._run(Threads(launch, blocks[first : first + at_once], self.cell))
        launch.log.check()

    def _run(self, threads):
        """The threads that are furthest behind go first, so that those that parted meet again."""
        waiting = {0: threads.active}
        for _ in range(MOST_JUMPS):
            if not waiting:
                return
            stretch, threads.active = self._next(waiting, threads.size)
            threads.guarded = self.lasting if waiting else ()
            try:
                for step, instruction in stretch.steps:  # noqa: B007
                    step(threads)
            except Fault as fault:
                place = f"{self.kernel.name}, {instruction.place}"
                raise Fault(f"{fault}\n  in {place}\n  {instruction.text[:200]}") from None
            jump = stretch.condition(threads) if stretch.condition else np.True_
            for start, chosen in (stretch.target, jump), (stretch.following, ~jump):
                if start is not None and (chosen := threads.active & chosen).any():
                    waiting[start] = waiting.get(start, False) | chosen
        raise Fault(f"{self.kernel.name} does not end, or waits for another block")

    def _next(self, waiting, size):
        """Takes the first threads that need not wait for others of their warp or block."""
        if len(waiting) == 1:
            start, ready = waiting.popitem()
            return self.stretches[start], ready
        living = functools.reduce(np.logical_or, waiting.values())
        for start in sorted(waiting):
            stretch, here = self.stretches[start], waiting[start]
            team = max((each or size for each in stretch.together), default=1)
            ready = here & ~(living & ~here).reshape(-1, team).any(1).repeat(team)
            if ready.any():
                waiting[start] = here & ~ready
                if not waiting[start].any():
                    del waiting[start]
                return stretch, ready
        raise Fault(f"the threads of a block of {self.kernel.name} wait at different barriers")


def _lasting(kernel, stretches):
    """The registers that may carry a value from one stretch to another."""
    homes = defaultdict(set)
    for index, code in enumerate(stretches):
        for instruction in code:
            names = REGISTER.findall(instruction.text)
            for name in names[1:]:
                if index not in homes[name] and not _is_result(name, instruction):
                    homes[name].add(None)
            for name in names:
                homes[name].add(index)
    return {name for name in kernel.registers if len(homes[name]) > 1}


def _is_result(name, instruction):
    first = instruction.operands[0]
    return isinstance(first, list) and name in first and instruction.name != "wgmma"


program = functools.cache(Program)
