"""Quantised safetensors checkpoints with the shapes of published models, and random weights.

    python -m benchmarks.random_quantized gptq FOLDER     # or awq, fp8: the 1B shape
    python -m benchmarks.random_quantized mxfp4 FOLDER    # gpt-oss-20b, 13 GB

They have no tokenizer. Each tensor repeats a pool of random numbers, so that gigabytes take seconds
to make.
"""

from __future__ import annotations

import argparse
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchmarks.large_model import safetensors_header
from benchmarks.peers import SHAPE_1B

GPT_OSS_20B: dict[str, Any] = {
    "model_type": "gpt_oss",
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 24,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "sliding_window": 128,
    "vocab_size": 201_088,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}
GROUP = 128
CONFIGS: dict[str, dict[str, Any]] = {
    "gptq": {"bits": 4, "group_size": GROUP, "sym": True, "desc_act": False},
    "awq": {"bits": 4, "group_size": GROUP, "zero_point": True, "version": "gemm"},
    "fp8": {"activation_scheme": "dynamic", "weight_block_size": [GROUP, GROUP]},
    "mxfp4": {},
}
POOL = 1_000_003
"""Elements. A prime, so that a matrix's rows do not line up with the repeats."""


class Tensor(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    pool: NDArray[Any]


class Pools:
    """Numbers that give weights a mean of about 0 and a deviation of about 0.02."""

    def __init__(self) -> None:
        generator = np.random.default_rng(0)
        normal = generator.standard_normal(POOL, np.float32)
        self.floats = ((0.02 * normal).view("<u4") >> 16).astype("<u2")
        self.ones = np.full(POOL, 0x3F80, "<u2")
        self.bytes = generator.integers(0, 256, POOL, np.uint8)
        self.words, self.zeros = (_words(generator, *codes) for codes in [(1, 16), (7, 10)])
        self.middle = np.full(POOL, 0x77777777, "<u4")
        self.fp8 = self.bytes & 0x9F | 0x40
        self.scales = generator.uniform(0.003, 0.006, POOL).astype("<f2")
        self.fp8_scales = self.scales.astype("<f4") / 3
        self.powers = generator.integers(119, 121, POOL, np.uint8)


def _words(generator: np.random.Generator, low: int, high: int) -> NDArray[Any]:
    codes = generator.integers(low, high, (2, 4 * POOL), np.uint8)
    words: NDArray[Any] = (codes[0] | codes[1] << 4).view("<u4")
    return words


def _linear(method: str, name: str, rows: int, columns: int, pools: Pools) -> Iterator[Tensor]:
    groups = -(-columns // GROUP)
    if method == "fp8":
        yield Tensor(f"{name}.weight", "F8_E4M3", (rows, columns), pools.fp8)
        blocks = -(-rows // GROUP), groups
        yield Tensor(f"{name}.weight_scale_inv", "F32", blocks, pools.fp8_scales)
    elif method == "mxfp4":
        yield Tensor(f"{name}.weight", "BF16", (rows, columns), pools.floats)
        yield Tensor(f"{name}.bias", "BF16", (rows,), pools.floats)
    else:
        is_gptq = method == "gptq"
        packed = (columns // 8, rows) if is_gptq else (columns, rows // 8)
        yield Tensor(f"{name}.qweight", "I32", packed, pools.words)
        zeros = pools.middle if is_gptq else pools.zeros
        yield Tensor(f"{name}.qzeros", "I32", (groups, rows // 8), zeros)
        yield Tensor(f"{name}.scales", "F16", (groups, rows), pools.scales)


def _experts(name: str, count: int, width: int, inner: int, pools: Pools) -> Iterator[Tensor]:
    yield from _linear("mxfp4", f"{name}.router", count, width, pools)
    for leaf, rows, columns in ("gate_up_proj", 2 * inner, width), ("down_proj", width, inner):
        stem, groups = f"{name}.experts.{leaf}", (count, rows, columns // 32)
        yield Tensor(f"{stem}_blocks", "U8", (*groups, 16), pools.bytes)
        yield Tensor(f"{stem}_scales", "U8", groups, pools.powers)
        yield Tensor(f"{stem}_bias", "BF16", (count, rows), pools.floats)


def _tensors(method: str, config: dict[str, Any]) -> Iterator[Tensor]:
    pools, width, inner = Pools(), config["hidden_size"], config["intermediate_size"]
    heads = config["num_attention_heads"]
    size = config.get("head_dim") or width // heads
    q, kv = heads * size, config["num_key_value_heads"] * size
    matrices = {"q": (q, width), "k": (kv, width), "v": (kv, width), "o": (width, q)}
    for name in ["model.embed_tokens", "lm_head"][: 2 - config["tie_word_embeddings"]]:
        yield Tensor(f"{name}.weight", "BF16", (config["vocab_size"], width), pools.floats)
    yield Tensor("model.norm.weight", "BF16", (width,), pools.ones)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        for name in "input_layernorm", "post_attention_layernorm":
            yield Tensor(f"{layer}.{name}.weight", "BF16", (width,), pools.ones)
        for name, shape in matrices.items():
            yield from _linear(method, f"{layer}.self_attn.{name}_proj", *shape, pools)
        if method == "mxfp4":
            yield Tensor(f"{layer}.self_attn.sinks", "BF16", (heads,), pools.floats)
            yield from _experts(f"{layer}.mlp", config["num_local_experts"], width, inner, pools)
            continue
        for name, *sides in ("gate", inner, width), ("up", inner, width), ("down", width, inner):
            yield from _linear(method, f"{layer}.mlp.{name}_proj", sides[0], sides[1], pools)


def write(method: str, folder: Path, **changes: Any) -> Path:
    """A Llama of the 1B shape, or for "mxfp4" gpt-oss-20b, with `changes` to its config."""
    config = (GPT_OSS_20B if method == "mxfp4" else SHAPE_1B) | changes
    config["quantization_config"] = {"quant_method": method, **CONFIGS[method]}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    tensors = list(_tensors(method, config))
    with (folder / "model.safetensors").open("wb") as file:
        file.write(safetensors_header((t.name, t.dtype, t.shape, t.pool.itemsize) for t in tensors))
        for index, tensor in enumerate(tensors):
            pool, left = np.roll(tensor.pool, 7919 * index), math.prod(tensor.shape)
            for done in range(0, left, POOL):
                file.write(pool[: left - done].data)
    return folder


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("method", choices=CONFIGS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, help="fewer than the model has, to save space")
    given = parser.parse_args()
    layers = {"num_hidden_layers": given.layers} if given.layers else {}
    write(given.method, given.folder, **layers)
