"""Vision towers, and the inputs by which their output enters a decoder."""

from core.models.vision.base import Tile, Vision

__all__ = ["Tile", "Vision"]
