"""Dispatches a simulated device's ops: checks each, counts it, then computes it on the host."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any, cast

import torch
from torch import Tensor

from core.testing.simulated import rules
from core.testing.simulated.graph import DeviceGraph
from core.testing.simulated.internals import (
    RESHAPES_IN_PLACE,
    OpOverload,
    TorchDispatchMode,
    is_composite,
    tags,
    unsimulated,
    written_by,
)
from core.testing.simulated.memory import DeviceMemory
from core.testing.simulated.stream import Stream
from core.testing.simulated.tensor import (
    CARRIER,
    DeviceTensor,
    map_tensors,
    poison,
    tensors_in,
    unwrap,
)


class Machine:
    def __init__(
        self,
        name: str,
        banned_ops: frozenset[str],
        banned_dtypes: frozenset[torch.dtype],
        memory: DeviceMemory | None,
    ) -> None:
        self.name, self.banned_ops, self._banned_dtypes = name, banned_ops, banned_dtypes
        self.stream, self._memory = Stream(name), memory
        self.syncs = 0
        self.compiled: set[Hashable] = set()
        self.recording: DeviceGraph | None = None
        self.watched: list[str] | None = None
        self._tensor = type("DeviceTensor", (DeviceTensor,), {"machine": self, f"is_{name}": True})

    def sync(self, cause: object, mark: int | None = None) -> None:
        """Wait for the stream to reach `mark`, by default its end."""
        if self.recording is not None:
            raise RuntimeError(
                f"{cause} waits for {self.name}, which a graph cannot do; "
                "move it out of the capture"
            )
        self.syncs += 1
        self.stream.wait(self.stream.issued if mark is None else mark)

    def check_allowed(self, op_name: str) -> None:
        if op_name in self.banned_ops or op_name.removesuffix("_") in self.banned_ops:
            raise RuntimeError(f"{self.name} has no {op_name}; use other ops, or the host")

    def dispatch(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        inputs = tensors_in((args, kwargs))
        machines = [getattr(tensor, "machine", None) for tensor in inputs]
        owners = {machine for machine in machines if isinstance(machine, Machine)}
        if len(owners) > 1:
            raise RuntimeError(f"{op} mixes two simulated devices; copy through the host")
        if owners - {self}:
            return owners.pop().dispatch(op, args, kwargs)
        target = next((v for v in (*args, *kwargs.values()) if isinstance(v, torch.device)), None)
        on_device = bool(owners) if target is None else target.type == CARRIER.type
        if not owners and not on_device:
            return op(*args, **kwargs)
        if is_composite(op):  # Inference mode does not decompose composite ops such as `item`.
            with FactoryMode(self):
                if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return result

        crosses = None in machines
        self._check(op, args, kwargs, crosses)
        if self.watched is not None and not op.is_view and "empty" not in op.__name__:
            self.watched.append(op.overloadpacket.__name__)
        if waits := rules.waits(op, args, kwargs, on_device):
            self.sync(op)
        if target is not None:
            kwargs = kwargs | {"device": torch.device("cpu")}
        kernel = _poisoned(op) if on_device and op.overloadpacket in rules.UNINITIALISED else op
        result = self._run(kernel, args, kwargs, inputs, written_by(op, args, kwargs), on_device)
        if crosses and not waits and op.overloadpacket in rules.COPIES:
            self._start_async_copy(inputs[-1], result)
        return result

    def launch(self, kernel: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        inputs = tensors_in((args, kwargs))
        if not all(isinstance(tensor, self._tensor) for tensor in inputs):
            raise RuntimeError(f"{kernel} got a tensor that is not on {self.name}; move it there")
        with unsimulated():
            return self._run(kernel, args, kwargs, inputs, written=inputs, on_device=True)

    def _start_async_copy(self, source: Tensor, target: Tensor) -> None:
        if self.recording is not None:
            return
        if not isinstance(source, DeviceTensor) and self.stream.is_pinned(source):
            self.stream.uploading(source)
        elif not isinstance(target, DeviceTensor) and self.stream.is_pinned(target):
            self.stream.downloading(target)

    def _check(self, op: OpOverload, args: Any, kwargs: dict[str, Any], crosses: bool) -> None:
        self.check_allowed(op.overloadpacket.__name__)
        if crosses and rules.mixes_devices(op, args, kwargs):
            raise RuntimeError(f"{op} mixes {self.name} and cpu tensors; move them to one device")
        if kwargs.get("generator") is not None:
            raise RuntimeError(
                f"{op} got a torch.Generator, and {self.name} has none; draw the noise on the host"
            )
        if RESHAPES_IN_PLACE in tags(op) and op.overloadpacket is not torch.ops.aten.detach_:
            raise NotImplementedError(f"{op} is not simulated; use the form that returns a view")

    def _run(
        self,
        kernel: Callable[..., Any],
        args: Any,
        kwargs: Any,
        inputs: list[Tensor],
        written: Any,
        on_device: bool,
    ) -> Any:
        self.compiled.add((kernel, rules.signature((args, kwargs))))
        hosts = [unwrap(tensor) for tensor in inputs]
        call = functools.partial(kernel, *map_tensors(unwrap, args), **map_tensors(unwrap, kwargs))
        if self.recording is None:
            result = call()
        else:
            writes = [unwrap(tensor) for tensor in tensors_in(written)]
            result = self.recording.add(call, hosts, writes)
        if written and any(tensor.shape != unwrap(tensor).shape for tensor in inputs):
            raise NotImplementedError(f"{kernel} resized a tensor; give out= the result's shape")

        given = dict(zip(map(id, hosts), inputs, strict=True))

        def wrap(host: Tensor) -> Tensor:
            if id(host) in given:
                return given[id(host)]
            if on_device and host.dtype in self._banned_dtypes:
                raise RuntimeError(
                    f"{kernel} gives {host.dtype}, which {self.name} lacks; use another dtype"
                )
            if on_device and self._memory:
                self._memory.take(host)
            return self._tensor(host) if on_device else host

        return map_tensors(wrap, result)


@functools.cache
def _poisoned(op: OpOverload) -> Callable[..., Tensor]:
    """Allocate and poison in one kernel, so that each replay of a graph poisons afresh."""

    def allocate(*args: Any, **kwargs: Any) -> Tensor:
        poison(result := op(*args, **kwargs))
        return cast(Tensor, result)

    return allocate


class FactoryMode(TorchDispatchMode):
    """Intercepts factory ops, which make a device tensor without taking one."""

    def __init__(self, machine: Machine) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._machine = machine

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it means importing it, which takes seconds in every process.

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return self._machine.dispatch(op, args, kwargs or {})
