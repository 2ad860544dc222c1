"""FP8: a byte for each weight, and a scale for the matrix, for each row or for each block."""

from __future__ import annotations

import math

from core.weights.dtypes import ELEMENTS, STORAGE
from core.weights.quant.fields import POWERS, Bytes, Floats
from core.weights.quant.in_files import in_files
from core.weights.quant.module import Module, grid
from core.weights.stored import Stored


def fp8(module: Module, scale: str, transposed: bool) -> Stored:
    """The scale multiplies, even if it is called `weight_scale_inv`."""
    stored, given = module.shape("", 2, 3), module[scale].shape
    shape = swapped(stored, transposed)
    scheme = module.scheme("fp8", 8, shape, swapped(given, transposed and len(given) == 3))
    counts = () if math.prod(given) == 1 else swapped(grid(shape, scheme), transposed)
    integers = module.take("", ["float8_e4m3fn"], *stored)
    scales = module.take(scale, [*STORAGE, *POWERS], *counts)
    if "_zero_point" in module and module.values("_zero_point", ELEMENTS, *given).any():
        raise module.error("is in FP8 with a zero point, which core cannot run")
    if transposed:
        integers, scales = integers.transposed(), scales.transposed()
    return in_files("FP8", scheme, shape, Bytes(integers), Floats(scales, scheme.block[0]))


def swapped(shape: tuple[int, ...], transposed: bool) -> tuple[int, ...]:
    return (*shape[:-2], shape[-1], shape[-2]) if transposed else shape
