"""Moving a step's arrays to the GPU in a copy or two, and its results back, without waiting."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from core_gpu_kernels.bounded import Bounded
from core_gpu_kernels.gpu import Gpu

ALIGNMENT = 16
"""Triton compiles a kernel again for a pointer that is less aligned."""
IN_FLIGHT = 3
"""A step, its second draw, and the next step."""
KNOWN_LAYOUTS = 512
SMALLEST_GAP = 1 << 15
"""Fewer bytes that hold nothing are copied with their neighbours, since each copy has a cost. So an
array that repeats one value is filled on the device only from this size on."""

ArraySpecs = tuple[tuple[tuple[int, ...], np.dtype[Any], bool], ...]
"""The shape that each array has room for, its dtype, and whether it is `Bounded`."""


class Layout(NamedTuple):
    """Views into a pinned buffer and a device buffer. Cached: they cost more to make than fill."""

    source: Tensor
    target: Tensor
    arrays: list[NDArray[Any]]
    tensors: tuple[Tensor, ...]
    places: list[tuple[int, int]]
    """Each array's offset and index, in the order of memory."""


class Staging:
    """Equal shapes land at equal addresses, from which a captured graph reads directly.

    The device has one buffer, since it runs copies and kernels in order. The host runs ahead of
    it, so each step in flight has a pinned buffer of its own.
    """

    def __init__(self, gpu: Gpu, size: int) -> None:
        device = torch.empty(size, dtype=torch.uint8, device=gpu.device)
        self._events = [gpu.api.Event() for _ in range(IN_FLIGHT)]
        self._layouts = [
            functools.lru_cache(KNOWN_LAYOUTS)(functools.partial(_lay_out, host, device))
            for host in (gpu.pinned([size], torch.uint8) for _ in range(IN_FLIGHT))
        ]
        self._gpu, self._device, self._turn = gpu, device, 0

    def upload(self, arrays: Sequence[NDArray[Any]]) -> tuple[Tensor, ...]:
        """The tensors last until the next upload, before which `fence` must be called."""
        self.follow()
        self._turn = (self._turn + 1) % IN_FLIGHT
        if not (event := self._events[self._turn]).query():  # Its step was never collected.
            event.synchronize()
        specs = _specs(arrays)
        layout = self._layouts[self._turn](specs)
        if layout is None:
            host = self._gpu.pinned([_places(specs)[1]], torch.uint8)
            layout = _lay_out(host, self._device.new_empty(host.shape), specs)
            assert layout is not None
        source, target, start, stop = layout.source, layout.target, 0, 0
        for offset, index in layout.places:
            array = arrays[index]
            if not (size := array.nbytes):
                continue
            if size >= SMALLEST_GAP and not any(array.strides):
                layout.tensors[index].fill_(array.flat[0].item())
                continue
            if offset - stop >= SMALLEST_GAP:
                target[start:stop].copy_(source[start:stop], non_blocking=True)
                start = offset
            layout.arrays[index][: len(array)], stop = array, offset + size
        target[start:stop].copy_(source[start:stop], non_blocking=True)
        return layout.tensors

    def download(self, tensor: Tensor) -> Tensor:
        """A copy on the host, which must not be read before the next `fence` has been reached."""
        return self._gpu.pinned(tensor.shape, tensor.dtype).copy_(tensor, non_blocking=True)

    def follow(self) -> None:
        """Queue later work behind the last `fence`, whose caller may have had another stream."""
        self._events[self._turn].wait()

    def fence(self) -> Any:
        """Record an event after all work so far. The pinned buffer is not reused before it."""
        event = self._events[self._turn]
        event.record()
        return event


def as_words(records: NDArray[Any]) -> NDArray[np.int32]:
    """A row of 32-bit words for each record, since torch has no structured dtypes."""
    return np.ascontiguousarray(records).view(np.int32).reshape(-1, records.itemsize // 4)


def staged_bytes(arrays: Sequence[NDArray[Any]]) -> int:
    return _places(_specs(arrays))[1]


def _specs(arrays: Sequence[NDArray[Any]]) -> ArraySpecs:
    return tuple(
        [
            ((max(x.capacity, len(x)), *x.shape[1:]), x.dtype, True)
            if type(x) is Bounded
            else (x.shape, x.dtype, False)
            for x in arrays
        ]
    )


def _places(specs: ArraySpecs) -> tuple[list[tuple[int, int]], int]:
    """`Layout.places`, and the bytes in all. The arrays that leave gaps come last."""
    places, offset = [], 0
    for index, (shape, dtype, _) in sorted(enumerate(specs), key=lambda each: each[1][2]):
        places.append((offset, index))
        offset += -(-math.prod(shape) * dtype.itemsize // ALIGNMENT) * ALIGNMENT
    return places, offset


def _lay_out(host: Tensor, device: Tensor, specs: ArraySpecs) -> Layout | None:
    """None if the arrays do not fit."""
    places, size = _places(specs)
    if size > len(host):
        return None
    memory, starts = host.numpy(), [start for start, _ in sorted(places, key=lambda x: x[1])]
    arrays: list[NDArray[Any]] = [
        np.ndarray(shape, dtype, memory, start)
        for (shape, dtype, _), start in zip(specs, starts, strict=True)
    ]
    tensors = tuple(
        device[start : start + array.nbytes]
        .view(getattr(torch, array.dtype.name))
        .view(array.shape)
        for array, start in zip(arrays, starts, strict=True)
    )
    return Layout(host[:size], device[:size], arrays, tensors, places)
