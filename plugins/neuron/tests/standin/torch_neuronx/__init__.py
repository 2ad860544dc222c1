"""A stand-in for the native torch-neuronx 2.14, written from its source.

By default tensors are on core's simulated device, and `torch.compile` runs a function op by op.
With STANDIN_DYNAMO=1 they are on the host, and go through torch's dynamo and AOT autograd.
"""

from types import SimpleNamespace

from . import backend, chip, distributed

__all__ = ["backend", "current_device", "device", "distributed", "synchronize"]
__version__ = "2.14.3.0.0"

_C = SimpleNamespace(_get_compilation_cache_stats=lambda: {"total_entries": chip.compilations()})


def current_device():
    return chip.index


def device(index):
    chip.require(index == chip.index, f"Device index {index} is out of range")
    return chip.scope()


def synchronize():
    """The only call that raises what went wrong in queued work."""
    if not chip.DYNAMO:
        chip.device.synchronize()
    if chip.failures:
        first, chip.failures = chip.failures[0], []
        raise RuntimeError(first)
