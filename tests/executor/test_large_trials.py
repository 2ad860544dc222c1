"""A kernel's largest trials are made and judged on the device."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

from core.reference import kernel_trials
from core.reference.kernel_trials import POOL, find_fault, random_values

SETTINGS = SimpleNamespace(dtype="bfloat16")


def test_no_two_rows_of_a_large_input_are_alike():
    values = random_values(np.random.default_rng(0), (300, 4096), SETTINGS, "cpu")
    assert values.numel() > 4 * POOL and values.is_contiguous()
    assert len(values.float().unique(dim=0)) == 300


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("expected", "found", "reason"),
    [
        (1, 1, None),
        (1, 9, "is off by 8 "),
        (1, math.nan, "is off by nan "),
        (1, -math.inf, "is off by inf "),
        (math.nan, 1, None),
        (math.inf, 1, None),
    ],
)
def test_one_value_in_the_last_slab_decides_after_one_wait(expected, found, reason, monkeypatch):
    from core.testing.simulated import SimulatedDevice

    monkeypatch.setattr(kernel_trials, "SLAB", 64)
    monkeypatch.setattr(kernel_trials, "POOL", 31)
    device = SimulatedDevice()
    with device.scope():
        wanted = random_values(np.random.default_rng(0), (9, 20), SETTINGS, device.name)
        result = wanted.clone()
        wanted[-1, -1], result[-1, -1], before = expected, found, device.syncs
        fault = find_fault(lambda: result, wanted, SETTINGS, "")
    assert (fault and fault.reason) == reason
    assert device.syncs == before + 1
