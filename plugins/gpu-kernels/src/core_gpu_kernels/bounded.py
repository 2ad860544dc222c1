"""An array whose length varies from step to step, but whose place on the device must not."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray


class Bounded(np.ndarray[Any, Any]):
    """It is staged in room for `capacity` rows, and only its own are copied."""

    capacity: int


def bounded(array: NDArray[Any], capacity: int) -> Bounded:
    view = array.view(Bounded)
    view.capacity = capacity
    return view


def overflows(array: NDArray[Any]) -> bool:
    """If so, it is staged elsewhere than a graph would read it."""
    return type(array) is Bounded and len(array) > array.capacity
