from core.plugin import (
    ClampedSwiGlu,
    Experts,
    RoutedExperts,
)
from core_gpu_kernels.kernels import offered
from real_shapes import ANY, empty, packed


def launches(tuning):
    yield "experts"
    op = Experts(*[(ANY,) * 128] * 3, 8, True, "silu")
    weights = empty(128, 768, 2048), empty(128, 768, 2048), empty(128, 2048, 768)
    for rows in 1, 512, 8192:
        offered(tuning, False)["experts"](op, empty(rows, 2048), empty(rows, 128), *weights)
    kernels = offered(tuning, False)
    yield "packed experts"
    op = RoutedExperts(*[(ANY,) * 32] * 3, 4, ClampedSwiGlu(1.702, 7.0))
    stacks = [packed("mxfp4", 32, 2880, inputs=2880)] * 3 + [empty(32, 2880)] * 3
    for rows in 1, 8192:
        kernels["quantized_routed_experts"](op, empty(rows, 2880), empty(rows, 32), *stacks)
