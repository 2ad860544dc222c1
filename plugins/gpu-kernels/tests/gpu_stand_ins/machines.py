"""A machine with two GPUs of one vendor."""

import contextlib
import fnmatch
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

from gpu_stand_ins.interpreter import INTERPRETER  # This import must come before Triton.

# isort: split
import torch
from triton.runtime.interpreter import InterpretedFunction

from core.testing.simulated import SimulatedDevice
from core_gpu_kernels import detection, tuning
from gpu_stand_ins.collectives import collectives
from gpu_stand_ins.launches import launcher
from gpu_stand_ins.runtime import Graph, Profile, Runtime, held_to


class Vendor(NamedTuple):
    build: str
    device_file: str
    module: str
    graph: str
    backend: str
    tuning: str
    properties: dict


VENDORS = {
    "cuda": Vendor(
        *("CUDA", "/dev/nvidiactl", "cuda", "CUDAGraph", "nccl", "nvidia"),
        {"major": 9, "minor": 0, "multi_processor_count": 132, "is_integrated": 0},
    ),
    "rocm": Vendor(
        *("ROCm", "/dev/kfd", "cuda", "CUDAGraph", "nccl", "amd"),
        {"gcnArchName": "gfx942:sramecc+:xnack-", "multi_processor_count": 304, "is_integrated": 0},
    ),
    "xpu": Vendor(
        *("XPU", "/dev/dri/renderD128", "xpu", "XPUGraph", "xccl", "intel"),
        {"driver_version": "1.6", "gpu_subslice_count": 64, "has_bfloat16_conversions": True},
    ),
}
ENTRY_POINT = """
from core_plugin_{name} import core_backend
from gpu_stand_ins import machines

if not machines.current:
    machines.for_good.enter_context(machines.machine({name!r}))
"""

current = []
for_good = contextlib.ExitStack()


@contextlib.contextmanager
def machine(name, memory=16 << 30):
    """Gives the simulated device. Inside, this process has the vendor's torch and driver."""
    vendor = VENDORS[name]
    device, api = SimulatedDevice(vendor.module, memory=memory), getattr(torch, vendor.module)
    properties = SimpleNamespace(name="a simulated GPU", total_memory=memory, **vendor.properties)
    runtime = Runtime(device, properties, count=2)
    functions = [each for each in vars(Runtime) if not each.startswith("_")]
    settings = getattr(tuning, vendor.tuning)
    files = SimpleNamespace(glob=lambda pattern: fnmatch.filter([vendor.device_file], pattern))
    patches = {
        api: {each: held_to(getattr(api, each), getattr(runtime, each)) for each in functions}
        | {vendor.graph: Graph},
        torch.distributed: collectives(device, vendor.backend, vendor.backend == "nccl"),
        torch.profiler: {"profile": held_to(torch.profiler.profile, Profile)},
        InterpretedFunction: {"run": profiled(launcher(device))},
        detection: {"torch_build": lambda: vendor.build, "glob": files},
        # The kernels' own tests run each vendor's tiles, which are far too slow here.
        tuning: {vendor.tuning: lambda *facts: settings(*facts) and INTERPRETER},
    }
    with contextlib.ExitStack() as stack:
        for owner, values in patches.items():
            stack.enter_context(mock.patch.multiple(owner, **values))
        current.append(name)
        stack.callback(current.pop)
        yield device


def profiled(launch):
    def run(kernel, *args, **kwargs):
        with Profile.kernel(kernel.fn.__name__):
            return launch(kernel, *args, **kwargs)

    return run


def write_entry_point(name, folder):
    """A process with `folder` first on its path gets the machine as it loads the real plugin."""
    info = Path(folder, f"core_plugin_{name}-0.1.0.dist-info")
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Name: core-plugin-{name}\nVersion: 0.1.0\n")
    (info / "entry_points.txt").write_text(f"[core.backends]\n{name} = on_simulated_{name}\n")
    Path(folder, f"on_simulated_{name}.py").write_text(ENTRY_POINT.format(name=name))
