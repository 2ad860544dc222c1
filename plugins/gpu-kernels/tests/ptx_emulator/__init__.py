"""Runs the PTX that Triton compiles for an NVIDIA GPU, in numpy, on tensors of the host.

With `--compiled`, any test of a kernel gets Hopper's tiles and runs here, not on the interpreter:

    python -m pytest --compiled -m slow plugins/gpu-kernels/tests/kernels/test_rowwise.py -k norms
    python -m pytest --compiled -m compiled plugins/gpu-kernels/tests/kernels

The second runs the cases with `pytest.mark.compiled`, as CI does, and they must launch every kernel
of the package. Each new binary takes a second to compile, so mark few. `--sm 80` is for Ampere.

A `Fault` is an access outside the launch's tensors or shared memory, a misaligned one, a race
between warps in shared memory or between warps or blocks in global memory, or a barrier that only
some threads reach. So is a write before `gdc_wait`, or a read there of what the launch before
wrote. An unknown instruction or modifier raises `Unsupported`, even if no thread gets to it.

It says nothing of ptxas, the driver or speed. Approximate instructions are exact here, matrix units
round once an instruction, and the threads of a warp never drift apart.
"""

from ptx_emulator.errors import Fault, Unsupported
from ptx_emulator.gpu import Gpu

__all__ = ["Fault", "Gpu", "Unsupported"]
