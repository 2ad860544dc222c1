"""Ready workers on a simulated device, for `Backend(worker=...)`."""

from __future__ import annotations

from dataclasses import replace

from core.plugin import Buckets, Capabilities, Footprint, Graph, Parts, Settings
from core.reference import TorchWorker
from core.testing.simulated.device import SimulatedDevice
from core.testing.simulated.overlapping import OverlappingWorker

SCORE_COPIES = 5
"""How many tensors as large as its scores the reference attention makes."""


def dynamic_worker(parts: Parts, device: SimulatedDevice | None = None) -> TorchWorker:
    """Runs mixed batches of any shape, op by op. Pass a `device` to read its counters."""
    device = device or SimulatedDevice()
    capabilities = Capabilities(description="simulated, dynamic shapes", device=device.name)
    return TorchWorker(parts, capabilities, scope=device.scope)


def overlapping_worker(parts: Parts, device: SimulatedDevice | None = None) -> OverlappingWorker:
    """Like `dynamic_worker`, but it `overlaps`, and has `redraw`."""
    return OverlappingWorker(parts, device or SimulatedDevice())


class _CapturingWorker(TorchWorker):
    """A simulated graph keeps every value that it computes, so each shape adds to the footprint."""

    def load(self, graph: Graph, settings: Settings) -> Footprint:
        footprint = super().load(graph, settings)
        if settings.enforce_eager:
            return footprint
        heads = sum(getattr(node.op, "heads", 0) for node in graph.caches)
        body, head = (sum(node.width for node in nodes) for nodes in (graph.body, graph.head))
        values = sum(
            shape.tokens * (body + SCORE_COPIES * heads * shape.blocks * settings.block_size)
            + shape.rows * head
            for shape in settings.shapes
        )
        return replace(footprint, fixed=footprint.fixed + 4 * values)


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
    return _CapturingWorker(parts, capabilities, scope=device.scope, capture=device.capture)
