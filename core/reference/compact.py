"""Weights that take less room on the device than they would in the model's dtype."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from core.plugin import DType, Encoding, Graph, Weight, matrix_roles
from core.reference.packed import Packed, pack
from core.reference.unpacking import select, unpack
from core.weights.dtypes import itemsize
from core.weights.progress import uncounted

log = logging.getLogger(__name__)

HOST_SLAB, DEVICE_SLAB = 1 << 20, 1 << 24
"""The values to expand at a time. A host's slab stays in its cache; a device wants few launches."""
TRIED_ROWS = 32


class Compact:
    """A matrix or a stack, which gives a tensor of `dtype` when it is sliced or gathered from.

    Its `parts` lie along the first axis, and each is packed or has floats of 16 bits.
    """

    def __init__(self, parts: Sequence[Packed | Tensor], dtype: torch.dtype, device: str) -> None:
        self.parts, self.dtype, self.device = list(parts), dtype, device
        self._lengths = [part.shape[0] for part in parts]
        self.shape = (sum(self._lengths), *parts[0].shape[1:])
        slab, each = HOST_SLAB if device == "cpu" else DEVICE_SLAB, math.prod(self.shape[1:])
        # Rows come in multiples of 64, which fill a product's tiles.
        self.step = max(slab // each, 1) if len(self.shape) > 2 else max(slab // each // 64, 1) * 64
        """How much of the first axis makes a slab."""

    @property
    def packed(self) -> Packed | None:
        """All of it, if it has one encoding."""
        first = self.parts[0]
        return first if len(self.parts) == 1 and isinstance(first, Packed) else None

    @property
    def tensors(self) -> list[Tensor]:
        each = (p.tensors.values() if isinstance(p, Packed) else [p] for p in self.parts)
        return [tensor for tensors in each for tensor in tensors]

    def clone(self) -> Compact:
        parts = [p.clone() if isinstance(p, Tensor) else p.map(torch.clone) for p in self.parts]
        return Compact(parts, self.dtype, self.device)

    def narrow(self, axis: int, start: int, length: int) -> Compact:
        """A view, which expands nothing."""
        assert axis == 0
        views = [_view(part, own) for part, own in self._spans(start, start + length)]
        return Compact(views, self.dtype, self.device)

    def __getitem__(self, span: slice) -> Tensor:
        pieces = [self._expand(part, own) for part, own in self._spans(span.start, span.stop)]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    def index_select(self, axis: int, index: Tensor) -> Tensor:
        assert axis == 0
        if len(self.parts) == 1:
            return self._expand(self.parts[0], index)
        first = self._lengths[0]
        values = self._expand(self.parts[0], index.clamp(max=first - 1))
        for i in range(1, len(self.parts)):
            own = self._expand(self.parts[i], (index - first).clamp(0, self._lengths[i] - 1))
            is_own = (index >= first).reshape(-1, *[1] * (len(self.shape) - 1))
            values, first = torch.where(is_own, own, values), first + self._lengths[i]
        return values

    def _spans(self, start: int, stop: int) -> list[tuple[Packed | Tensor, slice]]:
        spans = []
        for i, length in enumerate(self._lengths):
            if start < length and stop > 0:
                spans.append((self.parts[i], slice(max(start, 0), min(stop, length))))
            start, stop = start - length, stop - length
        return spans

    def _expand(self, part: Packed | Tensor, which: slice | Tensor) -> Tensor:
        if isinstance(part, Tensor):
            return select(part, which).to(self.dtype)
        return unpack(part, self.dtype, which)


def _view(part: Packed | Tensor, span: slice) -> Packed | Tensor:
    return part[span] if isinstance(part, Tensor) else part.map(lambda tensor: tensor[span])


def kept_small(graph: Graph, dtype: DType, device: str) -> set[Weight]:
    """The weights to hold as they are stored: those of each form that the device expands right.

    In a quantised model that includes matrices of 16 bits, such as the embedding, which in float32
    could outweigh all the rest.
    """
    forms: dict[Encoding | DType, list[Weight]] = {}
    for weight in graph.weights:
        if encoding := weight.encoding:
            forms.setdefault(encoding, []).append(weight)
    for weight in matrix_roles(graph) if forms else ():
        if not weight.encoding and itemsize(weight.dtype) < itemsize(dtype):
            forms.setdefault(weight.dtype, []).append(weight)
    small: set[Weight] = set()
    for form, weights in forms.items():
        if fault := _fault(weights[0].rows(0, TRIED_ROWS), device):
            log.warning(
                "Holding %d matrices of %s in %s, which takes %.1f MiB: expanding them on the %s "
                "device %s",
                *(len(weights), getattr(form, "name", form), dtype),
                *(sum(w.size for w in weights) * itemsize(dtype) / 2**20, device, fault),
            )
        else:
            small.update(weights)
    return small


def _fault(weight: Weight, device: str) -> str | None:
    """Few models have run a device's ops on bytes, so those are compared with the host's values."""
    rows = weight.shape[0]
    with uncounted():
        wanted = torch.from_numpy(weight.read_float32())
        packed = pack([weight]) if weight.encoding else None
    try:
        if packed:
            part: Packed | Tensor = packed.to(device)
        else:
            part = wanted.to(getattr(torch, weight.dtype)).to(device)
        held = Compact([part], torch.float32, device)
        backwards = torch.arange(rows - 1, -1, -1, dtype=torch.int32).to(device)
        found = torch.cat([held[0:rows], held.index_select(0, backwards)]).cpu()
    except Exception as error:  # Whatever the device raises, floats will still work.
        return f"raised {type(error).__name__}: {error}"
    wanted = torch.cat([wanted, wanted.flip(0)])
    finite = wanted.isfinite().all(1)
    # A device may flush the very smallest numbers to zero, and a compiler may reorder products.
    if not torch.allclose(found[finite], wanted[finite], rtol=1e-6, atol=1e-30):
        return "gives wrong values"
    return None
