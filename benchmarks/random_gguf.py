"""GGUF files with the shapes and the formats of published models, and random weights.

They have no vocabulary. Each matrix repeats a few thousand random blocks, so that gigabytes take
seconds to make.
"""

from __future__ import annotations

import functools
import math
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from benchmarks.gguf_shapes import Layout, Shapes

POOL = 8191
"""Blocks. A prime, so that a matrix's rows do not line up with the repeats."""


def kinds_of(shapes: Shapes, mix: str) -> dict[str, str]:
    """The format that llama-quantize gives each tensor."""
    kinds = dict.fromkeys(shapes, "Q8_0" if mix == "MXFP4" else mix.removesuffix("_M"))
    if mix.endswith("_M"):
        kinds["output.weight" if "output.weight" in shapes else "token_embd.weight"] = "Q6_K"
        downs = "ffn_down.weight", "ffn_down_exps.weight"
        for roles in ("attn_v.weight", "attn_qkv.weight"), downs:
            names = [name for name in shapes if name.endswith(roles)]
            first, last = len(names) // 8, 7 * len(names) // 8
            for index, name in enumerate(names):  # Both ends, and every third between them.
                if not first <= index < last or (index - first) % 3 == 2:
                    kinds[name] = "Q6_K"
    for name, shape in shapes.items():
        if len(shape) == 1 or name.endswith(("bias", "conv.weight", "1d.weight", "inp.weight")):
            kinds[name] = "F32"
        elif mix == "MXFP4" and len(shape) == 3:
            kinds[name] = mix
    return kinds


@functools.cache
def _pool(kind: str, spread: float) -> NDArray[np.uint8]:
    """Blocks whose values have a mean of 0 and this standard deviation."""
    code, rng = gguf.GGMLQuantizationType[kind], np.random.default_rng(0)
    size, nbytes = gguf.GGML_QUANT_SIZES[code]
    if size == 32:
        return gguf.quantize(rng.standard_normal((POOL, size), np.float32) * spread, code)
    # The library has no quantiser for the K formats, but any bytes with sane scales are valid.
    blocks = rng.integers(0, 256, (POOL, nbytes), np.uint8)
    scales = (blocks[:, -2:] if kind == "Q6_K" else blocks[:, :4]).view("<f2")
    scales[:] = {"Q4_K": [1, 7.5], "Q5_K": [1, 15.5], "Q6_K": [1]}[kind]
    scales[:] = scales.astype(np.float32) * (spread / gguf.dequantize(blocks, code).std())
    return blocks


def _tensor(name: str, shape: tuple[int, ...], kind: str, rng: np.random.Generator) -> NDArray[Any]:
    """Embeddings outweigh what a layer adds, so that different tokens go to different experts."""
    if name.endswith(("norm.weight", "ssm_a")):
        return np.full(shape, -0.1 if name.endswith("ssm_a") else 1, np.float32)
    spread = 1 if name == "token_embd.weight" else 0.01 if "bias" in name else shape[-1] ** -0.5
    if kind == "F32":
        return rng.standard_normal(shape, np.float32) * spread
    pool = np.roll(_pool(kind, spread), rng.integers(POOL), axis=0)
    code = gguf.GGMLQuantizationType[kind]
    return np.resize(pool, gguf.quant_shape_to_byte_shape(shape, code))


def write(path: Path, layout: Layout, mix: str) -> None:
    kinds, rng = kinds_of(layout.shapes, mix), np.random.default_rng(0)
    unfinished = path.with_suffix(".partial")
    writer = gguf.GGUFWriter(unfinished, layout.architecture)
    writer.add_tokenizer_model("none")
    for name, value in layout.keys.items():
        kind = (
            gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        )
        writer.add_key_value(f"{layout.architecture}.{name}", value, kind)
    for name, shape in layout.shapes.items():
        code = gguf.GGMLQuantizationType[kinds[name]]
        nbytes = math.prod(gguf.quant_shape_to_byte_shape(shape, code))
        writer.add_tensor_info(name, shape, np.dtype(np.float32), nbytes, code)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, shape in layout.shapes.items():
        writer.write_tensor_data(_tensor(name, shape, kinds[name], rng))
    writer.close()
    unfinished.rename(path)
