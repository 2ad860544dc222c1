"""The four parts of a backend. `T` is a torch tensor, or the handle of a native worker."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from core.graph.nodes import Graph
from core.graph.ops import Attention
from core.plugin.capabilities import Capabilities, Footprint, Memory, Settings
from core.plugin.step import Batch, Floats, Ints, StepPlan, StepResult
from core.weights.dtypes import DType

T = TypeVar("T")


class Worker(Protocol):
    """Runs a graph on a device. Core calls the methods in this order, one thread at a time.

    A worker may also have `size_groups(sizes: GroupSizes)`, which core calls just before `start`.
    Without it, windowed layers keep all their blocks, and recurrent models are refused.

    It may have `update_weights(changes: Mapping[Weight, Weight])`, which gives new values to
    weights of the loaded graph, between steps, and leaves the caches alone. Without it, or if it
    raises `NotImplementedError`, core closes the worker and loads a new one.

    One that `overlaps` may have `redraw(plan: StepPlan) -> Callable[[], StepResult]`, which draws
    again from the raw logits of the step begun last, with this plan's draws, history, biases and
    masks. The plan has that step's batch, rows and number of draws, and no placeholders in its
    history. It does not wait for the device. Its tokens replace the step's, also for the next
    step's placeholders, and core collects its result in place of the step's. Without it, no step
    begins while the token that a grammar or a bad word depends on is being sampled.
    """

    def capabilities(self) -> Capabilities: ...

    def memory(self) -> Memory: ...

    def load(self, graph: Graph, settings: Settings) -> Footprint: ...

    def start(self, blocks: int) -> None:
        """Allocate the KV cache, for block ids below `blocks`."""

    def step(self, plan: StepPlan) -> Callable[[], StepResult]:
        """Begin a step. Returns a function that waits for the result, which core may not call.

        A step that failed may be run again, so core never has it overwrite what it reads.
        """

    def close(self) -> None:
        """Free everything. May be called at any point, and more than once.

        Core then closes each of the `Parts` that has a `close`, unless the worker has done so.
        """


class CacheTensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType | Literal["uint8"]


class AttentionBackend(Protocol[T]):
    """Owns the layout of the KV cache. Core owns the block ids, and the worker the memory.

    It may also have `attend_written(op, q, cache, meta)`, which is `attend` without the write. A
    `TorchWorker` calls it for a layer that shares the cache of an earlier one. With
    `attend_ahead(op, q, k, v, ahead, cache, meta)`, it also runs `LookaheadAttention`, on the cache
    that it describes for `op.causal`. If its `meta` depends on the op, it has `preparer(op)` in
    place of `prepare`, as a `core.reference.CachedKernel` does.
    """

    def cache(self, op: Attention, blocks: int, settings: Settings) -> tuple[CacheTensor, ...]:
        """Describe one layer's KV cache tensors, which the worker allocates as zeros."""

    def prepare(self, batch: Batch) -> tuple[NDArray[Any], ...]:
        """Build a step's metadata on the host. The worker moves it to the device, as `meta`."""

    def attend(
        self, op: Attention, q: T, k: T, v: T, cache: tuple[T, ...], meta: tuple[T, ...]
    ) -> T:
        """Write k and v into the cache, then attend. q is [tokens, heads * head_size]."""


class GeneratorFactory(Protocol):
    def noise(self, seeds: NDArray[np.uint64], positions: Ints, count: int) -> Floats:
        """[rows, count] Gumbel noise. Each row is a pure function of its seed and position."""


class Communicator(Protocol[T]):
    """Collectives among the ranks of a model. None of them modifies its input."""

    def all_reduce(self, x: T) -> T:
        """The sum over `Rank.group`, bit-identical on every rank.

        With `Capabilities.batch_invariant`, a row's sum must not depend on the rest of its batch.
        """

    def all_gather(self, x: T) -> T:
        """Concatenate the columns of every rank in `Rank.group`, in rank order."""

    def send(self, x: T, rank: int) -> None:
        """Send to `rank`, this rank's peer in the next stage. May block until it receives."""

    def receive(self, like: T, rank: int) -> T:
        """Receive the tensor that `rank` sends, which has the shape and dtype of `like`."""

    def close(self) -> None:
        """Called once: after the worker's `close`, or when the worker could not be made."""


@dataclass(frozen=True, kw_only=True)
class Rank:
    """A worker's place among those that run one model."""

    index: int = 0
    size: int = 1
    stages: int = 1
    """The number of pipeline stages. Each has `size // stages` consecutive ranks."""
    rendezvous: str = ""
    """A `file://` or `tcp://` URL, unique to these ranks, as torch's `init_method` takes it."""
    hosts: tuple[str, ...] = ()
    """The IP address of each rank. Empty if all are on this host: then use only loopback."""
    local_index: int = 0
    """Which of this host's devices to take. It counts the ranks of other replicas too."""
    local_size: int = 1
    """How many workers divide this host's devices among them."""
    devices: tuple[str, ...] = ()
    """If a cluster allotted the devices of this host: their ids, by `local_index`."""

    @property
    def group(self) -> range:
        """The ranks of this pipeline stage: the tensor-parallel group."""
        count = self.size // self.stages
        first = self.index - self.index % count
        return range(first, first + count)

    @property
    def samples(self) -> bool:
        """Whether core uses this rank's `StepResult`. True for the last stage's first rank."""
        return self.index == self.size - len(self.group)


@dataclass(frozen=True, kw_only=True)
class Parts:
    """What a worker is made from."""

    rank: Rank
    # `Any` stands for None, so that a plugin that has an attention backend need not check for it.
    attention: AttentionBackend[Any] | Any
    """None if `Backend.attention` is None."""
    generator: GeneratorFactory
    communicator: Communicator[Any] | None
    """None if the model runs on a single rank."""
