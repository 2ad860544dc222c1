"""Stands between Triton and the emulator."""

import struct
import weakref
from collections import Counter

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.errors import OutOfResources

from ptx_emulator.errors import Fault
from ptx_emulator.formats import WARP
from ptx_emulator.launch import Launch, program

SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227}
LARGEST_GRID = 2**31 - 1, 65535, 65535

_compile = triton.JITFunction.run


class Gpu:
    """Triton's driver, for a GPU of that compute capability."""

    def __init__(self, capability):
        self.capability, self.order = capability, np.random.default_rng(0)
        self.shared_bytes = SHARED_KIB[capability] << 10
        self.launches = Counter()
        self.errors = []
        """Of all launches, since a caller may catch one and do without the kernel."""
        self.running = []
        """The storages and writes of the launches that a dependent launch could overlap."""

    def get_current_device(self):
        return f"emulated sm_{self.capability}"

    def get_current_stream(self, device):
        return None

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, WARP)

    def install(self):
        """From now on, this process compiles each launch and runs it here."""
        triton.runtime.driver.set_active(self)
        triton.JITFunction.run = lambda *args, **kwargs: self.run(*args, **kwargs)

    def ptx(self, binary):
        return binary.asm["ptx"]

    def run(self, kernel, /, *args, **kwargs):
        try:
            return self._run(kernel, *args, **kwargs)
        except Exception as error:
            self.errors.append(repr(error))
            raise

    def _run(self, kernel, /, *args, grid, warmup, **kwargs):
        binary = _compile(kernel, *args, grid=grid, warmup=True, **kwargs)
        if warmup:
            return binary
        given = {each.name: each.default for each in kernel.params}
        given |= dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        grid = (*(grid(given) if callable(grid) else grid), 1, 1)[:3]
        shared, most = binary.metadata.shared, self.shared_bytes
        if shared > most:
            raise OutOfResources(shared, most, "shared memory")
        if not all(0 <= side <= most for side, most in zip(grid, LARGEST_GRID, strict=True)):
            raise Fault(f"no GPU takes the grid {grid} of {binary.name}")
        signature = binary.src.signature
        passed = list(_passed(signature.values(), [given[name] for name in signature]))
        tensors = [x for _, x in passed if isinstance(x, torch.Tensor) and x.numel()]
        arguments = [_bits(*each) for each in passed] + [0, 0]  # Triton's two scratch buffers.
        code, size = program(self.ptx(binary)), WARP * binary.metadata.num_warps
        spans, dependent = map(span, tensors), binary.metadata.launch_pdl
        launch = Launch(code.kernel, grid, size, shared, arguments, spans, self.order, dependent)
        code.run(launch)
        self._check_overlap(launch, tensors)
        self.launches[binary.name] += all(grid)
        return binary

    def _check_overlap(self, launch, tensors):
        """Only what lies in the same storage counts: a freed address may be anything by now."""
        storages = {tensor.untyped_storage() for tensor in tensors}
        launch.log.check_early([writes for theirs, writes in self.running if theirs & storages])
        own = weakref.WeakSet(storages), launch.log.writes()
        self.running = [*self.running, own] if launch.overtaken else [own]


def span(tensor):
    """The addresses of its first byte, and of the one after its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    count = 1 + sum((size - 1) * stride for size, stride in steps)
    return tensor.data_ptr(), tensor.data_ptr() + count * tensor.element_size()


def _passed(kinds, values):
    """The arguments that were not compiled in, with tuples spread out."""
    for kind, value in zip(kinds, values, strict=True):
        if isinstance(kind, tuple):
            yield from _passed(kind, value)
        elif kind != "constexpr":
            yield kind, value


def _bits(kind, value):
    if kind.startswith("*"):
        return value.data_ptr()
    if kind.startswith("fp"):
        return int.from_bytes(struct.pack({"fp32": "<f", "fp64": "<d"}[kind], value), "little")
    return int(value) % 2**64
