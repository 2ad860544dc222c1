"""The interface of a worker that consists of several ranks, and their common capabilities."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from core.errors import BackendError
from core.executor.memory import Pool
from core.plugin import Capabilities, Footprint, Graph, StepPlan, StepResult, Worker

T = TypeVar("T")
INVARIANCE_LEVELS = (False, "on_request", True)
"""Values of `batch_invariant`, weakest first."""


class DistributedWorker(Worker, ABC):
    """Takes the whole graph. Several steps may be in flight, and are collected in order.

    If it `overlaps`, only the last two can still be collected.
    """

    footprints: list[Footprint]
    """Each rank's footprint, set by `load`."""

    @abstractmethod
    def shard_graph(self, graph: Graph) -> list[Graph]:
        """Each rank's shard. Raises `ValueError` if the model cannot be sharded this way."""

    @abstractmethod
    def pools(self) -> list[Pool]:
        """The pools of memory that the ranks allocate from."""

    @abstractmethod
    def beside(self, name: str) -> Worker:
        """A worker for another model, unsharded, in the first rank. It closes with this one."""

    @abstractmethod
    def can_redraw(self) -> bool:
        """Whether the worker of every rank has `redraw`."""

    @abstractmethod
    def redraw(self, plan: StepPlan) -> Callable[[], StepResult]: ...

    @abstractmethod
    def check(self) -> None:
        """Raises `BackendError` if a rank has been lost."""


def total_footprint(parts: Sequence[Footprint]) -> Footprint:
    return Footprint(
        fixed=sum(part.fixed for part in parts),
        per_block=sum(part.per_block for part in parts),
        windows=dict(sum((Counter(part.windows) for part in parts), Counter[int]())),
    )


def common_capabilities(ranks: Sequence[Capabilities]) -> Capabilities:
    """What every rank can do. The nodes of a cluster may differ."""
    first = ranks[0]
    dtypes = _common(rank.dtypes for rank in ranks)
    block_sizes = _common(rank.block_sizes for rank in ranks)
    if not dtypes or block_sizes == () or any(rank.buckets != first.buckets for rank in ranks):
        offers = "; ".join(
            f"rank {index} has {rank.description}, {', '.join(rank.dtypes)}, buckets={rank.buckets}"
            for index, rank in enumerate(ranks)
        )
        raise BackendError(
            "The ranks need the same buckets, and a dtype and a block size in common; give every "
            f"node the same plugin and settings ({offers})"
        )
    description = " and ".join(dict.fromkeys(rank.description for rank in ranks))
    return replace(
        first,
        description=f"{len(ranks)} ranks of {description}" if len(ranks) > 1 else description,
        dtypes=dtypes,
        quantizations=_common(rank.quantizations for rank in ranks) or (),
        kv_cache_dtypes=_common(rank.kv_cache_dtypes for rank in ranks) or (),
        encodings=first.encodings.intersection(*(rank.encodings for rank in ranks)),
        keeps_quantized=all(rank.keeps_quantized for rank in ranks),
        ops=first.ops.intersection(*(rank.ops for rank in ranks)),
        runs_references=all(rank.runs_references for rank in ranks),
        declined_ops=first.declined_ops.union(*(rank.declined_ops for rank in ranks)),
        head_sizes=_common(rank.head_sizes for rank in ranks),
        block_sizes=block_sizes,
        default_max_num_seqs=min(rank.default_max_num_seqs for rank in ranks),
        default_max_num_batched_tokens=min(rank.default_max_num_batched_tokens for rank in ranks),
        max_scored_rows=min(rank.max_scored_rows for rank in ranks),
        min_microbatch_tokens=max(rank.min_microbatch_tokens for rank in ranks),
        mixed_batches=all(rank.mixed_batches for rank in ranks),
        batch_invariant=min((rank.batch_invariant for rank in ranks), key=INVARIANCE_LEVELS.index),
        overlaps=all(rank.overlaps for rank in ranks),
        prompt_lookup=all(rank.prompt_lookup for rank in ranks),
    )


def _common(offers: Iterable[tuple[T, ...] | None]) -> tuple[T, ...] | None:
    """The values in every offer, in the order of the first. None means any value."""
    limited = [offer for offer in offers if offer is not None]
    if not limited:
        return None
    everywhere = set(limited[0]).intersection(*limited)
    return tuple(value for value in limited[0] if value in everywhere)
