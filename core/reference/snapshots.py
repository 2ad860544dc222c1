"""Copies of a caller's torch tensors, on the host."""

from __future__ import annotations

from typing import Any

import torch
from numpy.typing import NDArray

from core.utils import pages
from core.weights.dtypes import STORAGE, DType

NARROW: dict[torch.dtype, DType] = {torch.bfloat16: "bfloat16", torch.float16: "float16"}


def copy_to_host(name: str, tensor: torch.Tensor) -> tuple[NDArray[Any], DType]:
    """One copy, from any device and any strides. Floats of any other width become float32."""
    if hasattr(tensor, "full_tensor"):
        raise ValueError(f"{name} is sharded over processes; give its full_tensor()")
    if tensor.is_meta or tensor.layout != torch.strided:
        kind = "on the meta device, with no values" if tensor.is_meta else "sparse"
        raise ValueError(f"{name} is {kind}; give a dense tensor on a real device")
    dtype = NARROW.get(tensor.dtype, "float32")
    values = pages.empty(tuple(tensor.shape), STORAGE[dtype])
    bits = torch.from_numpy(values.view(f"<i{values.itemsize}"))
    copy, tensor = bits.view(getattr(torch, dtype)), tensor.detach()
    is_plain = type(tensor) is torch.Tensor and tensor.is_contiguous() and not tensor.is_neg()
    if is_plain and (tensor.device, tensor.dtype) == (copy.device, copy.dtype):
        # torch's threads would wait for each other at each tensor, for long if a core is busy.
        bits.numpy()[...] = tensor.view(bits.dtype).numpy()
    else:
        copy.copy_(tensor)
    return values, dtype
