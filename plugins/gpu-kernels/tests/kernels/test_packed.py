"""Matmuls of packed weights give what the same weights do as floats."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from core.plugin import Experts, Linear, Weight
from core.reference import KERNELS, pack
from core.testing import ENCODINGS, random_quantized
from core_gpu_kernels.kernels import offered

pytestmark = pytest.mark.slow

ANY = Weight.from_array("any", np.zeros(1))


def floats(weights, dtype):
    return torch.from_numpy(np.stack([weight.read() for weight in weights])).to(dtype)


@pytest.mark.parametrize("name", ENCODINGS)
def test_each_weight_has_its_exact_value(name, tuning):
    """Three groups of 256 leave half a row inside a group, and 37 columns inside a byte."""
    given = ENCODINGS[name]
    cases = [(given, 768 if given.has_factors else 3 * max(given.group, 16))]
    cases += [(replace(given, group=0), 37)] * (not given.kind.startswith("gguf"))
    for encoding, inputs in cases:
        weight = random_quantized("w", encoding, 21, inputs, 1)
        linear = offered(tuning, False)["quantized_linear"]
        found = linear(Linear(ANY), torch.eye(inputs), pack([weight]), None)
        assert torch.equal(found.T, floats([weight], torch.float32)[0])


@pytest.mark.parametrize("tuning", ["hopper"], indirect=True)
@pytest.mark.parametrize(
    ("name", "rows", "dtype"),
    [
        ("int4", 1, torch.float16),
        ("int4 with zeros", 130, torch.bfloat16),
        ("fp8 by block", 19, torch.bfloat16),
        ("nvfp4", 3, torch.float16),
        ("Q5_K", 2, torch.bfloat16),
    ],
)
def test_in_a_vendors_tiles(name, rows, dtype, tuning, random, close):
    weight = random_quantized("w", ENCODINGS[name], 70, 256, 0.1)
    x, bias = random(rows, 256, dtype=dtype), random(70, dtype=dtype)
    expected = KERNELS["linear"](None, x.contiguous(), floats([weight], dtype)[0], bias)
    linear = offered(tuning, False)["quantized_linear"]
    close(linear(Linear(ANY), x, pack([weight]), bias), expected)


def test_experts_whose_matrices_differ_in_their_encodings(tuning, random, close):
    shapes = {"int4 with zeros": (64, 96), "fp8 by row": (64, 96), "mxfp4": (96, 64)}
    stacks = [
        [random_quantized(f"{name}{i}", ENCODINGS[name], *shape, 0.1) for i in range(3)]
        for name, shape in shapes.items()
    ]
    op, x, scores = Experts(*[(ANY,) * 3] * 3, 2, True, "silu"), random(9, 96), random(9, 3)
    expected = KERNELS["experts"](op, x, scores, *(floats(each, x.dtype) for each in stacks))
    experts = offered(tuning, False)["quantized_experts"]
    close(experts(op, x, scores, *(pack(each, stack=True) for each in stacks)), expected)
