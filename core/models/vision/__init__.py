"""Vision towers, and the inputs by which their output enters a decoder."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:  # Only for annotations, so that a text model's start imports no tower's code.
    from core.models.vision.base import Tile as Tile
    from core.models.vision.base import Vision as Vision
