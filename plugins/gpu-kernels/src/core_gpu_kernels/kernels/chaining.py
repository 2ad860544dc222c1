"""Programmatic dependent launch: a kernel starts while the one before it is still running.

Until it calls `follow`, a chained program may only prefetch. A load could find what the earlier
kernel has not yet written. A store could hit what it still reads, since torch hands out a freed
tensor's memory at once and counts on the stream's order. A prefetch reaches only the L2 cache,
which is coherent, so it is safe even while a weight is being updated.

Every program must call `follow`, even one with no work. Then a kernel ends only after the one
before it, and waiting for that one is waiting for all. An unchained kernel starts after that end.
"""

from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from core_gpu_kernels.tuning import Tuning

LINE = tl.constexpr(64)
"""The bytes that the L2 cache fetches at a time."""


def chained(tuning: Tuning) -> dict[str, Any]:
    """The keywords for launching a kernel that takes `CHAINED`. Only NVIDIA knows the option."""
    if tuning.chains and not triton.knobs.runtime.interpret:
        return {"CHAINED": True, "launch_pdl": True}
    return {"CHAINED": False}


@triton.jit
def follow(CHAINED: tl.constexpr):
    """Wait for the earlier kernel and its writes, and let the next start. So only two overlap."""
    if CHAINED:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch(pointers):
    """Only in a chained kernel. Every pointer must be valid."""
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [pointers], tl.int32, False, 1
    )
