"""Where the parts of a fused matrix, such as its Q, K and V, lie in it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from core.weights.dtypes import itemsize
from core.weights.weight import Weight


def rows_of_parts(parts: Sequence[Weight]) -> list[NDArray[np.intp]]:
    """For each of `parts`, which together cover one matrix, the number in it of each row."""
    addresses = [_addresses(part) for part in parts]
    ordered = np.unique(np.concatenate(addresses))
    return [ordered.searchsorted(each) for each in addresses]


def _addresses(part: Weight) -> NDArray[np.int64]:
    stored, order = part._stored, part._order
    rows = np.frombuffer(order[1], np.int32) if order and order[0] == 0 else range(stored.shape[0])
    return stored.offset + np.array(rows, np.int64) * stored.strides[0] * itemsize(part.dtype)
