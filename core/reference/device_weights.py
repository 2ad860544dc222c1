"""The tensors that ops read besides their inputs: weights, and rotary tables."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Container, Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from core.graph.ops import Op, Weights, as_tuple, weight_fields
from core.plugin import Graph, Linear, Rope, Weight
from core.reference.compact import Compact
from core.reference.fusion import MERGED_LINEAR, calls_of
from core.reference.packed import Packed, pack

Held = Tensor | Compact


def tensors_of(held: Iterable[Held | None]) -> list[Tensor]:
    each = (x.tensors if isinstance(x, Compact) else [x] for x in held if x is not None)
    return [tensor for tensors in each for tensor in tensors]


def joined(weights: Sequence[Weight], dtype: torch.dtype, device: str, stack: bool) -> Tensor:
    """Concatenate and cast on the host, strip by strip: peak memory is the result and a strip."""
    rows = [weight.shape[0] for weight in weights]
    shape = sum(rows), *weights[0].shape[1:]
    whole = torch.empty(shape, dtype=dtype) if device == "cpu" else _staging(shape, dtype)
    for part, weight in zip(whole.split(rows), weights, strict=True):
        _fill(part, weight)
    return (whole.view(len(weights), *weights[0].shape) if stack else whole).to(device)


def _staging(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """numpy asks for huge pages. With torch's small ones, page faults outlast the copying."""
    raw = np.empty(math.prod(shape), f"i{dtype.itemsize}")
    return torch.from_numpy(raw).view(dtype).view(shape)


def _fill(tensor: Tensor, weight: Weight) -> None:
    stored = getattr(torch, weight.dtype)
    for start, strip in weight.strips():
        bits = torch.from_numpy(strip.read().view(f"i{stored.itemsize}"))
        tensor[start : start + strip.shape[0]] = bits.view(stored)


def _overwrite(target: Tensor, values: Tensor | Weight) -> None:
    # A tensor that was made in a caller's inference mode can be written only in that mode.
    with torch.inference_mode() if target.is_inference() else contextlib.nullcontext():
        if isinstance(values, Tensor):
            target.copy_(values)
        elif target.device.type == "cpu":
            _fill(target.view(values.shape), values)
        else:
            target.copy_(joined([values], target.dtype, "cpu", stack=False).view(target.shape))


def _repack(target: Packed, weight: Weight, stack: bool) -> None:
    fields, new = target.tensors, pack([weight], stack).tensors
    if fields.keys() != new.keys() or any(new[name].shape != x.shape for name, x in fields.items()):
        raise NotImplementedError(f"The new scales of {weight.name} take another layout")
    for name, tensor in fields.items():
        _overwrite(tensor, new[name])


class Constants:
    """A graph's weights and rope tables on the device.

    `merge` joins the weights of `merged_linear`, and those in `small` stay as they are stored.
    """

    def __init__(
        self,
        graph: Graph,
        dtype: torch.dtype,
        device: str,
        context: int,
        merge: bool = False,
        small: Container[Weight] = (),
    ) -> None:
        self.dtype, self._device, self._small = dtype, device, small
        self.weights: dict[tuple[Weights, torch.dtype], Held] = {}
        self._merged: dict[tuple[Linear, ...], list[Held | None]] = {}
        for call in calls_of(graph, [MERGED_LINEAR] if merge else []):
            if call.name == MERGED_LINEAR:
                groups = [op.weight for op in call.op], [op.bias for op in call.op if op.bias]
                self._merged[call.op] = [self._merge(group) for group in groups]
                continue
            for stored, own in filter(None, self._keys(call.op)):
                if (stored, own) not in self.weights:
                    stack = isinstance(stored, tuple)
                    self.weights[stored, own] = self._load(as_tuple(stored), own, stack)
        self.tables = {
            op: [torch.from_numpy(table).to(device) for table in op.table(context)]
            for op in {node.op for node in graph.nodes}
            if isinstance(op, Rope)
        }

    def of(self, op: Op | tuple[Linear, ...]) -> list[Held | None]:
        """The weights that `op`'s kernel takes after its inputs, with None for any absent."""
        if isinstance(op, tuple):
            return self._merged[op]
        return [key and self.weights[key] for key in self._keys(op)]

    def update(self, old: Weight, new: Weight) -> None:
        """Write `new` wherever `old` is held. Raises `NotImplementedError` if it does not fit."""
        if old not in self._places:  # A plugin has rewritten the graph on its way here.
            raise NotImplementedError(f"{old.name} is not among the weights that were loaded")
        for held, entry in self._places[old]:
            own = held if entry is None else held.narrow(0, entry, 1)
            part = own.parts[0] if isinstance(own, Compact) else own
            if isinstance(part, Packed):
                _repack(part, new, stack=entry is not None)
            elif part.dtype in (held.dtype, getattr(torch, new.dtype)):
                _overwrite(part, new)
            else:
                raise NotImplementedError(f"{old.name} is held in {part.dtype}, not {new.dtype}")

    @functools.cached_property
    def _places(self) -> dict[Weight, list[tuple[Held, int | None]]]:
        """What holds each weight, and its entry if that is a stack. Merged ones have views."""
        places: dict[Weight, list[tuple[Held, int | None]]] = {}
        for (stored, _), held in self.weights.items():
            for entry, weight in enumerate(as_tuple(stored)):
                is_stack = isinstance(stored, tuple)
                places.setdefault(weight, []).append((held, entry if is_stack else None))
        return places

    def _keys(self, op: Op) -> Iterator[tuple[Weights, torch.dtype] | None]:
        for stored in weight_fields(op).values():
            if not stored:
                yield None
                continue
            is_vector = len(as_tuple(stored)[0].shape) == 1
            yield stored, torch.float32 if is_vector and op.float32_vectors else self.dtype

    @property
    def weight_bytes(self) -> int:
        return sum(x.numel() * x.element_size() for x in tensors_of(self.weights.values()))

    @property
    def nbytes(self) -> int:
        tables = itertools.chain(*self.tables.values())
        return self.weight_bytes + sum(x.numel() * x.element_size() for x in tables)

    def _load(self, weights: Sequence[Weight], dtype: torch.dtype, stack: bool) -> Held:
        if not any(weight in self._small for weight in weights):
            return joined(weights, dtype, self._device, stack)
        parts: list[Packed | Tensor] = []
        for form, run in itertools.groupby(
            weights,
            lambda w: (w.encoding or getattr(torch, w.dtype)) if w in self._small else dtype,
        ):
            if isinstance(form, torch.dtype):
                parts.append(joined(list(run), form, self._device, stack))
            else:
                parts.append(pack(list(run), stack).to(self._device))
        return Compact(parts, dtype, self._device)

    def _merge(self, weights: list[Weight]) -> Held | None:
        if not weights:
            return None
        whole, start = self._load(weights, self.dtype, stack=False), 0
        for weight in weights:
            self.weights[weight, self.dtype] = whole.narrow(0, start, weight.shape[0])
            start += weight.shape[0]
        return whole
