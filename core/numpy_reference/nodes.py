"""Running some or all of a graph's nodes on the host."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

import numpy as np

from core.graph.ops import Weights, as_tuple, weight_fields
from core.numpy_reference.attention import Cache
from core.numpy_reference.kernels import DEFINITIONS, NUMPY_OPS
from core.numpy_reference.ops import Array, Kernel
from core.plugin import (
    AllGather,
    AllReduce,
    Communicator,
    Embed,
    Footprint,
    Graph,
    GroupSizes,
    Input,
    Node,
    Op,
    Output,
    Paged,
    Pick,
    PickGroups,
    Receive,
    Rope,
    Send,
    Settings,
    State,
    StepPlan,
    Weight,
)
from core.plugin.step import Ints


class NumpyNodes:
    """Runs `nodes` of `graph` by their numpy definitions, and holds their weights and caches.

    A worker makes one in `load`, for the nodes that it has no kernel for, and drops it in `close`.

    Args:
        communicator: Takes numpy arrays. Needed if `nodes` include collectives.
        kernels: By op name, functions that replace those of `DEFINITIONS` or add to them.
    """

    def __init__(
        self,
        graph: Graph,
        nodes: Iterable[Node],
        settings: Settings,
        communicator: Communicator[Array] | None = None,
        kernels: Mapping[str, Kernel] | None = None,
    ) -> None:
        nodes = list(nodes)
        self._kernels = {**DEFINITIONS, **(kernels or {})}
        if lacking := {node.op.name for node in nodes} - NUMPY_OPS - self._kernels.keys():
            raise NotImplementedError(
                f"There is no numpy definition of {', '.join(sorted(lacking))}; give a kernel for "
                "it, or leave it out of Capabilities.ops"
            )
        self._communicator, self._block_size = communicator, settings.block_size
        self._owners = {node: graph.cache_owners[node] for node in nodes if node in graph.caches}
        self._caches: dict[Node, Cache] = {}
        self._arrays: dict[Weights, Array] = {}
        self._places: dict[Weight, list[Array]] = defaultdict(list)
        """Each array that holds a weight, or that part of a stack."""
        self._weights = {
            node: [
                self._read(field) if field else None for field in weight_fields(node.op).values()
            ]
            for node in nodes
        }

    @property
    def footprint(self) -> Footprint:
        """Their weights and their paged caches. `working_bytes` gives the rest of `fixed`."""
        by_window: Counter[int | None] = Counter()
        for owner in set(self._owners.values()):
            if isinstance(cache := owner.op.cache, Paged):
                by_window[cache.window] += 4 * self._block_size * sum(cache.widths)
        return Footprint(
            fixed=sum(array.nbytes for array in self._arrays.values()),
            per_block=by_window.total(),
            windows={window: size for window, size in by_window.items() if window},
        )

    def start(self, blocks: int, sizes: GroupSizes) -> None:
        """Allocate the caches, from what core gave the worker's `start` and `size_groups`."""
        self._caches = {}
        for owner in set(self._owners.values()):
            shapes: list[tuple[int, ...]] = []
            if isinstance(cache := owner.op.cache, Paged):
                count = sizes.windows.get(cache.window or 0, blocks)
                shapes = [(count, self._block_size, width) for width in cache.widths]
            elif isinstance(cache, State):
                shapes = [(max(sizes.state_slots, 1), *shape) for shape in cache.shapes]
            self._caches[owner] = tuple(np.zeros(shape, np.float32) for shape in shapes)

    @np.errstate(all="ignore")  # As on any device, NaN and infinity are values like others.
    def run(self, node: Node, inputs: Iterable[Array], plan: StepPlan) -> Array:
        """The value of `node` in this step, given the float32 values of `node.inputs`."""
        op, batch, inputs = node.op, plan.batch, list(inputs)
        if isinstance(op, Output):
            return inputs[0]
        if isinstance(op, Input | Receive):
            value = np.zeros((len(batch.tokens), node.width), np.float32)
            if isinstance(op, Receive):
                return self._peers.receive(value, op.rank)
            if (given := (plan.inputs or {}).get(op.label)) is not None:
                value[: len(given)] = given
            return value
        if isinstance(op, Send):
            self._peers.send(inputs[0], op.rank)
            return inputs[0]
        if isinstance(op, AllReduce):
            return self._peers.all_reduce(inputs[0])
        if isinstance(op, AllGather):
            return self._peers.all_gather(inputs[0])[:, : op.width]
        arguments = *inputs, *_indices(op, plan), *self._weights[node]
        if (cache := op.cache) is None:
            return self._kernels[op.name](op, *arguments)
        batch = batch.for_window(cache.window) if isinstance(cache, Paged) else batch
        return self._kernels[op.name](op, *arguments, self._caches[self._owners[node]], batch)

    def update_weights(self, changes: Mapping[Weight, Weight]) -> None:
        """Write new values in place. Weights that none of its nodes has are passed over."""
        for old, new in changes.items():
            for place in self._places.get(old, ()):
                _fill(place, new)

    @property
    def _peers(self) -> Communicator[Array]:
        if self._communicator is None:
            raise ValueError("These nodes include a collective; give NumpyNodes the communicator")
        return self._communicator

    def _read(self, field: Weights) -> Array:
        if field not in self._arrays:
            weights = as_tuple(field)
            stack = np.empty((len(weights), *weights[0].shape), np.float32)
            for place, weight in zip(stack, weights, strict=True):
                _fill(place, weight)
                self._places[weight].append(place)
            self._arrays[field] = stack if isinstance(field, tuple) else stack[0]
        return self._arrays[field]


def _fill(array: Array, weight: Weight) -> None:
    for first, strip in weight.strips():
        array[first : first + strip.shape[0]] = strip.read_float32()


def _indices(op: Op, plan: StepPlan) -> tuple[Ints, ...]:
    """The tokens, positions or rows, if the op reads them."""
    if isinstance(op, Embed) and op.by == "token":
        return (plan.batch.tokens,)
    if isinstance(op, Embed | Rope) or op.reads_positions:
        return (plan.batch.positions(),)
    return (plan.rows,) if isinstance(op, Pick | PickGroups) else ()
