"""An image in a prompt, as the engine gets it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Pixels = Mapping[str, NDArray[Any]]
"""What transformers' image processor returns for one image."""


@dataclass(frozen=True, eq=False)
class PromptImage:
    digest: bytes
    """Equal for two images only if the tower's output is."""
    positions: NDArray[np.int32]
    """The tokens of the prompt that the tower's output replaces, in ascending order."""
    grid: tuple[int, ...]
    """The rows and columns of its patches, for a model whose positions depend on them."""
    pixels: Callable[[], Pixels]
    """Called only if the tower's output is not cached. It raises `ValueError` if the caller has
    changed the image since. Pickled, it carries the resized image, and needs no processor."""
    nbytes: int = 0
    """The size of that resized image."""

    @property
    def runs(self) -> list[range]:
        """Its positions, cut wherever other tokens come between."""
        parts = np.split(self.positions, np.flatnonzero(np.diff(self.positions) > 1) + 1)
        return [range(part[0], part[-1] + 1) for part in parts]
