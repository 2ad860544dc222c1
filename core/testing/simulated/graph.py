"""Device graphs: kernels recorded with the addresses that they read and write."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from core.testing.simulated.internals import unsimulated
from core.testing.simulated.tensor import address, poison, tensors_in


class DeviceGraph:
    """A captured graph. It works on the host tensors that back the device's."""

    def __init__(self) -> None:
        self._kernels: list[tuple[Callable[[], Any], dict[int, Tensor]]] = []
        self._overwritten: list[tuple[Tensor, Tensor]] = []

    def add(self, kernel: Callable[[], Any], inputs: list[Tensor], written: list[Tensor]) -> Any:
        """Record `kernel`. It runs too, since only that gives the shapes of its outputs."""
        self._overwritten += [(tensor, tensor.clone()) for tensor in written]
        result = kernel()
        given = set(map(address, inputs))
        fresh = {i: t for i, t in enumerate(tensors_in(result)) if address(t) not in given}
        self._kernels.append((kernel, fresh))
        return result

    def finish(self) -> None:
        """Undo the writes and poison the outputs, since a real capture computes nothing."""
        with unsimulated(), torch.inference_mode():
            while self._overwritten:
                tensor, before = self._overwritten.pop()
                tensor.copy_(before)
            for _, fresh in self._kernels:
                for tensor in fresh.values():
                    poison(tensor)

    def replay(self) -> None:
        with unsimulated(), torch.inference_mode():
            for kernel, fresh in self._kernels:
                outputs = tensors_in(kernel())
                for index, tensor in fresh.items():
                    tensor.copy_(outputs[index])
