"""A GPU, as the vendor-neutral code sees it."""

from __future__ import annotations

import functools
import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from core.plugin import DType, Memory
from core_gpu_kernels.tuning import Tuning

log = logging.getLogger(__name__)

NO_CAPTURE = threading.RLock()
"""Held during graph capture, and for calls that would break another thread's capture: synchronising
the whole device, and emptying torch's cache."""


class Usage(NamedTuple):
    """A GPU's memory, in bytes."""

    tensors: int
    reserved: int
    """What torch holds: its tensors, and room for more."""
    outside: int
    """What the driver, libraries and other processes hold."""

    def since(self, before: Usage) -> Usage:
        return Usage(*(max(now - then, 0) for now, then in zip(self, before, strict=True)))


@dataclass(frozen=True, kw_only=True)
class Gpu:
    type: str
    """Torch's name for such devices, and for the module that drives them."""
    index: int
    description: str
    tuning: Tuning
    has_bfloat16: bool
    integrated: bool
    """Whether the GPU shares the host's memory."""
    graph: Callable[[], Any] | None
    """The class of captured graphs, such as `CUDAGraph`; None if this torch has none."""
    total_memory: int | None = None
    """Given if the driver may be unable to say how much is free."""
    captures_by_default: bool = True
    capture_options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def api(self) -> Any:
        return getattr(torch, self.type)

    @property
    def device(self) -> str:
        return f"{self.type}:{self.index}"

    @property
    def dtypes(self) -> tuple[DType, ...]:
        return ("bfloat16", "float16", "float32") if self.has_bfloat16 else ("float16", "float32")

    def scope(self) -> AbstractContextManager[Any]:
        """Triton launches on the current device, and each thread has its own."""
        scope: AbstractContextManager[Any] = self.api.device(self.index)
        return scope

    def pinned(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Pinned memory for asynchronous copies. Torch reuses it only after they have finished."""
        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=True)

    def trim(self) -> None:
        """Return torch's unused cached memory to the driver."""
        with NO_CAPTURE, self.scope():
            self.api.empty_cache()

    def memory(self) -> Memory:
        self.trim()
        with self.scope():
            free, total = self._memory_info()
            # Some drivers call all of the memory free, whatever this process holds.
            free = min(free, total - self.api.memory_reserved())
        return Memory(total=total, free=free, shared=self.integrated)

    def _memory_info(self) -> tuple[int, int]:
        """The free bytes, and the total."""
        try:
            free, total = self.api.mem_get_info()
        except RuntimeError as error:
            if self.total_memory is None:
                raise
            _warn_of_unknown_memory(self.device, str(error))
            return self.total_memory, self.total_memory
        return free, total

    def usage(self) -> Usage:
        """Memory in use, after synchronising and emptying torch's cache."""
        with NO_CAPTURE, self.scope():
            self.api.synchronize()
            memory, reserved = self.memory(), self.api.memory_reserved()
            return Usage(
                self.api.memory_allocated(), reserved, memory.total - memory.free - reserved
            )


@functools.cache
def _warn_of_unknown_memory(device: str, reason: str) -> None:
    log.warning(
        "The driver cannot say how much of %s is free (%s), so all that this process does not hold "
        "counts as free. If other programs use it, set kv_cache_memory_bytes",
        *(device, reason),
    )
