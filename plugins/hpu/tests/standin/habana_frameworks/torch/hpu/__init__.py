from .. import card
from ..utils.internal import is_lazy

if is_lazy():
    from .graphs import wrap_in_hpu_graph  # noqa: F401


class Stream:
    """Dynamo looks this class and the next up, when traced code makes any object."""


class Event:
    def __init__(self, enable_timing=False):
        init()
        self._event = card.device.event()

    def record(self, stream=None):
        self._event.record()

    def synchronize(self):
        self._event.synchronize()


def init():
    card.acquire()


def device_count():
    return len(list(card.ROOT.glob("dev/accel/accel[0-9]*")))


def is_available():
    return device_count() > 0


def synchronize():
    init()
    card.device.synchronize()


def mem_get_info(device=None):
    init()
    return card.MEMORY - card.device.memory.used, card.MEMORY


def default_stream(device=None):
    return "the default stream"


def stream(stream):
    """Here, tensors can be put on the device only inside this."""
    card.require(stream is default_stream(), "Only the default stream is simulated")
    return card.scope()
