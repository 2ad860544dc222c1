"""Convolutions and scans on each instruction set, against the reference."""

from dataclasses import replace

import numpy as np
import pytest

import core.models as f
from core.plugin import GatedDelta, SsmScan, Weight
from core.testing import Chunk, Harness, table

pytestmark = pytest.mark.usefixtures("isa")


@pytest.fixture
def delta_layer(weight):
    """Qwen3.5's, with all that the plugin fuses: its convolutions are not neighbours at first."""

    def layer(x, heads=4, key_heads=2, key_size=19, value_size=37):
        def project(width):
            return f.linear(x, weight(width, x.width))

        q, k, v = (
            f.causal_conv(project(n), weight(n, 4), silu=True)
            for n in (key_heads * key_size, key_heads * key_size, heads * value_size)
        )
        op = GatedDelta(heads, key_heads, key_size, value_size, weight(heads), weight(heads))
        h = f.gated_delta(q, k, v, project(heads), project(heads), op)
        h = f.rms_norm(h, weight(value_size), 1e-3, per_head=True)
        return f.linear(h * f.activate(project(h.width), "silu"), weight(x.width, h.width))

    return layer


@pytest.fixture
def mamba_layer(weight):
    """The step's projection comes between the convolutions' ones, which are of two kinds."""

    def layer(x):
        h, dt, b, c = (f.linear(x, weight(n, x.width)) for n in (6 * 11, 6, 2 * 7, 2 * 7))
        h, b, c = (
            f.causal_conv(y, weight(y.width, taps), bias, silu=True)
            for y, taps, bias in ((h, 4, weight(66)), (b, 2, None), (c, 4, None))
        )
        return f.ssm_scan(h, dt, b, c, SsmScan(6, 2, 7, 11, weight(6), weight(6), weight(6)))

    return layer


@pytest.mark.parametrize(("width", "taps", "silu"), [(1, 2, False), (37, 4, True), (531, 7, False)])
def test_causal_conv(matches_reference, mixed_steps, inputs, weight, width, taps, silu):
    bias = weight(width) if taps > 2 else None
    output = f.causal_conv(inputs(width), weight(width, taps), bias, silu=silu)
    matches_reference(output, "float32", mixed_steps)


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (6, 2, 21, 35), (2, 2, 32, 64)], ids=str)
def test_gated_delta(matches_reference, mixed_steps, inputs, weight, shape):
    heads, key_heads, key_size, value_size = shape
    widths = *[key_heads * key_size] * 2, heads * value_size, heads, heads
    op = GatedDelta(*shape, weight(heads), weight(heads))
    matches_reference(f.gated_delta(*map(inputs, widths), op), "float32", mixed_steps)


@pytest.mark.parametrize(
    ("shape", "limit"), [((6, 3, 5, 33), (0.0, np.inf)), ((2, 1, 17, 3), (0.3, 0.9))], ids=str
)
def test_ssm_scan(matches_reference, mixed_steps, inputs, weight, shape, limit):
    heads, groups, state_size, head_size = shape
    widths = heads * head_size, heads, *[groups * state_size] * 2
    op = SsmScan(*shape, weight(heads), weight(heads), weight(heads), limit)
    matches_reference(f.ssm_scan(*map(inputs, widths), op), "float32", mixed_steps)


def test_gates_saturate_and_a_zero_key_is_harmless(matches_reference, inputs, weight, rng):
    a, b = (table(rng.choice([-200, -30, 0, 30, 200], (29, 2))) for _ in "ab")
    k = table(rng.normal(size=(29, 5)) * rng.integers(2, size=(29, 1)))
    op = GatedDelta(2, 1, 5, 3, weight(2), weight(2))
    matches_reference(f.gated_delta(inputs(5), k, inputs(6), a, b, op), "float32")


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.wide)])
def test_whole_layers(matches_reference, mixed_steps, inputs, delta_layer, mamba_layer, dtype):
    matches_reference(delta_layer(inputs(23)), dtype, mixed_steps)
    matches_reference(mamba_layer(inputs(23)), dtype, mixed_steps)


@pytest.mark.bitwise
def test_the_same_bits_for_any_chunks_and_slots(
    has_the_same_bits, inputs, delta_layer, mamba_layer
):
    has_the_same_bits(mamba_layer(delta_layer(inputs(23, poisoned=True))), dtype="bfloat16")


def test_a_step_can_run_again_and_two_sequences_can_read_one_slot(new_worker, inputs, delta_layer):
    harness = Harness(new_worker(), delta_layer(inputs(9)), dtype="float32")
    harness.values([Chunk([1, 2, 3], [1])])
    first, second = (Chunk([4, 5], [1], 3, (1, write)) for write in (2, 3))
    expected = harness.values([first])
    np.testing.assert_array_equal(harness.values([first, second]), np.tile(expected, (2, 1)))


def test_a_warm_up_without_slots_touches_only_the_spare(new_worker):
    output = f.causal_conv(table(np.arange(4)[:, None]), Weight.from_array("w", np.ones((1, 2))))
    harness = Harness(new_worker(), output, dtype="float32")
    harness.values([Chunk([1], [1])])
    plan = harness.plan([Chunk([3], [0])])
    harness.run(replace(plan, batch=replace(plan.batch, state_slots=None)))
    assert harness.values([Chunk([2], [1], 1), Chunk([2], [0], 1)]).tolist() == [[3], [5]]
