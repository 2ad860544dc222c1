"""The integers of compressed-tensors: packed along each row into words, or one in each byte."""

from __future__ import annotations

import contextlib

from core.weights.dtypes import STORAGE
from core.weights.quant.fields import Bytes, Field, Floats, PackedColumns, PackedRows
from core.weights.quant.gptq import check_column_order
from core.weights.quant.in_files import in_files
from core.weights.quant.module import Module, grid
from core.weights.stored import Stored


def packed_integers(module: Module) -> Stored:
    packed = module.shape("_packed", 2, 3)
    if "_shape" in module:
        shape = tuple(map(int, module.values("_shape", ["int64", "int32"], len(packed))))
    else:
        shape = _implied_shape(module, packed)
    if min(shape) < 1:
        raise module.error(f"has a weight_shape of {list(shape)}")
    bits = 8 if packed[-1] > -(-shape[-1] // 8) else 4
    tensor = module.take("_packed", ["int32"], *shape[:-1], -(-shape[-1] * bits // 32))
    return _scaled(module, bits, shape, PackedColumns(tensor, bits))


def _implied_shape(module: Module, packed: tuple[int, ...]) -> tuple[int, ...]:
    """Stacks of experts are saved without their shape. The scales tell how many bits they have."""
    shapes, scales = [], module["_scale"].shape
    for bits in 4, 8:
        shape = *packed[:-1], packed[-1] * 32 // bits
        with contextlib.suppress(ValueError):
            module.scheme("int", bits, shape, scales)
            shapes.append(shape)
    if len(shapes) != 1:
        raise module.error("has no weight_shape, and its scales and the config do not imply one")
    return shapes[0]


def byte_integers(module: Module) -> Stored:
    """Codes of 4 bits may be stored so too, and then stay in 8."""
    shape = module.shape("", 2, 3)
    return _scaled(module, None, shape, Bytes(module.take("", ["int8"], *shape)))


def _scaled(module: Module, bits: int | None, shape: tuple[int, ...], integers: Field) -> Stored:
    scheme = module.scheme("int", bits, shape, module["_scale"].shape)
    check_column_order(module, "_g_idx", shape[-1], scheme)
    *count, rows, groups = grid(shape, scheme)
    scales = Floats(module.take("_scale", STORAGE, *count, rows, groups), scheme.block[0])
    zeros: Field | None = None
    if "_zero_point" in module or not scheme.symmetric:
        if module["_zero_point"].dtype == "int32" and bits and scheme.block[0] == 1:
            words = -(-rows * bits // 32)
            zeros = PackedRows(module.take("_zero_point", ["int32"], *count, words, groups), bits)
        else:
            tensor = module.take("_zero_point", ["int8"], *count, rows, groups)
            zeros = Bytes(tensor, scheme.block[0])
    scheme = scheme._replace(bits=bits or 8)
    return in_files(f"INT{scheme.bits}", scheme, shape, integers, scales, zeros)
