from dataclasses import replace
from pathlib import Path

import pytest
import torch

from core_gpu_kernels.tuning import amd, intel, nvidia

TUNINGS = {
    "hopper": nvidia((9, 0), processors=8),
    "instinct": amd("gfx942", processors=8),
    "xe": replace(intel(processors=8), elements=512),
}
TOLERANCES = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
COMPILED = tuple(Path(__file__).with_name("compiled_cases.txt").read_text().splitlines())
"""How the names begin of some more cases that get `pytest.mark.compiled`."""


def pytest_configure(config):
    from gpu_stand_ins.interpreter import INTERPRETER  # Importing it also repairs bfloat16.

    TUNINGS["interpreter"] = INTERPRETER
    if config.getoption("--compiled"):
        TUNINGS["hopper"] = INTERPRETER


def pytest_itemcollected(item):
    if f"{item.path.name}::{item.name}".startswith(COMPILED):
        item.add_marker("compiled")


def pytest_collection_modifyitems(config, items):
    """Compiled, every case has NVIDIA's tiles, so those for other tiles would only repeat it."""
    if config.getoption("--compiled"):
        names = {item.nodeid for item in items}
        items[:] = [item for item in items if not _repeats(item, names)]


def _repeats(item, names):
    name = item.callspec.params.get("tuning") if hasattr(item, "callspec") else None
    path, bracket, case = item.nodeid.partition("[")
    return (
        name in {*TUNINGS} - {"hopper"} and path + bracket + case.replace(name, "hopper") in names
    )


@pytest.fixture
def tuning(request):
    """Parametrise it indirectly, by name. Vendors' settings make many programs of small shapes."""
    return TUNINGS[getattr(request, "param", "interpreter")]


@pytest.fixture
def random():
    """Gives matrices that are slices of wider ones, amid NaN, unless they are `dense`."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape, dtype=torch.float32, dense=False):
        values = torch.randn(shape, generator=generator).to(dtype)
        if dense or len(shape) != 2:
            return values
        return torch.nn.functional.pad(values, (3, 5), value=torch.nan)[:, 3:-5]

    return random


@pytest.fixture
def close():
    def close(actual, expected):
        assert expected.isfinite().all()
        largest = float(expected.abs().max()) if expected.numel() else 0
        tolerance = TOLERANCES[expected.dtype] * largest
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)

    return close
