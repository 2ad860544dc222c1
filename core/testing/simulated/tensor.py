"""A tensor that claims to be on a device, and keeps its values in a host tensor."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from core.testing.simulated.internals import OpOverload, make_wrapper, no_torch_function

CARRIER = torch.device("lazy", 0)
"""Where torch's C++ side believes the tensors are.

Indexing and copying need a device guard, which a CPU build lacks for real accelerators. It has
one for this type. Registering a private backend would supply one too, but cannot be undone, and
makes the whole process believe that it has an accelerator.
"""

POISON_INTEGER = 113  # Fits every integer type, and is no plausible default.

PLAIN = frozenset({int, float, bool, str, type(None), torch.dtype})
"""Common argument types. Looking a type up here is far faster than `isinstance(x, Tensor)`."""


class Dispatcher(Protocol):
    name: str

    def dispatch(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any: ...


class DeviceTensor(Tensor):
    """Each machine has a subclass of its own, which sets `machine`."""

    machine: Dispatcher
    host: Tensor

    __torch_function__ = no_torch_function  # type: ignore[assignment]

    def __new__(cls, host: Tensor) -> DeviceTensor:
        if torch.is_inference_mode_enabled():  # Views of weights would fail in inference mode.
            with torch.inference_mode(False):
                return cls(host)
        self: Any = make_wrapper(
            cls,
            host.shape,
            strides=host.stride(),
            storage_offset=host.storage_offset(),
            dtype=host.dtype,
            device=CARRIER,
        )
        assert isinstance(self, cls)
        self.host = host
        return self

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return cls.machine.dispatch(op, args, kwargs or {})

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return torch.device(self.machine.name, 0)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        raise NotImplementedError("A simulated tensor's .data cannot be replaced; use copy_")

    def data_ptr(self) -> int:
        return self.host.data_ptr()

    def tolist(self) -> Any:
        return self.cpu().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{self.host!r} on the simulated {self.machine.name}"


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """`tree`, of tuples, lists and dicts, with `function` applied to each tensor."""
    if isinstance(tree, (tuple, list)):
        items = [item if type(item) in PLAIN else map_tensors(function, item) for item in tree]
        return items if isinstance(tree, list) else getattr(tree, "_make", tuple)(items)
    if isinstance(tree, dict):
        return {key: map_tensors(function, value) for key, value in tree.items()}
    return function(tree) if isinstance(tree, Tensor) else tree


def tensors_in(tree: Any) -> list[Tensor]:
    if isinstance(tree, dict):
        tree = tree.values()
    elif not isinstance(tree, (tuple, list)):
        return [tree] if isinstance(tree, Tensor) else []
    found: list[Tensor] = []
    for item in tree:
        if type(item) not in PLAIN:
            found += tensors_in(item)
    return found


def address(host: Tensor) -> int:
    return host.untyped_storage().data_ptr()


def unwrap(tensor: Tensor) -> Tensor:
    return tensor.host if isinstance(tensor, DeviceTensor) else tensor


def poison(host: Tensor) -> None:
    """Mark memory as uninitialised. A fresh process would give zeros, which hide bugs."""
    host.fill_(math.nan if host.is_floating_point() else POISON_INTEGER)
