"""Arrays that are quick to fill for the first time."""

from __future__ import annotations

import contextlib
import math
import mmap
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

HUGE_PAGE = 1 << 21
MOST_WASTE = 1.25


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """On huge pages, if they fit it well. Faults on small ones take longer than the copy itself.

    numpy asks for them only from 4 MB, and does not align its arrays to them.
    """
    count = math.prod(shape)
    size = -(-count * dtype.itemsize // HUGE_PAGE) * HUGE_PAGE
    if sys.platform != "linux" or not 0 < size <= MOST_WASTE * count * dtype.itemsize:
        return np.empty(shape, dtype)
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # This kernel has no huge pages.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, dtype, count).reshape(shape)
