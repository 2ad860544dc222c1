"""Which ops may take host tensors, and which make the host wait, as on real accelerators."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from core.testing.simulated.internals import (
    READS_VALUES,
    SHAPED_BY_VALUES,
    OpOverload,
    tags,
    written_by,
)
from core.testing.simulated.tensor import DeviceTensor, tensors_in, unwrap

aten = torch.ops.aten
COPIES = (aten._to_copy, aten.copy_)
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
UNINITIALISED = (
    aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided,
)  # fmt: skip


def _has_host_array(tree: Any) -> bool:
    """Whether `tree` has a host tensor. Those of 0 dimensions are passed as scalars."""
    return any(not isinstance(t, DeviceTensor) and t.dim() for t in tensors_in(tree))


def mixes_devices(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    kind = op.overloadpacket
    if kind in COPIES:
        return False
    if kind in INDEXING:  # Indices may come from the host; values may not.
        return not isinstance(args[0], DeviceTensor) or _has_host_array(args[2:])
    written = tensors_in(written_by(op, args, kwargs))
    return _has_host_array((args, kwargs)) or not all(isinstance(t, DeviceTensor) for t in written)


def waits(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], on_device: bool) -> bool:
    """Whether `op` makes the host wait for the device. `on_device` is where the result goes."""
    kind = op.overloadpacket
    if kind is aten._to_copy:
        return isinstance(args[0], DeviceTensor) != on_device and not kwargs.get("non_blocking")
    if kind is aten.copy_:
        target, source, *non_blocking = args
        crosses = not isinstance(target, DeviceTensor) or _has_host_array(source)
        return crosses and not any(non_blocking) and not kwargs.get("non_blocking")
    if kind in INDEXING:
        return _has_host_array(args[1]) or any(i.dtype == torch.bool for i in tensors_in(args[1]))
    if SHAPED_BY_VALUES in tags(op):
        return kwargs.get("output_size") is None
    return READS_VALUES in tags(op)


def signature(tree: Any) -> Any:
    """What a compiler would specialise on: shapes, dtypes and integers, but not floats."""
    if isinstance(tree, (int, str, torch.dtype)):
        return tree
    if isinstance(tree, (tuple, list)):
        return tuple(map(signature, tree))
    if isinstance(tree, dict):
        return tuple(map(signature, tree.items()))
    return (unwrap(tree).shape, tree.dtype) if isinstance(tree, torch.Tensor) else None
