import torch

from core.plugin import Lora
from core_gpu_kernels.kernels import offered
from real_shapes import ANY, empty

CASES = [
    (torch.bfloat16, 1, 8, 4096, 1024, 1),
    (torch.bfloat16, 8, 64, 14336, 4096, 32),
    (torch.bfloat16, 32, 256, 4096, 14336, 8192),
    (torch.float32, 4, 16, 4096, 4096, 1),
]


def launches(tuning):
    for dtype, slots, rank, inputs, outputs, rows in CASES:
        yield f"{slots} adapters of rank {rank} in {dtype}"
        shapes = (rows, outputs), (rows, inputs), (rows, 1)
        shapes += (slots, rank, inputs), (slots, outputs, rank)
        op = Lora((ANY,) * slots, (ANY,) * slots)
        offered(tuning, False)["lora"](op, *(empty(*shape, dtype=dtype) for shape in shapes))
