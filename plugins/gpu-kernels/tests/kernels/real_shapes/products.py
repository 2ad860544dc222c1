from core.plugin import (
    Linear,
)
from core_gpu_kernels.kernels import offered
from real_shapes import ANY, empty, packed

PACKED = {"int4": (1,), "int4 with zeros": (8192,), "fp8 by block": (8192,), "Q5_K": (1,)}
"""The numbers of tokens, which choose the tile, for which each encoding is compiled."""


def launches(tuning):
    kernels, x = offered(tuning, batch_invariant=True), empty(19, 4096)
    yield "products"
    kernels["linear"](Linear(ANY), x, empty(50257, 4096), empty(50257))
    yield "float32 products"
    kernels["linear"](Linear(ANY), x.float(), empty(4096, 4096).float(), None)
    yield "packed weights"
    kernels = offered(tuning, False)
    for name, counts in PACKED.items():
        for count in counts:
            kernels["quantized_linear"](Linear(ANY), empty(count, 4096), packed(name, 6144), None)
