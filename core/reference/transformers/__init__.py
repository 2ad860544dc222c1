"""A model of transformers inside `TorchWorker`, with core's attention in place of its own."""

from core.reference.transformers.model import HostedModel

__all__ = ["HostedModel"]
