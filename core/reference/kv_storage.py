"""Writes and reads a paged cache that holds either the model's dtype or FP8.

An FP8 cache has a uint8 tensor of E4M3 codes in place of each plain tensor. After those comes a
float32 tensor of scales for each, [blocks, block_size, heads]. A scale takes the largest value of
one token's head to E4M3's largest. So nothing saturates, nothing is calibrated, and a token's codes
depend on no other token.

The codes are made by arithmetic, since many devices have no FP8 type, and XLA lacks even `exp2`.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from core.plugin import CacheTensor

Tensors = tuple[Tensor, ...]

LARGEST = 448.0
SMALLEST_PEAK = 1e-30
"""Keeps the scale of a head of zeros from being zero."""
NAN_CODE = 0x7F


def in_fp8(plain: Sequence[CacheTensor], heads: int) -> tuple[CacheTensor, ...]:
    """The tensors that hold in FP8 what `plain` would, with `heads` scales for each token."""
    codes = [CacheTensor(each.shape, "uint8") for each in plain]
    return *codes, *(CacheTensor((*each.shape[:2], heads), "float32") for each in plain)


def spoiled(layout: Sequence[CacheTensor], device: str) -> Tensors:
    """A cache that holds NaN throughout."""
    fills = {"uint8": NAN_CODE}
    return tuple(
        torch.full(shape, fills.get(name, torch.nan), dtype=getattr(torch, name), device=device)
        for shape, name in layout
    )


def write(cache: Tensors, index: int, block: Tensor, offset: Tensor, new: Tensor) -> None:
    """Put each token's `new` values in its slot of `cache[index]`."""
    if cache[index].dtype == torch.uint8:
        store = cache[len(cache) // 2 + index]
        codes, scales = encode(new.reshape(new.shape[0], store.shape[2], -1))
        store.index_put_((block, offset), scales)
        new = codes.reshape(new.shape)
    cache[index].index_put_((block, offset), new)


def read(cache: Tensors, index: int, table: Tensor, heads: int) -> Tensor:
    """The blocks of `cache[index]` in `table`, as float32 [sequences, keys, heads, size]."""
    blocks, keys = table.reshape(-1), table.shape[1] * cache[index].shape[1]
    found = cache[index].index_select(0, blocks).reshape(table.shape[0], keys, heads, -1)
    if found.dtype != torch.uint8:
        return found.float()
    scales = cache[len(cache) // 2 + index].index_select(0, blocks)
    return decode(found, scales.reshape(found.shape[:3]))


def encode(values: Tensor) -> tuple[Tensor, Tensor]:
    """Codes, rounded to the nearest even, and a scale for each vector of the last dimension.

    A vector with NaN or an infinity gets such a scale, and so is not finite when it is read.
    """
    values = values.float()
    scales = values.abs().amax(-1).clamp(min=SMALLEST_PEAK) * (1 / LARGEST)
    sizes = values.abs() / scales[..., None]
    # Next to a power of two, log2 may round either way. Both exponents give the same code there.
    exponents = sizes.clamp(min=2.0**-6).log2().floor()
    codes = 8 * (exponents + 6) + (sizes * 2 ** (3 - exponents)).round()
    return torch.where(values < 0, codes + 128, codes).to(torch.uint8), scales


def decode(codes: Tensor, scales: Tensor) -> Tensor:
    # Looking codes up passes over them less often than the arithmetic would.
    magnitudes = torch.arange(128, dtype=torch.float32, device=codes.device)
    exponents = (magnitudes / 8).floor().clamp(min=1) - 7
    sizes = (magnitudes - 8 * (exponents + 6)) * 2 ** (exponents - 3)
    values = torch.cat([sizes, -sizes]).index_select(0, codes.reshape(-1).int())
    return values.reshape(codes.shape) * scales[..., None]
