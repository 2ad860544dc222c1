"""The simulated device, as tests see it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from core.testing.simulated.graph import DeviceGraph
from core.testing.simulated.machine import FactoryMode, Machine
from core.testing.simulated.memory import DeviceMemory
from core.testing.simulated.naming import DeviceNameMode

T = TypeVar("T")


class SimulatedDevice:
    """Computes real numbers on the CPU, and raises where an accelerator would.

    Args:
        name: The device type, as tensors report it and `device=` takes it: any accelerator that
            `torch.device` knows. The default is torch's name for an out-of-tree device.
        banned_ops: Names in `torch.ops.aten`, such as "sort", that raise on the device.
        banned_dtypes: Dtypes that no tensor on the device may have.
        memory: Capacity in bytes. If given, the attribute `memory` has its `total`, `used` and
            `peak`, and a tensor that does not fit raises `torch.OutOfMemoryError`.
    """

    def __init__(
        self,
        name: str = "privateuseone",
        *,
        banned_ops: Iterable[str] = (),
        banned_dtypes: Iterable[torch.dtype] = (),
        memory: int | None = None,
    ) -> None:
        ops = frozenset(banned_ops)
        if unknown := sorted(op for op in ops if not hasattr(torch.ops.aten, op)):
            raise ValueError(f"Cannot ban {unknown}: give names in torch.ops.aten, such as 'sort'")
        _check_name(name)
        self.memory = None if memory is None else DeviceMemory(memory)
        self._machine = Machine(name, ops, frozenset(banned_dtypes), self.memory)

    @property
    def name(self) -> str:
        return self._machine.name

    @property
    def syncs(self) -> int:
        """How often the host has waited for the device."""
        return self._machine.syncs

    @property
    def compilations(self) -> int:
        """Graphs recorded, plus distinct combinations of op, shapes, dtypes and integers run."""
        return len(self._machine.compiled)

    @property
    def capturing(self) -> bool:
        return self._machine.recording is not None

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Inside this, the calling thread can put tensors on the device."""
        with DeviceNameMode(self._machine), FactoryMode(self._machine):
            yield

    @contextlib.contextmanager
    def watch(self) -> Iterator[list[str]]:
        """Gives a list that gains the name of each of torch's ops, but views and allocations."""
        names = self._machine.watched = []
        try:
            yield names
        finally:
            self._machine.watched = None

    def synchronize(self) -> None:
        self._machine.sync("synchronize")

    def event(self) -> Event:
        return Event(self._machine)

    def launch(self, kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run host code as one kernel of the device: the way to stand in for a vendor's.

        `kernel` gets host tensors that share the memory of those given, and may write to them.
        """
        return self._machine.launch(kernel, args, kwargs)

    @contextlib.contextmanager
    def record(self) -> Iterator[Callable[[], None]]:
        """Capture the work inside as a graph, and give the function that replays it.

        Nothing takes effect until a replay, which reads and writes the very same memory.
        """
        if self._machine.recording is not None:
            raise RuntimeError(f"{self.name} is already capturing a graph; finish that one first")
        graph = self._machine.recording = DeviceGraph()
        self._machine.compiled.add(object())
        try:
            yield graph.replay
        finally:
            self._machine.recording = None
            graph.finish()

    def capture(self, forward: Callable[..., T], inputs: tuple[Tensor, ...]) -> Callable[..., T]:
        """A `capture` for `TorchWorker`. Each call of the result overwrites the last's output."""
        buffers = [tensor.clone() for tensor in inputs]
        with self.record() as replay:
            output = forward(*buffers)

        def replayed(*given: Tensor) -> T:
            expected, actual = ([list(t.shape) for t in each] for each in (buffers, given))
            if actual != expected:
                raise RuntimeError(
                    f"A graph captured for inputs of {expected} got {actual}; "
                    "their shapes must depend only on the batch's `shape`"
                )
            for buffer, tensor in zip(buffers, given, strict=True):
                buffer.copy_(tensor)
            replay()
            return output

        return replayed


class Event:
    """A point in the device's work, with the methods of torch's events."""

    def __init__(self, machine: Machine) -> None:
        self._machine, self._mark = machine, 0

    def record(self) -> None:
        self._mark = self._machine.stream.mark()

    def query(self) -> bool:
        """Whether the event is done. The device only progresses when the host waits for it."""
        return self._machine.stream.finished >= self._mark

    def synchronize(self) -> None:
        self._machine.sync("An event", self._mark)

    def wait(self) -> None:
        """Later work follows the event anyway, since the device has a single stream."""


def _check_name(name: str) -> None:
    with contextlib.suppress(RuntimeError):  # torch does not know the name.
        device = torch.device(name)
        if device.index is None and device.type not in ("cpu", "meta"):
            return
    remedy = "give a type of accelerator that torch.device knows, with no index"
    raise ValueError(f"A simulated device cannot be called {name!r}; {remedy}")
