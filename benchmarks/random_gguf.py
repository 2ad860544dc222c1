"""GGUF files with the shapes and the formats of published models, and random weights.

They have no vocabulary. Each matrix repeats a few thousand random blocks, so that gigabytes take
seconds to make.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

Shapes = dict[str, tuple[int, ...]]
POOL = 8191
"""Blocks. A prime, so that a matrix's rows do not line up with the repeats."""


class Layout(NamedTuple):
    architecture: str
    keys: dict[str, Any]
    shapes: Shapes


def _attention(width: int, heads: int, kv_heads: int, size: int, gated: bool = False) -> Shapes:
    return {
        "attn_q.weight": ((1 + gated) * heads * size, width),
        "attn_k.weight": (kv_heads * size, width),
        "attn_v.weight": (kv_heads * size, width),
        "attn_output.weight": (width, heads * size),
    }


def _norms(size: int, *roles: str) -> Shapes:
    return {f"{role}_norm.weight": (size,) for role in roles}


def _mlp(width: int, inner: int) -> Shapes:
    up = inner, width
    return {"ffn_gate.weight": up, "ffn_up.weight": up, "ffn_down.weight": up[::-1]}


def _layout(architecture: str, keys: dict[str, Any], ends: Shapes, layers: list[Shapes]) -> Layout:
    vocabulary, width = ends["token_embd.weight"]
    shared = {
        "block_count": len(layers),
        "vocab_size": vocabulary,
        "embedding_length": width,
        "context_length": 131072,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    blocks = {f"blk.{n}.{name}": s for n, layer in enumerate(layers) for name, s in layer.items()}
    return Layout(architecture, shared | keys, ends | blocks)


def qwen3_5() -> Layout:
    width, heads, size = 1024, 16, 128
    values = heads * size
    delta_net = {
        "attn_qkv.weight": (3 * values, width), "attn_gate.weight": (values, width),
        "ssm_alpha.weight": (heads, width), "ssm_beta.weight": (heads, width),
        "ssm_conv1d.weight": (3 * values, 4), "ssm_a": (heads,), "ssm_dt.bias": (heads,),
        "ssm_norm.weight": (size,), "ssm_out.weight": (width, values),
    }  # fmt: skip
    attention = _attention(width, 8, 2, 256, gated=True) | _norms(256, "attn_q", "attn_k")
    rest = _mlp(width, 3584) | _norms(width, "attn", "post_attention")
    keys = {
        "feed_forward_length": 3584, "attention.head_count": 8, "attention.head_count_kv": 2,
        "attention.key_length": 256, "attention.value_length": 256, "rope.freq_base": 1e7,
        "rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0],
        "ssm.conv_kernel": 4, "ssm.state_size": size, "ssm.group_count": heads,
        "ssm.time_step_rank": heads, "ssm.inner_size": values, "full_attention_interval": 4,
    }  # fmt: skip
    ends = {"token_embd.weight": (248_320, width)} | _norms(width, "output")
    return _layout("qwen35", keys, ends, ([delta_net | rest] * 3 + [attention | rest]) * 6)


def lfm2() -> Layout:
    width, attends = 2048, [layer in (2, 5, 8, 10, 12, 14) for layer in range(16)]
    convolution = {
        "shortconv.in_proj.weight": (3 * width, width),
        "shortconv.conv.weight": (width, 3),
        "shortconv.out_proj.weight": (width, width),
    }
    attention = _attention(width, 32, 8, 64) | _norms(64, "attn_q", "attn_k")
    rest = _mlp(width, 8192) | _norms(width, "attn", "ffn")
    keys = {
        "feed_forward_length": 8192, "attention.head_count": 32, "rope.freq_base": 1e6,
        "attention.head_count_kv": [8 * each for each in attends], "shortconv.l_cache": 3,
    }  # fmt: skip
    ends = {"token_embd.weight": (65_536, width)} | _norms(width, "token_embd")
    layers = [(attention if each else convolution) | rest for each in attends]
    return _layout("lfm2", keys, ends, layers)


def gpt_oss() -> Layout:
    width, experts = 2880, 32
    layer = _attention(width, 64, 8, 64) | {"ffn_gate_inp.weight": (experts, width)}
    layer |= {f"ffn_{x}_exps.weight": (experts, width, width) for x in ("gate", "up", "down")}
    layer |= {name.replace("weight", "bias"): shape[:-1] for name, shape in layer.items()}
    layer |= {"attn_sinks.weight": (64,)} | _norms(width, "attn", "post_attention")
    keys = {
        "feed_forward_length": width, "expert_feed_forward_length": width,
        "expert_count": experts, "expert_used_count": 4, "attention.sliding_window": 128,
        "attention.head_count": 64, "attention.head_count_kv": 8, "attention.key_length": 64,
        "attention.value_length": 64, "rope.freq_base": 150000.0, "rope.scaling.type": "yarn",
        "rope.scaling.factor": 32.0, "rope.scaling.original_context_length": 4096,
    }  # fmt: skip
    ends: Shapes = dict.fromkeys(["token_embd.weight", "output.weight"], (201_088, width))
    return _layout("gpt-oss", keys, ends | _norms(width, "output"), [layer] * 4)


MODELS: dict[str, tuple[Callable[[], Layout], tuple[str, ...]]] = {
    "qwen3.5-0.8b": (qwen3_5, ("Q8_0", "Q4_K_M")),
    "lfm2-1.2b": (lfm2, ("Q8_0", "Q4_K_M")),
    "gpt-oss-20b-4-layers": (gpt_oss, ("MXFP4",)),
}
"""Each model's layout, and the formats in which it is usually downloaded."""


def kinds_of(shapes: Shapes, mix: str) -> dict[str, str]:
    """The format that llama-quantize gives each tensor."""
    kinds = dict.fromkeys(shapes, "Q4_K" if mix == "Q4_K_M" else "Q8_0")
    if mix == "Q4_K_M":
        kinds["output.weight" if "output.weight" in shapes else "token_embd.weight"] = "Q6_K"
        for roles in ("attn_v.weight", "attn_qkv.weight"), ("ffn_down.weight",):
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
    scales = (blocks[:, :4] if kind == "Q4_K" else blocks[:, -2:]).view("<f2")
    scales[:] = [1, 7.5] if kind == "Q4_K" else 1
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
