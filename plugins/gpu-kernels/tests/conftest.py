import contextlib
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE))  # For gpu_stand_ins and ptx_emulator.
os.environ["TRITON_INTERPRET"] = "1"  # Read when Triton is imported.
GPU = pytest.StashKey()


def pytest_addoption(parser):
    help = "compile the GPU kernels and run their PTX on an emulator, instead of interpreting them"
    parser.addoption("--compiled", action="store_true", help=help)
    parser.addoption("--sm", type=int, default=90, help="the compute capability for --compiled")


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    config.addinivalue_line("markers", "compiled: CI also runs this case with `--compiled`")
    if config.getoption("--compiled"):
        os.environ["TRITON_INTERPRET"] = "0"
        from ptx_emulator import Gpu

        from core_gpu_kernels.tuning import nvidia

        config.stash[GPU] = gpu = Gpu(config.getoption("--sm"))
        gpu.install()
        # That module would turn Triton to interpreting. Whoever asks for its tiles gets the GPU's.
        tuning = nvidia(divmod(gpu.capability, 10), processors=8)
        sys.modules["gpu_stand_ins.interpreter"] = SimpleNamespace(INTERPRETER=tuning)


def pytest_ignore_collect(collection_path, config):
    return True if collection_path == HERE / "compiled" and GPU not in config.stash else None


def pytest_terminal_summary(terminalreporter, config):
    if gpu := config.stash.get(GPU, None):
        terminalreporter.line(f"ran as compiled code: {' '.join(sorted(+gpu.launches))}")


@pytest.fixture
def gpu(pytestconfig):
    """The emulator, for the tests in compiled/."""
    return pytestconfig.stash[GPU]


@pytest.fixture(scope="session")
def installed(tmp_path_factory, pytestconfig):
    """A context in which this process, and any that it starts, has a vendor's GPUs."""
    launches = tmp_path_factory.mktemp("launches")

    @contextlib.contextmanager
    def installed(name, **options):
        import torch
        from gpu_stand_ins.launches import compiled_launcher
        from gpu_stand_ins.machines import machine, write_entry_point

        folder, threads = tmp_path_factory.mktemp(name), torch.get_num_threads()
        write_entry_point(name, folder)
        with machine(name, **options) as device, pytest.MonkeyPatch.context() as patch:
            patch.setenv("GPU_STAND_IN_LAUNCHES", str(launches))
            if gpu := pytestconfig.stash.get(GPU, None):
                patch.setattr("triton.JITFunction.run", compiled_launcher(device, gpu))
            patch.syspath_prepend(folder)
            patch.setenv("PYTHONPATH", f"{folder}{os.pathsep}{HERE}", prepend=os.pathsep)
            for variable in "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS":
                patch.setenv(variable, "1")
            torch.set_num_threads(1)  # On tensors this small, threads only wait for each other.
            try:
                yield device
            finally:
                torch.set_num_threads(threads)

    yield installed
    shutil.rmtree(launches)
