"""Expanding packed weights on the device, with static shapes and without a float8 dtype."""

from __future__ import annotations

import torch
from torch import Tensor

from core.reference.packed import Packed
from core.weights.quantized import FP4_LEVELS

UNPACK = "unpack"
"""The name in `Capabilities.declined_ops` by which a plugin asks for floats instead."""
WORKING_BYTES = 16
"""The most memory that `unpack` holds at once for each value, its result included."""


def unpack(weight: Packed, dtype: torch.dtype, part: slice | Tensor | None = None) -> Tensor:
    """Exactly `Weight.read()`, cast to `dtype`. `part` is a slice of the first axis, or indices."""
    encoding, columns = weight.encoding, weight.columns
    codes = select(weight.codes, part)
    if encoding.bits < 8 or weight.levels is not None:
        codes = _from_bytes(codes, 4, columns)
    if weight.high_bits is not None:
        codes = codes + 16 * _from_bytes(select(weight.high_bits, part), encoding.bits - 4, columns)
    shape = codes.shape
    codes = codes.reshape(*shape[:-1], columns // encoding.group, encoding.group)

    scales = _product(weight.scales, weight.factors, part)
    if weight.row_scales is not None:
        scales = scales * select(weight.row_scales, part)[..., None]
    if encoding.kind == "fp8":
        values = _e4m3(codes)
    elif encoding.levels == FP4_LEVELS:
        values = _doubled_e2m1(codes)
    elif weight.levels is not None:
        values = weight.levels.index_select(0, codes.reshape(-1).int()).reshape(codes.shape)
    else:
        values = codes.float()
    # In place, so that a slab stays in a processor's cache.
    if weight.zeros is not None:
        values.sub_(select(weight.zeros, part).float()[..., None])
    elif weight.zero:
        values.sub_(weight.zero)
    values.mul_(scales)
    if weight.minimums is not None:
        values.add_(_product(weight.minimums, weight.minimum_factors, part))
    return values.reshape(shape).to(dtype)


def select(tensor: Tensor, part: slice | Tensor | None) -> Tensor:
    if isinstance(part, Tensor):
        return tensor.index_select(0, part)
    return tensor if part is None else tensor[part]


def _from_bytes(packed: Tensor, bits: int, columns: int) -> Tensor:
    mask = 2**bits - 1
    between = [(packed >> shift) & mask for shift in range(bits, 8 - bits, bits)]
    return torch.cat([packed & mask, *between, packed >> (8 - bits)], -1)[..., :columns]


def _product(shared: Tensor, factors: Tensor | None, part: slice | Tensor | None) -> Tensor:
    """Float32 [..., groups, 1]. Several consecutive factors may share an entry of `shared`."""
    values = select(shared, part).float()[..., None]
    if factors is None:
        return values
    own, runs = select(factors, part).float(), shared.shape[-1]
    values = values * own.reshape(*own.shape[:-1], runs, own.shape[-1] // runs)
    return values.reshape(*own.shape, 1)


def _doubled_e2m1(codes: Tensor) -> Tensor:
    """`FP4_LEVELS` by arithmetic, since a lookup for each value is slow on every device."""
    size = (codes & 7).to(torch.int8)
    size = torch.maximum(torch.maximum(size, 2 * size - 4), 4 * size - 16)
    return (size * (1 - 2 * (codes >> 3).to(torch.int8))).float()


def _e4m3(codes: Tensor) -> Tensor:
    if codes.device.type == "cpu":
        # Moved into a float16, the bits are a 256th of the value. XLA cannot reinterpret bits.
        bits = codes.view(torch.int8).to(torch.int16).mul_(128).bitwise_and_(~0x4000)
        return bits.view(torch.float16).float().mul_(256)
    size = codes & 127
    exponent = (size >> 3).clamp(min=1) - 1
    mantissa = (size - 8 * exponent).to(torch.int8) * (1 - 2 * (codes >> 7).to(torch.int8))
    # The power of two is made bit by bit: a device's `exp2` and `pow` need not be exact.
    power = (1 + (exponent & 1)) * (1 + 3 * (exponent >> 1 & 1)) * (1 + 15 * (exponent >> 2 & 1))
    values = mantissa.float().mul_(power.float())
    return values.mul_((exponent >> 3).float().mul_(255 / 512).add_(1 / 512))
