"""Asynchronous copies to and from pinned memory, which finish only when the host waits."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from core.testing.simulated.internals import unsimulated
from core.testing.simulated.tensor import address, poison


class Stream:
    """Models the slowest possible device. All tensors here are host tensors."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._pinned: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._unfinished: deque[Callable[[], object]] = deque()
        self.issued = self.finished = 0
        """Counts of copies and marks."""

    def pin(self, tensor: Tensor) -> Tensor:
        with unsimulated():
            # An array lives exactly as long as the tensors on it, and can be weakly referred to.
            memory = np.empty(tensor.numel() + 1, f"i{tensor.element_size()}")
            pinned = torch.from_numpy(memory)[:-1].view(tensor.dtype).view(tensor.shape)
            self._pinned[address(pinned)] = memory
            return pinned.copy_(tensor)

    def is_pinned(self, tensor: Tensor) -> bool:
        return address(tensor) in self._pinned

    def uploading(self, source: Tensor) -> None:
        before = _bytes(source)

        def check() -> None:
            if _bytes(source) != before:
                raise RuntimeError(
                    f"Pinned memory was written while {self._name} may have been copying from "
                    "it; wait for an event that follows the copy, or alternate between two buffers"
                )

        self.mark(check)

    def downloading(self, target: Tensor) -> None:
        values = target.clone()
        poison(target)
        self.mark(lambda: target.copy_(values))

    def mark(self, finish: Callable[[], object] = lambda: None) -> int:
        self._unfinished.append(finish)
        self.issued += 1
        return self.issued

    def wait(self, mark: int) -> None:
        if self.finished < mark:
            with unsimulated(), torch.inference_mode():
                while self.finished < mark:
                    self.finished += 1
                    self._unfinished.popleft()()


def _bytes(tensor: Tensor) -> bytes:
    return tensor.contiguous().view(-1).view(torch.uint8).numpy().tobytes()
