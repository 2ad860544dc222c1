"""Torch's private interfaces, used here and nowhere else, so that a change breaks one file."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

TESTED_TORCH = "2.13"

try:
    from torch._C import DisableTorchFunction
    from torch._C import _disabled_torch_function_impl as no_torch_function
    from torch._ops import OpOverload
    from torch.multiprocessing.reductions import StorageWeakRef
    from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

    make_wrapper = torch.Tensor._make_wrapper_subclass
    READS_VALUES = torch.Tag.data_dependent_output
    SHAPED_BY_VALUES = torch.Tag.dynamic_output_shape
    RESHAPES_IN_PLACE = torch.Tag.inplace_view
except (ImportError, AttributeError) as error:
    raise ImportError(
        f"The simulated device relies on private interfaces that torch {torch.__version__} lacks "
        f"({error}); run these tests with torch {TESTED_TORCH}"
    ) from error

__all__ = ["OpOverload", "StorageWeakRef", "TorchDispatchMode", "no_torch_function"]

OutOfMemoryError = getattr(torch, "OutOfMemoryError", RuntimeError)


@contextlib.contextmanager
def unsimulated() -> Iterator[None]:
    """Suspend the simulation inside a device's scope, so that ops run on plain torch."""
    with _disable_current_modes(), DisableTorchFunction():
        yield


def written_by(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The arguments that `op` changes in place."""
    return [args[i] if i < len(args) else kwargs.get(name) for i, name in _written(op)]


@functools.cache
def _written(op: OpOverload) -> list[tuple[int, str]]:
    return [
        (index, parameter.name)
        for index, parameter in enumerate(op._schema.arguments)
        if parameter.alias_info is not None and parameter.alias_info.is_write
    ]


@functools.cache
def tags(op: OpOverload) -> frozenset[torch.Tag]:
    return frozenset(op.tags)


@functools.cache
def is_composite(op: OpOverload) -> bool:
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return bool(op.has_kernel_for_dispatch_key(key))
