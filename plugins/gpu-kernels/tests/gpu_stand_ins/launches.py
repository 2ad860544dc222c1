"""Triton's kernels as kernels of a simulated device, which its graphs capture.

Interpreting is slow, and the three plugins make the very same launches. So what a launch wrote is
kept for the rest of the test run, under a hash of its kernel, its numbers and every byte that it
was given. A launch that differs in any of those is interpreted.
"""

import ctypes
import functools
import hashlib
import os
import pickle
import sqlite3
from pathlib import Path

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

FOLDER_VARIABLE = "GPU_STAND_IN_LAUNCHES"
PAGE = 4096

_run = InterpretedFunction.run


def launcher(device):
    """To take the place of `InterpretedFunction.run`."""
    return _on_device(device, _run_once)


def compiled_launcher(device, gpu):
    """To take the place of `JITFunction.run`."""
    return _on_device(device, lambda kernel, args, kwargs: gpu.run(kernel, *args, **kwargs))


def _on_device(device, launch):
    @functools.cache
    def on_host(kernel):
        def run(*args, **kwargs):
            if not device.capturing:  # It has no result whose shape the capture would need.
                launch(kernel, args, kwargs)

        return run

    return lambda kernel, *args, **kwargs: device.launch(on_host(kernel), *args, **kwargs)


@functools.cache
def _database(folder):
    """Shared with the processes of ranks."""
    options = {"timeout": 600, "isolation_level": None, "check_same_thread": False}
    database = sqlite3.connect(Path(folder, "launches"), **options)
    database.execute("pragma synchronous = off")
    database.execute("pragma journal_mode = memory")
    database.execute("create table if not exists launches (hash blob primary key, written blob)")
    return database


def _run_once(kernel, args, kwargs):
    arguments = tree_leaves([args, kwargs])
    tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
    memories = [_memory(tensor) for tensor in tensors]
    spans = [(x.data_ptr(), len(memory)) for x, memory in zip(tensors, memories, strict=True)]
    layouts = [_layout(x, spans) if isinstance(x, torch.Tensor) else x for x in arguments]
    name = kernel.fn.__module__, kernel.fn.__name__
    digest = hashlib.sha1(repr((name, list(kwargs), layouts)).encode())
    for memory in memories:
        digest.update(memory)
    database, key = _database(os.environ[FOLDER_VARIABLE]), digest.digest()
    if found := database.execute("select written from launches where hash = ?", [key]).fetchall():
        for index, start, piece in pickle.loads(found[0][0]):
            memories[index][start : start + len(piece)] = piece
        return

    before = list(map(bytes, memories))
    with np.errstate(all="ignore"):  # Lanes that are masked off hold anything.
        _run(kernel, *args, **kwargs)
    written = [
        (index, start, new[start : start + PAGE])
        for index, (old, new) in enumerate(zip(before, map(bytes, memories), strict=True))
        if new != old
        for start in range(0, len(new), PAGE)
        if new[start : start + PAGE] != old[start : start + PAGE]
    ]
    database.execute("insert or ignore into launches values (?, ?)", [key, pickle.dumps(written)])


def _layout(tensor, spans):
    """Dtype, shape and strides, and the tensor's offset in each argument that it aliases."""
    address = tensor.data_ptr()
    inside = [
        (i, address - start) for i, (start, n) in enumerate(spans) if 0 <= address - start < n
    ]
    return tensor.dtype, tuple(tensor.shape), tensor.stride(), inside


def _memory(tensor):
    """Its bytes, from the first element to the last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    count = 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0
    array = ctypes.c_ubyte * (count * tensor.element_size())
    return memoryview(array.from_address(tensor.data_ptr())).cast("B") if count else b""
