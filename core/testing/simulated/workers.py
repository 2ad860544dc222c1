"""Ready workers on a simulated device, for `Backend(worker=...)`."""

from __future__ import annotations

from core.plugin import Buckets, Capabilities, Parts
from core.reference import TorchWorker
from core.testing.simulated.device import SimulatedDevice


def dynamic_worker(parts: Parts, device: SimulatedDevice | None = None) -> TorchWorker:
    """Runs mixed batches of any shape, op by op. Pass a `device` to read its counters."""
    device = device or SimulatedDevice()
    capabilities = Capabilities(description="simulated, dynamic shapes", device=device.name)
    return TorchWorker(parts, capabilities, scope=device.scope)


def static_worker(
    parts: Parts, device: SimulatedDevice | None = None, buckets: Buckets | None = None
) -> TorchWorker:
    """Captures a graph for each bucket during warm-up, and from then on only replays them."""
    device = device or SimulatedDevice()
    capabilities = Capabilities(
        description="simulated, static shapes",
        device=device.name,
        buckets=buckets or Buckets(),
        captures_caches=True,
        live_weights=True,
        # Every bucket is computed in full, and its graph keeps all of its activations.
        default_max_num_seqs=8,
        default_max_num_batched_tokens=64,
    )
    return TorchWorker(parts, capabilities, scope=device.scope, capture=device.capture)
