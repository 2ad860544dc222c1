"""A strict accelerator, simulated on the CPU. See docs/simulated-device.md."""

from core.testing.simulated.device import SimulatedDevice
from core.testing.simulated.workers import dynamic_worker, overlapping_worker, static_worker

__all__ = ["SimulatedDevice", "dynamic_worker", "overlapping_worker", "static_worker"]
