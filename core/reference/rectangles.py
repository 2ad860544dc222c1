"""Groups a step's sequences into rectangles, [sequences, tokens of each], for cached references."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from core.plugin import Batch
from core.plugin.step import Ints


def rectangles(batch: Batch, kinds: Iterable[int] | None = None) -> list[tuple[Ints, Ints]]:
    """Each rectangle's sequences, and the indices of their tokens. `kinds` keeps sequences apart.

    A padded batch is one rectangle, which includes its padding: one prefill, or all decodes.
    """
    if shape := batch.shape:
        rows = np.arange(shape.tokens, dtype=np.int32).reshape(shape.sequences, -1)
        return [(np.arange(shape.sequences, dtype=np.int32), rows)]
    counts, alike = np.diff(batch.starts).tolist(), defaultdict(list)
    for index, key in enumerate(zip(counts, kinds or [0] * len(counts), strict=True)):
        alike[key].append(index)
    return [
        (
            np.array(members, np.int32),
            batch.starts[members, None] + np.arange(count, dtype=np.int32),
        )
        for (count, _), members in alike.items()
    ]


def token_order(all_rows: Iterable[Ints]) -> Ints:
    """The permutation that takes the rectangles' rows, end to end, back to the step's order."""
    return np.concatenate([rows.ravel() for rows in all_rows]).argsort().astype(np.int32)
