"""Norms, activations, products and experts give what the reference ops give."""

import numpy as np
import pytest
import torch

from core.plugin import (
    Activation,
    AxialRope,
    ClampedSwiGlu,
    Experts,
    LayerNorm,
    Linear,
    RmsNorm,
    Route,
    RoutedExperts,
    ScaleByPosition,
    ScaleColumns,
    Sigmoid,
    Weight,
)
from core.reference import KERNELS, pack
from core.testing import ENCODINGS, random_quantized
from core_gpu_kernels.kernels import offered

pytestmark = pytest.mark.slow

ANY = Weight.from_array("any", np.zeros(1))
ACTIVATIONS = ["silu", "gelu", "gelu_tanh", "relu"]
NORMS = [RmsNorm(ANY, 1e-5), RmsNorm(ANY, 0.1, offset=1.0), LayerNorm(ANY, ANY, 1e-5)]

tunings = pytest.mark.parametrize("tuning", ["interpreter", "hopper"], indirect=True)
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)


@tunings
@dtypes
@pytest.mark.parametrize("op", NORMS, ids=lambda op: op.name)
def test_norms(tuning, dtype, op, random, close):
    kernels = offered(tuning, batch_invariant=False)
    for rows, width in (0, 8), (1, 1), (19, 100), (2, 2100):
        a, b = random(rows, width, dtype=dtype), random(rows, width, dtype=dtype) * 300 + 50
        weights = [random(width, dtype=dtype) for _ in range(1 + isinstance(op, LayerNorm))]
        close(kernels[op.name](op, a, *weights), KERNELS[op.name](op, a, *weights))
        total, normal = kernels[f"add_{op.name}"](op, a, b, *weights)
        assert torch.equal(total, a + b)
        close(normal, KERNELS[op.name](op, a + b, *weights))


@tunings
@dtypes
def test_axial_rope(tuning, dtype, random, close):
    kernel = offered(tuning, False)["axial_rope"]
    for heads, size, pairs, axes in (1, 2, 1, 1), (7, 24, 12, 2), (20, 80, 10, 3):
        op, x = AxialRope(size, axes, ANY), random(11, heads * size, dtype=dtype)
        coordinates, frequencies = (random(11, axes) * 9).round(), random(axes * pairs).contiguous()
        coordinates[3] = 0
        found = kernel(op, x, coordinates, frequencies)
        close(found, KERNELS[op.name](op, x, coordinates, frequencies))
        assert torch.equal(found[3], x[3])


@tunings
def test_norms_of_each_head(tuning, random, close):
    op, x, weight = RmsNorm(ANY, 1e-6, 1.0, per_head=True), random(11, 7 * 24), random(24)
    close(offered(tuning, False)[op.name](op, x, weight), KERNELS[op.name](op, x, weight))


@tunings
@dtypes
@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_activations(tuning, dtype, kind, random, close):
    op, kernels = Activation(kind), offered(tuning, batch_invariant=True)
    for rows, width in (0, 8), (19, 100), (2, 2100):
        gate, up = random(rows, width, dtype=dtype), random(rows, width, dtype=dtype)
        close(kernels[kind](op, gate), KERNELS[kind](op, gate))
        close(kernels[f"gated_{kind}"](op, gate, up), KERNELS[kind](op, gate) * up)
    extremes = torch.tensor([[-6e4, -200, -0.0, 200, 6e4]], dtype=dtype)
    torch.testing.assert_close(kernels[kind](op, extremes), KERNELS[kind](op, extremes))


@tunings
@dtypes
def test_matmuls(tuning, dtype, random, close):
    op, linear = Linear(ANY), offered(tuning, batch_invariant=True)["linear"]
    for rows, inputs, outputs in (0, 8, 8), (1, 1, 1), (19, 100, 130), (600, 20, 70):
        x, weight = (
            random(rows, inputs, dtype=dtype),
            random(outputs, inputs, dtype=dtype, dense=True),
        )
        for bias in None, random(outputs, dtype=dtype):
            # On AMX, torch's own product lets the NaN beyond the end of a row into its sums.
            expected = KERNELS["linear"](op, x.contiguous(), weight, bias)
            close(linear(op, x, weight, bias), expected)


@tunings
@dtypes
def test_scales(tuning, dtype, random, close):
    x, positions = random(19, 300, dtype=dtype) * 5, 3 * torch.arange(19, dtype=torch.int32)
    for op, *rest in (
        (Sigmoid(),),
        (ScaleColumns(ANY), random(300)),
        (ScaleByPosition(4, 0.3, offset=1), positions),
    ):
        close(offered(tuning, False)[op.name](op, x, *rest), KERNELS[op.name](op, x, *rest))


@tunings
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("count", "op"),
    [
        (1, Route("sigmoid", 1, False)),
        (60, Route("softmax", 4, False)),
        (32, Route("softmax", 4, True, 2.5, ANY, groups=4, chosen_groups=4)),
        (160, Route("softmax", 6, False, 16, groups=8, chosen_groups=3)),
        (256, Route("sigmoid", 8, True, 2.5, ANY, groups=8, chosen_groups=4, group_top=2)),
        (15, Route("sigmoid", 6, True, 1, ANY, groups=5, chosen_groups=2, group_top=2)),
    ],
    ids=lambda each: getattr(each, "scoring", each),
)
def test_route(tuning, count, op, random, close):
    logits = random(9, count, dtype=torch.bfloat16).round_()  # Ties go to the first.
    logits[1], logits[2], logits[3] = torch.nan, 0, logits[3] * 200
    bias = op.bias and (random(count) - 1).round() / 4
    actual, expected = (
        kernels["route"](op, logits, bias) for kernels in (offered(tuning, False), KERNELS)
    )
    assert torch.equal(actual != 0, expected != 0)
    assert torch.equal(actual.isnan(), expected.isnan())
    close(actual.nan_to_num(), expected.nan_to_num())


