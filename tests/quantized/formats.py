"""Quantisers that round to the nearest value, for the formats of libraries that CI lacks.

Each gives a module's tensors, and the floats that they stand for. test_layouts.py shows that core
reads what the makers' own code packs.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch.nn.functional import pad

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
F8 = torch.float8_e4m3fn


class Format(NamedTuple):
    config: dict
    quantize: Callable
    file: str = "config.json"


def reduced(matrix, block, reduce):
    """`reduce` of each block. The last ones may be short."""
    (rows, columns), (height, width) = matrix.shape, block
    padded = pad(matrix, (0, -columns % width, 0, -rows % height))
    return reduce(padded.unflatten(1, (-1, width)).unflatten(0, (-1, height)), (1, 3))


def spread(grid, block, like):
    repeated = grid.float().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return repeated[: like.shape[0], : like.shape[1]]


def words(codes, bits):
    """Packs along the last axis, from the lowest bits up."""
    count = 32 // bits
    codes = pad(codes.long(), (0, -codes.shape[-1] % count)).unflatten(-1, (-1, count))
    return (codes << bits * torch.arange(count)).sum(-1).to(torch.int32)


def unsigned(matrix, bits, group, symmetric):
    block, top = (1, group if group > 0 else matrix.shape[1]), 2**bits - 1
    low, high = (reduced(matrix, block, each) for each in (torch.amin, torch.amax))
    if symmetric:
        high = torch.maximum(high, -low)
        low = -high
    scales = ((high - low) / top).clamp(min=1e-4).half()
    zeros = torch.full_like(low, (top + 1) / 2) if symmetric else (-low / scales).round()
    zeros = zeros.clamp(0, top)
    step, zero = (spread(each, block, matrix) for each in (scales, zeros))
    codes = ((matrix / step).round() + zero).clamp(0, top)
    return codes, scales, zeros, (codes - zero) * step


def gptq(matrix, bits=4, group=32, symmetric=False, less=1):
    codes, scales, zeros, values = unsigned(matrix, bits, group, symmetric)
    columns = torch.arange(matrix.shape[1], dtype=torch.int32)
    return values, {
        "qweight": words(codes, bits).T,
        "qzeros": words((zeros.T - less) % 2**bits, bits),
        "scales": scales.T,
        "g_idx": columns // group if group > 0 else 0 * columns,
    }


def gptq_by_shape(matrix):
    """As with `dynamic`, the modules differ."""
    return gptq(matrix, 8, 64) if len(matrix) > matrix.shape[1] else gptq(matrix, symmetric=True)


def awq(matrix, group=32):
    codes, scales, zeros, values = unsigned(matrix, 4, group, False)

    def packed(each):
        return words(each.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    return values, {"qweight": packed(codes), "qzeros": packed(zeros), "scales": scales.T}


def fp8(matrix, block=(0, 0), scale="weight_scale", **others):
    sides = tuple(n or side for n, side in zip(block, matrix.shape, strict=True))
    scales = reduced(matrix.abs(), sides, torch.amax).clamp(min=1e-4) / 448
    step = spread(scales, sides, matrix)
    codes = (matrix / step).clamp(-448, 448).to(F8)
    tensors = {"weight": codes, scale: scales if any(block) else scales.reshape(())}
    return codes.float() * step, tensors | others


def e2m1(matrix, step):
    sizes = ((matrix / step).abs()[..., None] - E2M1).abs().argmin(-1)
    codes = (sizes + 8 * (matrix < 0)).to(torch.uint8)
    return E2M1[sizes] * matrix.sign() * step, codes[:, ::2] | codes[:, 1::2] << 4


def nvfp4(matrix):
    second = matrix.abs().max() / (6 * 448)
    scales = (reduced(matrix.abs(), (1, 16), torch.amax) / (6 * second)).clamp(2**-9, 448).to(F8)
    values, codes = e2m1(matrix, spread(scales, (1, 16), matrix) * second)
    tensors = {"weight": codes, "weight_scale": scales, "weight_scale_2": second}
    return values, tensors | {"input_scale": torch.tensor(0.1)}


def mxfp4(matrix):
    powers = reduced(matrix.abs(), (1, 32), torch.amax).log2().floor() - 2
    values, codes = e2m1(matrix, spread(powers.exp2(), (1, 32), matrix))
    return values, {"blocks": codes.unflatten(1, (-1, 16)), "scales": (powers + 127).byte()}


def modelopt_by_shape(matrix):
    return nvfp4(matrix) if len(matrix) > matrix.shape[1] else fp8(matrix)


def gptq_config(**keys):
    return {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": False} | keys


def modelopt_config(algorithm, **keys):
    return {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": algorithm, **keys}}


def fp8_blocks(*block):
    config = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": block}
    return Format(config, partial(fp8, block=block, scale="weight_scale_inv"))


ONE = torch.tensor(1.0)
FP8 = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
LAYERS = {"a": {"quant_algo": "FP8"}, "b": {"quant_algo": "NVFP4", "group_size": 16}}
DYNAMIC = {r"+:.*\.(up|gate)_proj": {"bits": 8, "group_size": 64, "sym": False}, "-:.*o_proj": {}}
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 32, "iters": 200}
FORMATS = {
    "gptq": Format(gptq_config(sym=True), partial(gptq, symmetric=True)),
    "gptq-zeros-short-group": Format(
        gptq_config(group_size=64, sym=False), partial(gptq, group=64)
    ),
    "gptq-v2": Format(gptq_config(sym=False, checkpoint_format="gptq_v2"), partial(gptq, less=0)),
    "gptq-8-by-row": Format(
        {"bits": 8, "group_size": -1, "desc_act": True, "sym": False},
        partial(gptq, bits=8, group=-1),
        "quantize_config.json",
    ),
    "gptq-dynamic": Format(gptq_config(sym=True, dynamic=DYNAMIC), gptq_by_shape),
    "awq": Format({"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}, awq),
    "awq-own-file": Format({"w_bit": 4, "q_group_size": 32}, awq, "quant_config.json"),
    "auto-round": Format(AUTO_ROUND | {"packing_format": "auto_round:auto_gptq"}, gptq),
    "fp8-tensor": Format(FP8, partial(fp8, input_scale=ONE)),
    "fp8-mistral": Format(FP8, partial(fp8, scale="weight_scale_inv", activation_scale=ONE)),
    "fp8-row": Format({"quant_method": "fbgemm_fp8"}, partial(fp8, block=(1, 0))),
    "fp8-block": fp8_blocks(40, 64),
    "nvfp4": Format(modelopt_config("NVFP4", group_size=16), nvfp4, "hf_quant_config.json"),
    "modelopt-mixed": Format(
        {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": LAYERS},
        modelopt_by_shape,
    ),
}
MXFP4 = Format({"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}, mxfp4)
