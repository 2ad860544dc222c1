"""Quantised weights of every kind that checkpoints have, for tests of a backend's kernels."""

from __future__ import annotations

import zlib
from dataclasses import replace

import numpy as np

from core.weights import gguf_formats
from core.weights.quant.in_memory import quantized_weight
from core.weights.quantized import E4M3, FP4_LEVELS, GGUF_KINDS, Encoding, Quantized, dequantize
from core.weights.weight import Weight

ENCODINGS = {
    encoding.name: encoding
    for encoding in (
        Encoding("int4", 4, 128, kind="int"),
        Encoding("int4 with zeros", 4, 32, kind="int", has_zeros=True, scale_dtype="bfloat16"),
        Encoding("int8 with zeros", 8, 64, kind="int", has_zeros=True),
        Encoding("int8 by row", 8, 0, kind="int", scale_dtype="float32"),
        Encoding("fp8 by row", 8, 0, kind="fp8", scale_dtype="bfloat16"),
        Encoding("fp8 by block", 8, 128, kind="fp8", scale_dtype="float32"),
        Encoding("mxfp4", 5, 32, kind="fp4", scale_dtype="bfloat16", levels=FP4_LEVELS),
        Encoding("nvfp4", 5, 16, kind="fp4", has_row_scales=True, levels=FP4_LEVELS),
        *gguf_formats.ENCODINGS.values(),
    )
}
"""By name. A group of 0 stands for the whole row."""


def random_quantized(name: str, encoding: Encoding, rows: int, columns: int, std: float) -> Weight:
    """A matrix in which any code may occur. Its values depend on `name`, and spread by `std`."""
    generator = np.random.default_rng(zlib.crc32(name.encode()))
    encoding = replace(encoding, group=int(np.gcd(encoding.group, columns)))
    top, groups = 1 << encoding.bits - 1, (rows, columns // encoding.group)
    if encoding.kind == "fp8":
        codes = np.flatnonzero(np.isfinite(E4M3)).astype(np.uint8).view(np.int8)
    else:
        lowest = 0 if encoding.has_minimums else -top
        codes = np.array(encoding.levels or range(lowest, lowest + 2 * top), np.int8)
    numbers = Quantized(
        generator.choice(codes, (rows, columns)),
        generator.uniform(0.5, 1.5, groups).astype(np.float32),
        zeros=generator.choice(codes, groups) if encoding.has_zeros else None,
    )
    if encoding.kind in GGUF_KINDS:
        return quantized_weight(name, encoding, _as_gguf(numbers, encoding, generator, std))
    factor = np.float32(std / dequantize(numbers, encoding).std())
    if encoding.has_row_scales:
        by_row = generator.uniform(0.5, 1.5, (rows, 1)).astype(np.float32)
        numbers = numbers._replace(row_scales=by_row * factor)
    scales = numbers.scales * (1 if encoding.has_row_scales else factor)
    if encoding.scale_dtype == "bfloat16":
        scales = (scales.view(np.uint32) >> 16 << 16).view(np.float32)
    elif encoding.scale_dtype == "float16":
        scales = scales.astype(np.float16).astype(np.float32)
    return quantized_weight(name, encoding, numbers._replace(scales=scales))


def _as_gguf(
    numbers: Quantized, encoding: Encoding, generator: np.random.Generator, std: float
) -> Quantized:
    """Add the fields that only GGUF has. Minimums roughly centre each group, as a file's do."""
    scales, factors, minimums, minimum_factors = numbers.scales, None, None, None
    if encoding.has_factors:
        run = 256 // encoding.group
        scales = scales[:, ::run].repeat(run, 1)[:, : scales.shape[1]]
        lowest, stop = (0, 64) if encoding.has_minimums else (-128, 128)
        factors = generator.integers(lowest, stop, scales.shape, np.int8)
    if encoding.has_minimums:
        minimums = -scales * (2**encoding.bits - 1) / 2.1
        minimum_factors = None if factors is None else factors ^ 3
    numbers = Quantized(numbers.integers, scales, minimums, factors, minimum_factors)
    if encoding.has_row_scales:  # As in a file, they are powers of two.
        powers = generator.integers(-4, -1, (len(scales), 1))
        numbers = numbers._replace(row_scales=np.exp2(powers).astype(np.float32))
    factor = std / dequantize(numbers, encoding).std()
    return numbers._replace(
        scales=(scales * factor).astype(np.float16),
        minimums=None if minimums is None else (minimums * factor).astype(np.float16),
    )
