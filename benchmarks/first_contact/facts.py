"""The host, the two rates from which every floor follows, and a first kernel and graph."""

from __future__ import annotations

import importlib.metadata
import multiprocessing
import pkgutil
import platform
from typing import TYPE_CHECKING

import torch

from benchmarks.first_contact.plan import cores
from benchmarks.first_contact.session import Session
from benchmarks.gpu import TORCH_DEVICES
from benchmarks.gpu_timings import COPIED_BYTES, bandwidth, seconds_on
from core.plugin import Activation
from core.testing.conformance.device import Device

if TYPE_CHECKING:
    from core_gpu_kernels.tuning import Tuning


def probe(name: str) -> None:
    """Raises if this process cannot use the GPU."""
    Device(name)
    with getattr(torch, TORCH_DEVICES[name]).device(0):
        torch.zeros(1, device=TORCH_DEVICES[name]).cpu()


def tuning_of(session: Session) -> Tuning:
    tuning: Tuning = pkgutil.resolve_name(str(session.plugin.backend.attention))().tuning
    return tuning


def gather(session: Session) -> None:
    with session.result("device") as result:
        libraries = {name: importlib.metadata.version(name) for name in ("transformers", "numpy")}
        description = session.plugin.capabilities.description
        with session.scope():
            free = session.plugin.worker().memory().free / 2**30
        host = {"python": platform.python_version(), **libraries, "cores": cores()}
        result.figures = {"description": description, "free_gib": free, **host}
        result.figures["start_method"] = multiprocessing.get_start_method()
        result.brief = ", ".join([description, *(f"{key} {value}" for key, value in host.items())])
    if result.outcome == "fail":
        return
    with session.result("copy") as result:
        rate = bandwidth(session.device, session.size(COPIED_BYTES, 1 << 20))
        result.figures, result.brief = {"bytes_per_second": rate}, f"{rate / 1e9:.0f} GB/s"
    with session.result("product") as result, session.scope():
        side = session.size(8192, 64)
        x = session.random(side, side)
        rate = 2 * side**3 / seconds_on(session.device, lambda: x @ x.T, 10)
        result.figures, result.brief = {"operations_per_second": rate}, f"{rate / 1e12:.0f} TFLOP/s"
    with session.result("launch") as result, session.scope():
        from core_gpu_kernels.kernels import offered

        kernel = offered(tuning_of(session), False)["gated_silu"]
        op, gate, up = Activation("silu"), session.random(1, 4096), session.random(1, 4096)
        expected = torch.nn.functional.silu(gate) * up
        torch.testing.assert_close(kernel(op, gate, up).cpu(), expected.cpu(), atol=0.03, rtol=0.03)
        seconds = session.replayed(lambda: kernel(op, gate, up), 100)
        result.figures, result.brief = {"seconds": seconds}, f"{seconds * 1e6:.1f} us in a graph"