def mixture(random, count, chosen, normalise=True, kind="silu", dtype=torch.float32):
    op = Experts(*[(ANY,) * count] * 3, chosen, normalise, kind)
    shapes = (70, 24), (70, 24), (24, 70)
    return op, [random(count, *shape, dtype=dtype) / 4 for shape in shapes]


@tunings
@pytest.mark.parametrize(
    ("rows", "count", "chosen", "normalise", "kind", "dtype"),
    [
        (0, 4, 2, True, "silu", torch.float32),
        (1, 60, 4, False, "silu", torch.float32),
        (5, 1, 1, True, "relu", torch.float32),
        (16, 5, 2, True, "gelu", torch.bfloat16),
        (3, 300, 3, True, "silu", torch.float16),
        (19, 5, 2, True, "gelu_tanh", torch.float16),
        (130, 2, 2, False, "silu", torch.bfloat16),
    ],
)
def test_experts(tuning, rows, count, chosen, normalise, kind, dtype, random, close):
    op, weights = mixture(random, count, chosen, normalise, kind, dtype)
    x, scores = random(rows, 24, dtype=dtype), random(rows, count, dtype=dtype)
    scores.round_()  # Ties go to the first.
    actual = offered(tuning, False)["experts"](op, x, scores, *weights)
    close(actual, KERNELS["experts"](op, x, scores, *weights))


@tunings
@pytest.mark.parametrize(
    ("activation", "gated", "weighs_input"),
    [(ClampedSwiGlu(1.7, 0.8), True, False), ("relu2", False, False), ("silu", True, True)],
    ids=str,
)
@pytest.mark.parametrize("rows", [1, 6, 19])
def test_routed_experts(tuning, rows, activation, gated, weighs_input, random, close):
    _, weights = mixture(random, count=5, chosen=3)
    stacks = [*weights, *(random(5, n, dense=True) for n in (70, 70, 24))]
    if not gated:
        stacks[0] = stacks[3] = None
    names = [None if stack is None else (ANY,) * 5 for stack in stacks]
    op = RoutedExperts(*names[:3], 3, activation, *names[3:], weighs_input)
    x, routing = random(rows, 24), random(rows, 5)
    routing *= routing.abs() >= routing.abs().sort().values[:, 2:3]
    routing[0], routing[:, 4] = 0, 0  # Rows may choose fewer, and what none chose is never read.
    expected = KERNELS[op.name](op, x, routing, *stacks)
    stacks[2][4] = torch.nan
    close(offered(tuning, False)[op.name](op, x, routing, *stacks), expected)


@pytest.mark.parametrize("tuning", ["hopper"], indirect=True)
def test_an_expert_with_more_tiles_than_a_band(tuning, random, close):
    """As when the padding of a step all takes one way."""
    op, weights = mixture(random, count=20, chosen=1, dtype=torch.float16)
    x, scores = random(170, 24, dtype=torch.float16), random(170, 20)
    scores[:, 2:18], scores[10:, 7] = -9, 9
    actual = offered(tuning, False)["experts"](op, x, scores, *weights)
    close(actual, KERNELS["experts"](op, x, scores, *weights))


@pytest.mark.parametrize("name", ["int4", "int4 with zeros", "mxfp4", "nvfp4", "fp8 by block"])
def test_packed_routed_experts(tuning, name, random, close):
    stacks = [
        [random_quantized(f"{part}{i}", ENCODINGS[name], *shape, 0.1) for i in range(3)]
        for part, shape in {"gate": (128, 256), "up": (128, 256), "down": (256, 128)}.items()
    ]
    floats = [torch.from_numpy(np.stack([w.read() for w in each])).bfloat16() for each in stacks]
    packed = [pack(each, stack=True) for each in stacks]
    op = RoutedExperts(*[(ANY,) * 3] * 3, 2, "silu")
    for rows in 2, 40:
        x, logits = random(rows, 256, dtype=torch.bfloat16), random(rows, 3, dtype=torch.bfloat16)
        routing = KERNELS["route"](Route("softmax", 2, True), logits, None)
        actual = offered(tuning, False)["quantized_routed_experts"](op, x, routing, *packed)
        close(actual, KERNELS[op.name](op, x, routing, *floats, None, None, None))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("rows", [9, 19])
def test_nan_in_an_expert_or_a_row_does_not_reach_other_rows(tuning, rows, random, close):
    op, weights = mixture(random, count=5, chosen=2)
    x, scores = random(rows, 24), random(rows, 5)
    scores[:, 3] = -50
    expected = KERNELS["experts"](op, x, scores, *weights)
    for weight in weights:
        weight[3] = torch.nan
    x[0] = scores[0] = torch.nan
    actual = offered(tuning, False)["experts"](op, x, scores, *weights)
    close(actual[1:], expected[1:])
    assert actual[0].isnan().all()


@pytest.mark.parametrize("tuning", ["hopper"], indirect=True)
def test_a_row_has_the_same_bits_in_any_batch(tuning, random):
    kernels, (op, weights) = offered(tuning, True), mixture(random, count=3, chosen=2)
    x, scores, weight = random(40, 24), random(40, 3), random(50, 24, dense=True)
    for run in (
        lambda rows: kernels["experts"](op, x[rows], scores[rows], *weights),
        lambda rows: kernels["linear"](Linear(ANY), x[rows], weight, None),
        lambda rows: kernels["rms_norm"](NORMS[0], x[rows], weight[0]),
    ):
        assert torch.equal(run(slice(None))[37:38], run(slice(37, 38)))
