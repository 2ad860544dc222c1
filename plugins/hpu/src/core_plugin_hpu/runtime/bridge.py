"""Intel's PyTorch bridge: its mode, its memory and its counters."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import torch
from habana_frameworks.torch import core as htcore
from habana_frameworks.torch import hpu
from habana_frameworks.torch.hpu.metrics import metric_global
from habana_frameworks.torch.utils.internal import is_lazy

from core.plugin import BackendError, Memory
from core_plugin_hpu import cards

LAZY: bool = is_lazy()
"""In lazy mode, ops queue until `flush` and steps replay as HPU graphs; else `torch.compile`."""


def describe() -> str:
    """Describe the device without acquiring a card, which this process would hold until it ends."""
    if not hpu.is_available():
        raise RuntimeError(
            "The Gaudi software finds no card that it can use; see that `hl-smi` lists one, and "
            "that the driver is of the same release as the software"
        )
    mode = "lazy mode" if LAZY else "compile mode"
    return f"Intel {cards.kind()} in {mode}, torch {torch.__version__}"


def _acquire() -> None:
    cards.confine()
    try:
        hpu.init()
    except RuntimeError as error:
        raise BackendError(
            f"No Gaudi card could be taken ({error}). A card serves one process until that ends; "
            f"`hl-smi` shows which are busy, and {cards.VISIBLE} chooses others"
        ) from error


def flush() -> None:
    """In lazy mode, launch the queued ops as one graph. Does not wait for them."""
    if LAZY:
        htcore.mark_step()


def fence() -> Callable[[], object]:
    """Returns a function that waits for the work and the copies queued so far, and no later."""
    event = hpu.Event()
    event.record()
    wait: Callable[[], object] = event.synchronize
    return wait


@contextlib.contextmanager
def scope() -> Iterator[None]:
    """Run on the default stream, where graphs replay, whichever stream the caller has chosen."""
    with hpu.stream(hpu.default_stream()):
        yield
        flush()


def memory() -> Memory:
    """The card's memory. The first call acquires the card."""
    _acquire()
    hpu.synchronize()  # Work that is still queued has not allocated yet.
    free, total = hpu.mem_get_info()
    return Memory(total=total, free=free)


def compilations() -> int:
    """The bridge's count of compilations, which includes graphs that core did not ask for."""
    return int(dict(metric_global("graph_compilation").stats())["TotalNumber"])
