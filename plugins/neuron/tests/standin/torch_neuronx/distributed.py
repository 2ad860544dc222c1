"""The `neuron` process group, on gloo."""

import functools
import os

import torch
from torch import distributed

from . import chip

_init = distributed.init_process_group
on_host = False
"""Whether the group also takes host tensors."""


@functools.cache
def _start_runtime():
    """Only a process's first group does."""
    started = chip.take_cores.cache_info().currsize
    chip.require(not started, "The runtime must not be initialized before init_process_group")
    chip.index, count = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
    chip.require(chip.index < count, "The local device start index is out of range")
    chip.require(len(chip.take_cores()) == 1, "A process in a group must have one device")


def _init_process_group(backend, **options):
    global on_host
    chip.require(backend in ("neuron", "cpu:gloo,neuron:neuron"), f"{backend} has no device")
    on_host = backend != "neuron"
    _start_runtime()
    _init("gloo", **options)


def _by_device(function):
    def run(*args, **kwargs):
        tensor = next(x for x in args if torch.is_tensor(x))
        if tensor.device.type == "neuron":
            return chip.device.launch(function, *args, **kwargs)
        chip.require(on_host, "No backend type is associated with the device type cpu")
        return function(*args, **kwargs)

    return run


distributed.init_process_group = _init_process_group
if not chip.DYNAMO:  # Dynamo knows torch's own functions, and makes them functional collectives.
    for name in "all_reduce", "all_gather", "send", "recv":
        setattr(distributed, name, _by_device(getattr(distributed, name)))
