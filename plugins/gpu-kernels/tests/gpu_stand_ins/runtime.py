"""The parts of `torch.cuda` and `torch.xpu` that the plugins call."""

import contextlib
import inspect
import threading
import time

from torch.autograd import DeviceType
from torch.autograd.profiler_util import FunctionEvent

CONTEXT_BYTES = 300 << 20
"""What a driver takes for itself."""


class Profile:
    """`torch.profiler.profile`. Its kernels are Triton's launches, and whole replays."""

    current = None

    def __init__(self, activities):
        (activity,) = activities
        self._device_type, self._events = getattr(DeviceType, activity.name), []

    def __enter__(self):
        Profile.current = self
        return self

    def __exit__(self, *_):
        Profile.current = None

    def events(self):
        return self._events

    @classmethod
    @contextlib.contextmanager
    def kernel(cls, name):
        began = time.perf_counter()
        yield
        if self := cls.current:
            span = {"start_us": began * 1e6, "end_us": time.perf_counter() * 1e6}
            event = FunctionEvent(0, name, thread=0, device_type=self._device_type, **span)
            self._events.append(event)


class Graph:
    replays = 0

    def replay(self):
        Graph.replays += 1
        with Profile.kernel("a graph"):
            self.recorded()


class Runtime:
    """Every public method replaces the function or class of that name."""

    def __init__(self, device, properties, count):
        self._device, self._properties, self._count = device, properties, count
        self._thread = threading.local()

    def device_count(self):
        return self._count

    def get_device_properties(self, device):
        assert 0 <= device < self._count, "Invalid device id"
        return self._properties

    def current_device(self):
        return getattr(self._thread, "index", 0)

    def set_device(self, device):
        self.get_device_properties(device)
        self._thread.index = device

    @contextlib.contextmanager
    def device(self, device):
        before, inside = self.current_device(), getattr(self._thread, "inside", False)
        self.set_device(device)
        self._thread.inside = True
        try:
            with contextlib.nullcontext() if inside else self._device.scope():
                yield
        finally:
            self._thread.index, self._thread.inside = before, inside

    def synchronize(self):
        self._device.synchronize()

    def Event(self):
        return self._device.event()

    def Stream(self):
        return object()

    def graph_pool_handle(self):
        return object()

    @contextlib.contextmanager
    def graph(self, graph, pool, stream, **options):
        self._device.synchronize()
        with self._device.record() as graph.recorded:
            yield

    def mem_get_info(self):
        memory = self._device.memory
        return memory.total - memory.used, memory.total + CONTEXT_BYTES

    def memory_allocated(self):
        return self._device.memory.used

    memory_reserved = memory_allocated

    def max_memory_reserved(self):
        return self._device.memory.peak

    def reset_peak_memory_stats(self):
        self._device.memory.peak = self._device.memory.used

    def empty_cache(self):
        """Nothing is cached."""


def held_to(real, stand_in):
    """Refuses a call that torch's own function would."""
    signature = inspect.signature(real)

    def checked(*args, **kwargs):
        signature.bind(*args, **kwargs)
        return stand_in(*args, **kwargs)

    if isinstance(real, type):  # A library that is imported meanwhile may use it in annotations.
        return type(real.__name__, (), {"__new__": lambda _, *args, **kw: checked(*args, **kw)})
    return checked
