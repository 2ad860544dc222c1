"""Routers, routed experts and the small ops around them, on each instruction set."""

from dataclasses import replace

import numpy as np
import pytest

import core.models as f
from core.plugin import ClampedSwiGlu, Route, RoutedExperts
from core.testing import Chunk, Harness, table

pytestmark = pytest.mark.usefixtures("isa")

# Each is (gated, activation, the matrices with a bias, weighs_input).
VARIANTS = {
    "plain": (True, "silu", "", False),
    "clamped": (True, ClampedSwiGlu(1.7, 0.8), "gate up down", False),
    "no gate": (False, "relu2", "up", False),
    "weighs input": (True, "silu", "up down", True),
}


@pytest.fixture
def experts(weight):
    def experts(x, routing, chosen, variant="plain", inner=37):
        gated, activation, biased, weighs_input = VARIANTS[variant]
        shapes = {"gate": (inner, x.width), "up": (inner, x.width), "down": (x.width, inner)}

        def each(*shape):
            return tuple(weight(*shape) for _ in range(routing.width))

        fields = {name: each(*shape) for name, shape in shapes.items()}
        fields |= {f"{name}_bias": each(shapes[name][0]) for name in biased.split()}
        fields |= {} if gated else {"gate": None}
        op = RoutedExperts(
            **fields, chosen=chosen, activation=activation, weighs_input=weighs_input
        )
        return f.experts(x, routing, op)

    return experts


@pytest.mark.parametrize(
    ("count", "op", "biased"),
    [
        (1, Route("sigmoid", 1, False), False),
        (7, Route("softmax", 3, True), False),
        (35, Route("softmax", 4, False, 2.5, None, 5, 2, 1), False),
        (24, Route("sigmoid", 5, True, 1.5, None, 4, 2, 2), True),
    ],
)
def test_route(matches_reference, rng, weight, count, op, biased):
    logits = table(rng.normal(size=(29, count)).round(1))  # With ties.
    op = replace(op, bias=weight(count) if biased else None)
    matches_reference(f.route(logits, op), "float32")


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(
    ("dtype", "quantization"),
    [
        ("float32", None),
        pytest.param("bfloat16", None, marks=pytest.mark.wide),
        pytest.param("float32", "int8", marks=pytest.mark.wide),
    ],
)
def test_routed_experts(matches_reference, rng, inputs, experts, variant, dtype, quantization):
    """Weights have either sign, and a row chooses from none to three experts. Row 0 has none."""
    counts = np.arange(29)[:, None] % 4
    weights = rng.permuted(rng.normal(size=(29, 5)) * (np.arange(5) < counts), axis=1)
    x = inputs(67)
    steps = [[Chunk(range(rows), [1, 2])] for rows in (1, 2, 29)]
    output = x + experts(x, table(weights), 3, variant)
    matches_reference(output, dtype, steps, quantization=quantization)


@pytest.mark.bitwise
@pytest.mark.parametrize("quantization", [None, pytest.param("int4", marks=pytest.mark.wide)])
def test_the_same_bits_with_a_shared_expert(
    has_the_same_bits, inputs, weight, experts, quantization
):
    x = inputs(32, poisoned=True)
    routing = f.route(f.linear(x, weight(6, 32)), Route("sigmoid", 2, True, 2.0, None, 3, 2, 2))
    shared = experts(x, f.sigmoid(f.linear(x, weight(1, 32))), 1, "weighs input", inner=32)
    output = experts(x, routing, 2, "clamped") + shared
    has_the_same_bits(output, dtype="bfloat16", quantization=quantization)


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_a_nan_logit_spoils_only_its_row(new_worker, rng, inputs, experts, scoring):
    logits = rng.normal(size=(29, 6))
    logits[0], logits[1, 5], logits[2, 1:] = np.nan, np.nan, -np.inf
    routing = f.route(table(logits), Route(scoring, 2, False, 1.0, None, 3, 1, 2))
    harness = Harness(new_worker(), experts(inputs(9), routing, 2), dtype="float32")
    values = harness.values([Chunk(range(29), [1])])
    assert np.isnan(values[:2]).all() and np.isfinite(values[2:]).all()


def test_sigmoids_and_scales(matches_reference, rng, inputs, weight):
    """A layer norm would see it if a sigmoid left halves in a row's padding."""
    x = f.sigmoid(table(rng.normal(size=(29, 21)) * np.logspace(-2, 4, 21)))
    x = f.layer_norm(x, weight(21), weight(21), 1e-5) * f.sigmoid(inputs(21))
    output = f.scale_by_position(f.scale_columns(x, weight(21)), 7, 0.3, offset=1)
    matches_reference(output, "float32", [[Chunk(range(29), [1, 2]), Chunk([3], range(3, 9), 90)]])
