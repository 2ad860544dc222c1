"""FP4: two e2m1 codes in a byte, with MXFP4's powers of two or NVFP4's two levels of scales."""

from __future__ import annotations

import math

from core.weights.dtypes import STORAGE
from core.weights.quant.fields import POWERS, Floats, PackedColumns
from core.weights.quant.fp8 import swapped
from core.weights.quant.in_files import in_files
from core.weights.quant.module import Module, grid
from core.weights.quantized import FP4_LEVELS
from core.weights.stored import Stored

MX_GROUP = 32


def mxfp4_blocks(module: Module) -> Stored:
    """As gpt-oss has its experts: `_blocks` is [experts, outputs, groups, 16 bytes]."""
    *outer, groups, _ = module.shape("_blocks", 3, 4)
    shape = *outer, groups * MX_GROUP
    scheme = module.scheme("fp4", 4, shape, (*outer, groups))
    blocks = module.take("_blocks", ["uint8"], *outer, groups, MX_GROUP // 2)
    blocks = blocks.reshaped(math.prod(outer[:-1]), outer[-1], shape[-1] // 2)
    scales = Floats(module.take("_scales", POWERS, *outer, groups), factor=0.5)
    return in_files("MXFP4", scheme, shape, PackedColumns(blocks, 4, FP4_LEVELS), scales)


def fp4(module: Module, codes: str, scale: str, transposed: bool = False) -> Stored:
    """As compressed-tensors and ModelOpt have it. The first divides by its second scale."""
    stored, given = module.shape(codes, 2, 3), module.shape(scale, 2, 3)
    *count, rows, pairs = swapped(stored, transposed)
    shape = *count, rows, 2 * pairs
    scheme = module.scheme("fp4", 4, shape, swapped(given, transposed))
    is_mx = scheme.block[1] == MX_GROUP
    integers = module.take(codes, ["uint8"], *stored)
    counts = swapped(grid(shape, scheme), transposed)
    scales = module.take(scale, POWERS if is_mx else ["float8_e4m3fn"], *counts)
    if transposed:
        integers, scales = integers.transposed(), scales.transposed()
    # The integers are twice the codes' values.
    fields = PackedColumns(integers, 4, FP4_LEVELS), Floats(scales, factor=0.5)
    if is_mx:
        return in_files("MXFP4", scheme, shape, *fields)
    inverted = codes == "_packed"
    second = "_global_scale" if inverted else f"{scale}_2"
    is_shared = math.prod(module[second].shape) == 1
    tensor = module.take(second, STORAGE, *(() if is_shared else (*count, 1, 1)))
    row_scales = Floats(tensor, rows, inverted=inverted)
    return in_files("NVFP4", scheme, shape, *fields, row_scales=row_scales)
