import torch

from core.plugin import (
    Activation,
    AxialRope,
    LayerNorm,
    RmsNorm,
)
from core_gpu_kernels.kernels import offered
from real_shapes import ANY, empty


def launches(tuning):
    yield "rows"
    kernels, x = offered(tuning, batch_invariant=True), empty(19, 4096)
    kernels["add_rms_norm"](RmsNorm(ANY, 1e-5), x, x, empty(4096))
    kernels["add_layer_norm"](
        LayerNorm(ANY, ANY, 1e-5), *[empty(19, 12288)] * 2, *[empty(12288)] * 2
    )
    kernels["head_rms_norm"](RmsNorm(ANY, 1e-5, per_head=True), x, empty(128))
    for kind in "silu", "gelu", "gelu_tanh":
        kernels[f"gated_{kind}"](Activation(kind), *empty(19, 2 * 14336).chunk(2, 1))
    kernels["relu"](Activation("relu"), x)
    coordinates, frequencies = empty(19, 3, dtype=torch.float32), empty(192, dtype=torch.float32)
    kernels["axial_rope"](AxialRope(128, 3, ANY), x, coordinates, frequencies)
