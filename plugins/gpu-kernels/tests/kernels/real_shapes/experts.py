import torch

from core.plugin import (
    ClampedSwiGlu,
    Experts,
    Route,
    RoutedExperts,
    ScaleByPosition,
    ScaleColumns,
    Sigmoid,
)
from core_gpu_kernels.kernels import offered
from real_shapes import ANY, empty, ints, packed

MIXTURES = [
    # The model, its encoding, experts, chosen, width and inner width, and the rows of some steps.
    ("Qwen3-30B-A3B", None, 128, 8, 2048, 768, (1, 512, 8192)),
    ("Qwen3-30B-A3B", "nvfp4", 128, 8, 2048, 768, (1, 8192)),
    ("Mixtral", "int4 with zeros", 8, 2, 4096, 14336, (1, 8192)),
    ("gpt-oss", "mxfp4", 32, 4, 2880, 2880, (1, 8192)),
    ("DeepSeek-V3", "fp8 by block", 256, 8, 7168, 2048, (1, 8192)),
]


def launches(tuning):
    kernels = offered(tuning, False)
    for model, encoding, count, chosen, width, inner, steps in MIXTURES:
        yield f"experts of {model} in {encoding or 'bfloat16'}"
        up, down = (
            packed(encoding, count, outputs, inputs=inputs)
            if encoding
            else empty(count, outputs, inputs)
            for outputs, inputs in [(inner, width), (width, inner)]
        )
        names, stacks = [(ANY,) * count] * 3, [up, up, down]
        op = Experts(*names, chosen, True, "silu")
        if model == "gpt-oss":
            op = RoutedExperts(*names, chosen, ClampedSwiGlu(1.702, 7.0))
            stacks += [empty(count, width)] * 3
        elif model == "DeepSeek-V3":
            op = RoutedExperts(*names, chosen, "silu")
        for rows in steps:
            kernels[op.name](op, empty(rows, width), empty(rows, count), *stacks)

    yield "routers"
    grouped = Route("sigmoid", 8, True, 2.5, ANY, groups=8, chosen_groups=4, group_top=2)
    kernels["route"](grouped, empty(3, 256), empty(256, dtype=torch.float32))
    kernels["route"](Route("softmax", 4, True), empty(3, 32), None)

    yield "scales"
    kernels["sigmoid"](Sigmoid(), empty(3, 4096))
    kernels["scale_columns"](ScaleColumns(ANY), empty(3, 128), empty(128))
    kernels["scale_by_position"](ScaleByPosition(8192, 0.1, 1), empty(3, 5120), ints(3))
