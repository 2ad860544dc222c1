"""Lets code use the simulated device's name, which torch itself would reject."""

from __future__ import annotations

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from core.testing.simulated.machine import Machine
from core.testing.simulated.tensor import CARRIER, DeviceTensor, tensors_in


class DeviceNameMode(TorchFunctionMode):
    """Rewrites torch's Python calls to use the `CARRIER` device in place of that name."""

    def __init__(self, machine: Machine) -> None:
        super().__init__()
        self._machine = machine

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        if name == "__get__":  # An attribute, such as the shape.
            return function(*args)
        kwargs = dict(kwargs or {})
        if self._machine.banned_ops and any(isinstance(t, DeviceTensor) for t in tensors_in(args)):
            self._machine.check_allowed(name)  # A composite op is gone by the time of dispatch.
        if name == self._machine.name:  # The method that is short for `to(name)`.
            return args[0].to(CARRIER, non_blocking=kwargs.get("non_blocking", False))
        if name == "pin_memory":
            return self._machine.stream.pin(args[0])
        if kwargs.pop("pin_memory", None):
            return self._machine.stream.pin(function(*args, **kwargs))

        if name in ("to", "_parse_to"):
            args = [CARRIER if self._is_ours(value) else value for value in args]
        elif name in ("__getitem__", "__setitem__") and isinstance(args[0], DeviceTensor):
            args = _with_host_literals(*args)
        if self._is_ours(kwargs.get("device")):
            if name in ("tensor", "as_tensor"):  # These would fill the tensor below dispatch.
                return function(*args, **kwargs | {"device": None}).to(CARRIER)
            kwargs["device"] = CARRIER
        return function(*args, **kwargs)

    def _is_ours(self, value: Any) -> bool:
        is_device = isinstance(value, (str, torch.device))
        return is_device and str(value).partition(":")[0] == self._machine.name


def _with_host_literals(tensor: DeviceTensor, key: Any, *values: Any) -> tuple[Any, ...]:
    """Indexing would build its lists and numbers on the carrier, below dispatch."""

    def index(item: Any) -> Any:
        return torch.tensor(item) if isinstance(item, list) else item

    def value(item: Any) -> Any:
        return torch.tensor(item, dtype=tensor.dtype) if isinstance(item, int | float) else item

    key = tuple(map(index, key)) if isinstance(key, tuple) else index(key)
    return tensor, key, *map(value, values)
