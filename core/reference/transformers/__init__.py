"""The transformers fallback: its model runs inside `TorchWorker`, on core's paged attention."""

from core.reference.transformers.model import FallbackModel

__all__ = ["FallbackModel"]
