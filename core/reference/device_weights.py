"""The tensors that ops read besides their inputs: weights, and rotary tables."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from core.graph.ops import Op, Weights, weight_fields
from core.plugin import Graph, Linear, Rope, Weight
from core.reference.fusion import MERGED_LINEAR, calls_of


def to_tensor(stored: Weights, dtype: torch.dtype, device: str) -> Tensor:
    if isinstance(stored, Weight):
        return _joined([stored], dtype).to(device)
    return _joined(stored, dtype).view(len(stored), *stored[0].shape).to(device)


def _joined(weights: Sequence[Weight], dtype: torch.dtype) -> Tensor:
    """Concatenate and cast on the host, strip by strip: peak memory is the result and a strip."""
    rows = [weight.shape[0] for weight in weights]
    whole = torch.empty((sum(rows), *weights[0].shape[1:]), dtype=dtype)
    for part, weight in zip(whole.split(rows), weights, strict=True):
        for start, strip in weight.strips():
            part[start : start + strip.shape[0]] = torch.from_numpy(strip.read_float32())
    return whole


class Constants:
    """A graph's weights and rope tables on the device. `merge` joins those of `merged_linear`."""

    def __init__(
        self, graph: Graph, dtype: torch.dtype, device: str, context: int, merge: bool = False
    ) -> None:
        self.dtype = dtype
        self.weights: dict[tuple[Weights, torch.dtype], Tensor] = {}
        self._merged: dict[tuple[Linear, ...], list[Tensor | None]] = {}
        for call in calls_of(graph, [MERGED_LINEAR] if merge else []):
            if call.name == MERGED_LINEAR:
                groups = [op.weight for op in call.op], [op.bias for op in call.op if op.bias]
                self._merged[call.op] = [self._merge(group, device) for group in groups]
                continue
            for key in filter(None, self._keys(call.op)):
                if key not in self.weights:
                    self.weights[key] = to_tensor(*key, device)
        self.tables = {
            op: [torch.from_numpy(table).to(device) for table in op.table(context)]
            for op in {node.op for node in graph.nodes}
            if isinstance(op, Rope)
        }

    def of(self, op: Op | tuple[Linear, ...]) -> list[Tensor | None]:
        """The weights that `op`'s kernel takes after its inputs, with None for any absent."""
        if isinstance(op, tuple):
            return self._merged[op]
        return [key and self.weights[key] for key in self._keys(op)]

    def _keys(self, op: Op) -> Iterator[tuple[Weights, torch.dtype] | None]:
        for stored in weight_fields(op).values():
            if not stored:
                yield None
                continue
            is_vector = len((stored[0] if isinstance(stored, tuple) else stored).shape) == 1
            yield stored, torch.float32 if is_vector and op.float32_vectors else self.dtype

    @property
    def nbytes(self) -> int:
        tensors = [*self.weights.values(), *(t for pair in self.tables.values() for t in pair)]
        return sum(tensor.numel() * tensor.element_size() for tensor in tensors)

    def _merge(self, weights: list[Weight], device: str) -> Tensor | None:
        if not weights:
            return None
        whole, start = _joined(weights, self.dtype).to(device), 0
        for weight in weights:
            self.weights[weight, self.dtype] = whole[start : start + weight.shape[0]]
            start += weight.shape[0]
        return whole
