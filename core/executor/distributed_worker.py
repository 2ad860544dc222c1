"""A worker that is really several ranks, and what they can do together."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from core.errors import BackendError
from core.executor.memory import Pool
from core.plugin import Capabilities, Footprint, Graph, Worker

T = TypeVar("T")
PROMISES = (False, "on_request", True)
"""Values of `batch_invariant`, weakest first."""


class DistributedWorker(Worker, ABC):
    """Takes the whole graph. Several steps may be in flight, and are collected in order."""

    footprints: list[Footprint]
    """Of each rank, once loaded."""

    @abstractmethod
    def divide(self, graph: Graph) -> list[Graph]:
        """Each rank's share. Raises `ValueError` if there is no such split."""

    @abstractmethod
    def pools(self) -> list[Pool]:
        """The memories that the ranks draw on."""

    @abstractmethod
    def check(self) -> None:
        """Raises `BackendError` if a rank has been lost."""


def total_footprint(parts: Sequence[Footprint]) -> Footprint:
    return Footprint(
        fixed=sum(part.fixed for part in parts), per_block=sum(part.per_block for part in parts)
    )


def common_capabilities(each: Sequence[Capabilities]) -> Capabilities:
    """What every rank can do. The nodes of a cluster may differ."""
    first = each[0]
    dtypes = _common(capabilities.dtypes for capabilities in each)
    block_sizes = _common(capabilities.block_sizes for capabilities in each)
    if (
        not dtypes
        or block_sizes == ()
        or any(capabilities.buckets != first.buckets for capabilities in each)
    ):
        offers = "; ".join(
            f"rank {index} has {capabilities.description}, {', '.join(capabilities.dtypes)}, buckets={capabilities.buckets}"
            for index, capabilities in enumerate(each)
        )
        raise BackendError(
            "The ranks need the same buckets, and a dtype and a block size in common; give every "
            f"node the same plugin and settings ({offers})"
        )
    description = " and ".join(dict.fromkeys(capabilities.description for capabilities in each))
    return replace(
        first,
        description=f"{len(each)} ranks of {description}" if len(each) > 1 else description,
        dtypes=dtypes,
        quantizations=_common(capabilities.quantizations for capabilities in each) or (),
        kv_cache_dtypes=_common(capabilities.kv_cache_dtypes for capabilities in each) or (),
        keeps_quantized=all(capabilities.keeps_quantized for capabilities in each),
        ops=first.ops.intersection(*(capabilities.ops for capabilities in each)),
        head_sizes=_common(capabilities.head_sizes for capabilities in each),
        block_sizes=block_sizes,
        default_max_num_seqs=min(capabilities.default_max_num_seqs for capabilities in each),
        default_max_num_batched_tokens=min(
            capabilities.default_max_num_batched_tokens for capabilities in each
        ),
        max_scored_rows=min(capabilities.max_scored_rows for capabilities in each),
        min_microbatch_tokens=max(capabilities.min_microbatch_tokens for capabilities in each),
        mixed_batches=all(capabilities.mixed_batches for capabilities in each),
        batch_invariant=min(
            (capabilities.batch_invariant for capabilities in each), key=PROMISES.index
        ),
        overlaps=all(capabilities.overlaps for capabilities in each),
    )


def _common(offers: Iterable[tuple[T, ...] | None]) -> tuple[T, ...] | None:
    """In the order of the first. None stands for anything."""
    limited = [offer for offer in offers if offer is not None]
    if not limited:
        return None
    everywhere = set(limited[0]).intersection(*limited)
    return tuple(value for value in limited[0] if value in everywhere)
