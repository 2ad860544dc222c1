"""What the stand-in's modules share. torch-neuronx has no such module."""

import contextlib
import fcntl
import functools
import os
from pathlib import Path

import torch
from torch.overrides import TorchFunctionMode

from core.testing.simulated import SimulatedDevice

ROOT = Path(os.environ["STANDIN_ROOT"])
DYNAMO = os.getenv("STANDIN_DYNAMO") == "1"
CORES = 4 * len(list(ROOT.glob("neuron[0-9]*")))
LACKING = (torch.float64, torch.complex64, torch.float8_e4m3fn, torch.float8_e5m2)
"""The first would silently become float32. Trainium2 has none of the others."""

if not DYNAMO:  # Dynamo would then ask the accelerator for streams.
    torch.utils.rename_privateuse1_backend("neuron")
    device = SimulatedDevice("neuron", banned_dtypes=LACKING)
index = 0
"""The device's index, which a process group makes the local rank."""
graphs = []
"""One entry for each graph compiled."""
failures = []
"""The errors of queued work, which nobody has waited for."""


def require(condition, limit):
    if not condition:
        raise AssertionError(limit)


def compilations():
    """A lone op is compiled too, for each of its shapes."""
    return len(graphs) + (0 if DYNAMO else device.compilations)


@functools.cache
def take_cores():
    """A core serves one process, until that ends."""
    if named := os.getenv("NEURON_RT_VISIBLE_CORES"):
        allowed = [int(core) for core in named.split(",")]
        wanted = len(allowed)
    else:
        allowed, wanted = range(CORES), int(os.getenv("NEURON_RT_NUM_CORES", CORES))
    taken = []
    for core in allowed:
        with contextlib.suppress(BlockingIOError):
            file = os.open(ROOT / f"core{core}", os.O_CREAT)
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            taken.append(core)
        if len(taken) == wanted:
            return taken
    raise RuntimeError("Failed to initialize Neuron Runtime")


def scope():
    take_cores()
    return _OnTheHost() if DYNAMO else device.scope()


class _OnTheHost(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        def renamed(value):
            return "cpu" if isinstance(value, str) and value == "neuron" else value

        options = {k: renamed(v) for k, v in (kwargs or {}).items() if k != "pin_memory"}
        return function(*map(renamed, args), **options)
