import importlib
import os
from pathlib import Path

import pytest

NATIVE_ENTRY = "[torch_dynamo_backends]\nneuron = torch_neuronx.backend:neuron_backend\n"


@pytest.fixture
def make_instance(tmp_path):
    """Writes the driver's files to `tmp_path`, and what pip would to its `packages`."""

    def make(chip, count, modules=(), native=False):
        for index in range(count):
            (tmp_path / f"neuron{index}").touch()
            folder = tmp_path / f"sys/neuron{index}/info/architecture"
            folder.mkdir(parents=True)
            (folder / "device_name").write_text(chip + "\n")
        for module in modules:
            (tmp_path / "packages" / module).mkdir(parents=True)
        if native or modules:  # Both products are called torch-neuronx.
            (record := tmp_path / "packages/torch_neuronx-2.dist-info").mkdir(parents=True)
            (record / "METADATA").write_text("Name: torch-neuronx\nVersion: 2\n")
            (record / "entry_points.txt").write_text(NATIVE_ENTRY * native)
        importlib.invalidate_caches()

    return make


@pytest.fixture
def trn2(make_instance, tmp_path):
    """The environment of a process on a host with one Trainium2, and the native stand-in."""
    make_instance("Trainium2", 1, native=True)
    path = [Path(__file__).with_name("standin"), tmp_path / "packages", os.getenv("PYTHONPATH")]
    inherited = {k: v for k, v in os.environ.items() if "NEURON" not in k and "PJRT" not in k}
    return inherited | {
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, path))),
        "STANDIN_ROOT": str(tmp_path),
        "OMP_NUM_THREADS": "1",
        "TQDM_DISABLE": "1",
    }
