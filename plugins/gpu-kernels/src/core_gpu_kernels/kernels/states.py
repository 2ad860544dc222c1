"""The `meta` of the recurrent kernels. Its shapes depend only on a step's tokens and sequences."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from core.plugin import SPARE_BLOCK, SPARE_SLOT, BackendError, Batch
from core.reference import CachedKernel

CHUNK = 64
"""The most tokens that a scan takes at once, as matrix products."""
SHORT = 16
"""A sequence with more tokens in a step is long, and worth scanning in chunks."""


class Meta(NamedTuple):
    spans: Any
    """[sequences, 4]: first row, tokens, slot to read (or -1 for zeros) and slot to write."""
    places: Any
    """[tokens]: how many of its sequence's tokens precede each in this step, or -1 for padding."""
    long: Any
    """The number of long sequences, and then which they are, longest first."""
    chunks: Any
    """[chunks, 2]: the first row and the tokens of each chunk of those, and then zeros."""


def prepare(batch: Batch) -> tuple[NDArray[np.int32], ...]:
    tokens, sequences = len(batch.tokens), len(batch.cached)
    starts, counts = batch.starts[:-1], np.diff(batch.starts)
    spans = np.empty((sequences, 4), np.int32)
    spans[:, 0], spans[:, 1], spans[:, 2:] = starts, counts, _slots(batch)
    spans[batch.cached == 0, 2] = -1
    places = np.full(tokens, -1, np.int32)
    places[: batch.starts[-1]] = np.arange(batch.starts[-1]) - starts.repeat(counts)

    most = min(sequences, tokens // (SHORT + 1))
    long = np.zeros(1 + most, np.int32)
    chunks = np.zeros((max((tokens + most * (CHUNK - 1)) // CHUNK, 1), 2), np.int32)
    if count := np.count_nonzero(counts > SHORT):
        long[0], long[1 : 1 + count] = count, np.argsort(-counts, kind="stable")[:count]
        firsts = np.flatnonzero(places % CHUNK == 0)
        owners = batch.starts.searchsorted(firsts, "right") - 1
        sizes = np.minimum(counts[owners] - places[firsts], CHUNK)
        listed = np.stack([firsts, sizes], 1)[counts[owners] > SHORT]
        chunks[: len(listed)] = listed
    return Meta(spans, places, long, chunks)


def _slots(batch: Batch) -> NDArray[np.int32] | int:
    if batch.state_slots is not None:
        return batch.state_slots
    if (batch.block_table != SPARE_BLOCK).any():
        raise BackendError("A recurrent model cannot run a Batch without state_slots")
    return SPARE_SLOT


def with_states(launcher: Callable[..., Tensor], *settings: Any) -> CachedKernel:
    return CachedKernel(partial(launcher, *settings), lambda op: prepare)


@triton.jit
def span(spans, sequence, exists):
    """A row of `Meta.spans`, in 64 bits. A sequence that does not exist has no tokens."""
    fields = spans + 4 * sequence
    start, count = tl.load(fields, exists, 0), tl.load(fields + 1, exists, 0)
    read, write = tl.load(fields + 2, exists, 0), tl.load(fields + 3, exists, 0)
    return start.to(tl.int64), count, read.to(tl.int64), write.to(tl.int64)
