import numpy as np
import torch

from core.plugin import Batch, CausalConv, GatedDelta, SsmScan, Weight
from core_gpu_kernels.kernels import offered
from core_gpu_kernels.kernels.states import prepare
from real_shapes import ANY, empty, ints

DELTA_NETS = [
    ("Qwen3-Next", torch.bfloat16, 32, 16, 128, 128),
    ("Qwen3.5 0.8B in float16", torch.float16, 16, 16, 128, 128),
    ("Qwen3.5 27B in float32", torch.float32, 48, 16, 128, 128),
]
MAMBAS = [
    ("Granite 4 small", torch.bfloat16, 128, 1, 128, 64),
    ("Nemotron-H 56B", torch.bfloat16, 256, 8, 256, 64),
]


def launches(tuning):
    kernels, starts = offered(tuning, batch_invariant=False), np.array([0, 1, 8192])
    batch = Batch(np.zeros(8192), starts, np.zeros(2), np.zeros((2, 1)), 16)
    meta = tuple(ints(*array.shape) for array in prepare(batch))

    def run(op, dtype, widths, *weights):
        inputs = empty(8192, sum(widths), dtype=dtype).split(widths, 1)
        kernels[op.name](op, *inputs, *weights, (floats(9, *op.cache.shapes[0]),), meta)

    for name, width, taps, bias in ("LFM2", 2048, 3, None), ("Granite 4", 8192, 4, floats(8192)):
        yield name
        op = CausalConv(Weight.zeros("taps", (width, taps)), silu=bias is not None)
        run(op, torch.bfloat16, [width], empty(width, taps), bias)
    for name, dtype, heads, shared, keys, values in DELTA_NETS:
        yield name
        widths = [shared * keys, shared * keys, heads * values, heads, heads]
        run(GatedDelta(heads, shared, keys, values, ANY, ANY), dtype, widths, *[floats(heads)] * 2)
    for name, dtype, heads, groups, keys, values in MAMBAS:
        yield name
        widths = [heads * values, heads, groups * keys, groups * keys]
        run(SsmScan(heads, groups, keys, values, *[ANY] * 3), dtype, widths, *[floats(heads)] * 3)


def floats(*shape):
    return empty(*shape, dtype=torch.float32)
