"""The Triton kernels. Each launcher takes a `Tuning`, and none waits for the device.

A matrix may have any stride between its rows, and none between its columns. Arithmetic is in
float32 and addresses are in 64 bits. Sizes that vary by the step are never specialised on, so a
model compiles each kernel once for each tile.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from core.reference import KERNELS
from core_gpu_kernels.kernels.activations import activation
from core_gpu_kernels.kernels.axial_rope import axial_rope
from core_gpu_kernels.kernels.convolution import causal_conv
from core_gpu_kernels.kernels.experts import experts
from core_gpu_kernels.kernels.functions import ACTIVATIONS
from core_gpu_kernels.kernels.lora import lora
from core_gpu_kernels.kernels.norms import add_norm, norm
from core_gpu_kernels.kernels.products import linear
from core_gpu_kernels.kernels.rope import rope
from core_gpu_kernels.kernels.routing import route
from core_gpu_kernels.kernels.scales import scale
from core_gpu_kernels.kernels.scan import gated_delta, ssm_scan
from core_gpu_kernels.kernels.states import with_states
from core_gpu_kernels.tuning import Tuning

NORMS = ("rms_norm", "offset_rms_norm", "layer_norm")
MIXTURES = ("experts", "routed_experts", "quantized_experts", "quantized_routed_experts")


def offered(tuning: Tuning, batch_invariant: bool) -> dict[str, Callable[..., Any]]:
    """The `kernels` of a `TorchWorker`. Floats take the vendor's matmul, unless batch-invariant."""
    kernels: dict[str, Callable[..., Any]] = {
        **dict.fromkeys((*NORMS, "head_rms_norm"), partial(norm, tuning)),
        **{f"add_{name}": partial(add_norm, tuning) for name in NORMS},
        **{f"gated_{name}": partial(activation, tuning) for name in ACTIVATIONS},
        **dict.fromkeys(("rope", "scaled_rope"), partial(rope, tuning)),
        "axial_rope": partial(axial_rope, tuning),
        "merged_linear": KERNELS["linear"],
        "quantized_linear": partial(linear, tuning, batch_invariant),
        **dict.fromkeys(MIXTURES, partial(experts, tuning, batch_invariant)),
        "causal_conv": with_states(causal_conv, tuning),
        "gated_delta": with_states(gated_delta, tuning, batch_invariant),
        "ssm_scan": with_states(ssm_scan, tuning, batch_invariant),
        "lora": partial(lora, tuning),
        "route": partial(route, tuning),
        **dict.fromkeys(("sigmoid", "scale_columns", "scale_by_position"), partial(scale, tuning)),
    }
    if batch_invariant:
        kernels |= dict.fromkeys(("linear", "merged_linear"), kernels["quantized_linear"])
        kernels |= dict.fromkeys(ACTIVATIONS, partial(activation, tuning))
    return kernels
