"""Lets a kernel or an attention backend choose the index arrays that an op gets as `meta`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray
from torch import Tensor

from core.plugin import Batch, Op, Paged, State
from core.reference.encoder import prepare_sequences
from core.reference.ops import Kernel
from core.reference.paged import prepare_pages
from core.reference.recurrent import prepare_states

Prepare = Callable[[Batch], tuple[NDArray[Any], ...]]


@dataclass(frozen=True)
class CachedKernel:
    """A kernel for an op with a cache, whose `meta` is its own and not core's rectangles.

    `preparer(op)` gives a hashable function from the `Batch`, as the op's window sees it, to the
    arrays. It runs on the host, once a step for all the ops whose functions are equal.
    """

    run: Kernel
    preparer: Callable[[Any], Prepare]

    def __call__(self, *arguments: Any) -> Tensor:
        return self.run(*arguments)


def own_prepare(runner: object, op: Op) -> Prepare | None:
    """What makes the `meta` of `op`, if `runner`, its kernel or attention backend, has a say."""
    preparer = getattr(runner, "preparer", None)
    return preparer(op) if preparer else None


def reference_prepare(op: Op) -> Prepare:
    """What makes the `meta` of the reference of an op with a cache."""
    if isinstance(op.cache, Paged):
        return _Pages(op.cache.window)
    return prepare_states if isinstance(op.cache, State) else prepare_sequences


def reference_meta(op: Op, batch: Batch) -> tuple[NDArray[Any], ...]:
    """The rectangles that the reference of an op with a cache takes as `meta`."""
    return reference_prepare(op)(batch)


@dataclass(frozen=True)
class _Pages:
    window: int | None

    def __call__(self, batch: Batch) -> tuple[NDArray[Any], ...]:
        return prepare_pages(batch, self.window)
