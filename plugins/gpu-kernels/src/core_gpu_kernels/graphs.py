"""CUDA graphs and their equivalents: a captured function replays with one call from the host."""

from __future__ import annotations

import contextlib
import gc
import os
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Generic, TypeVar

from torch import Tensor

from core_gpu_kernels.gpu import NO_CAPTURE, Gpu

T = TypeVar("T")

VARIABLE = "CORE_GPU_GRAPHS"


def captures(gpu: Gpu) -> bool:
    setting = os.environ.get(VARIABLE, "")
    if setting not in ("", "0", "1"):
        raise ValueError(f"{VARIABLE} is {setting!r}; set it to 1 to capture graphs, or 0 not to")
    if setting == "1" and gpu.graph is None:
        raise ValueError(f"{VARIABLE} is 1, but this torch has no {gpu.type} graphs; upgrade it")
    return setting == "1" if setting else gpu.captures_by_default


class Replay(Generic[T]):
    """Replays a captured function on new inputs of the same shapes."""

    def __init__(self, graph: Any, inputs: tuple[Tensor, ...], output: T) -> None:
        self._graph, self._inputs, self._output = graph, inputs, output
        self._addresses = [tensor.data_ptr() for tensor in inputs]

    def __call__(self, *inputs: Tensor) -> T:
        for own, address, given in zip(self._inputs, self._addresses, inputs, strict=True):
            if given.data_ptr() != address:
                own.copy_(given)
        self._graph.replay()
        return self._output


class Graphs:
    """Captured graphs. They share a memory pool, so a replay may overwrite any other's output.

    Whatever reads an output must be queued before the next step's first replay.
    """

    def __init__(self, gpu: Gpu, settle: Callable[[], None] | None = None) -> None:
        """`settle` is called just before each capture."""
        # Torch's default for all captures is one stream, on whichever GPU came first. cuBLAS keeps
        # a workspace for each stream, which is freed with any graph that was captured on it.
        self._options = {"pool": gpu.api.graph_pool_handle(), "stream": gpu.api.Stream()}
        self._gpu, self._settle = gpu, settle
        self.captures = 0
        self._replays: dict[Hashable, Replay[Any]] = {}

    def capture(self, function: Callable[..., T], inputs: tuple[Tensor, ...]) -> Replay[T]:
        """Running `function` twice must do no harm. The graph keeps `inputs` as its buffers."""
        assert self._gpu.graph is not None
        function(*inputs)  # Compiling kernels and setting libraries up cannot be captured.
        if self._settle:
            self._settle()
        self.captures += 1
        graph, options = self._gpu.graph(), {**self._options, **self._gpu.capture_options}
        with NO_CAPTURE, _without_collecting(), self._gpu.api.graph(graph, **options):
            output = function(*inputs)
        return Replay(graph, inputs, output)

    def run(self, key: Hashable, function: Callable[..., T], inputs: tuple[Tensor, ...]) -> T:
        """`function(*inputs)`, by the graph that was captured when `key` was first seen."""
        replay: Replay[T] | None = self._replays.get(key)
        if replay is None:
            replay = self._replays[key] = self.capture(function, inputs)
        return replay(*inputs)


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """Pause the garbage collector: freeing another model's graphs would break a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
