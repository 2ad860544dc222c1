"""A torch worker's caches: the tensors of each layer, and the index arrays of each step."""

from __future__ import annotations

import logging
import math
from collections import Counter
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from core.plugin import (
    Attention,
    AttentionBackend,
    CacheTensor,
    ChunkedAttention,
    Graph,
    GroupSizes,
    Input,
    LatentAttention,
    LookaheadAttention,
    Node,
    Op,
    Paged,
    Settings,
    SinkAttention,
    State,
    StepPlan,
)
from core.reference.kv_storage import in_fp8
from core.reference.preparers import Prepare, own_prepare, reference_prepare

log = logging.getLogger(__name__)

ATTEND_AHEAD = "attend_ahead"

_ZERO = np.zeros(1, np.float32)


def backend_op(op: Op, backend: AttentionBackend[Any]) -> Attention | None:
    """If the attention backend runs `op`, the op whose cache it keeps for that."""
    if isinstance(op, LookaheadAttention) and hasattr(backend, ATTEND_AHEAD):
        return op.causal
    return op if isinstance(op, Attention) else None


def layer_cache(
    op: Op, backend: AttentionBackend[Any], blocks: int, sizes: GroupSizes, settings: Settings
) -> tuple[CacheTensor, ...]:
    """One layer's cache, if the full layers have `blocks` blocks."""
    cache = op.cache
    if isinstance(cache, State):
        slots = max(sizes.state_slots, 1)
        return tuple(CacheTensor((slots, *shape), "float32") for shape in cache.shapes)
    if not isinstance(cache, Paged):
        return ()
    blocks = sizes.windows.get(cache.window or 0, blocks)
    if attention := backend_op(op, backend):
        return backend.cache(attention, blocks, settings)
    return reference_cache(op, blocks, settings)


def reference_cache(op: Op, blocks: int, settings: Settings) -> tuple[CacheTensor, ...]:
    """The `Paged` cache of an op that no attention backend sees."""
    assert isinstance(op.cache, Paged)
    shapes = [(blocks, settings.block_size, width) for width in op.cache.widths]
    plain = tuple(CacheTensor(shape, settings.dtype) for shape in shapes)
    return in_fp8(plain, getattr(op, "kv_heads", 1)) if _holds_fp8(op, settings) else plain


def warn_of_unquantized_caches(graph: Graph, settings: Settings) -> None:
    names = {
        node.op.name
        for node, cache in graph.caches.items()
        if isinstance(cache, Paged) and node not in graph.attentions
        if not _holds_fp8(node.op, settings)
    }
    if names and settings.kv_cache_dtype != "auto":
        log.warning(
            "The cache of %s stays in %s, since its reference cannot read kv_cache_dtype=%r",
            *(", ".join(sorted(names)), settings.dtype, settings.kv_cache_dtype),
        )


def _holds_fp8(op: Op, settings: Settings) -> bool:
    """The reference of a model plugin's op expects plain tensors."""
    is_ours = type(op) in (SinkAttention, ChunkedAttention, LatentAttention, LookaheadAttention)
    return is_ours and settings.kv_cache_dtype == "fp8"


def block_bytes(
    owners: Mapping[Node, Node], backend: AttentionBackend[Any], settings: Settings
) -> Counter[int | None]:
    """By window, the bytes of one block over all the layers that have a cache of their own."""
    sizes: Counter[int | None] = Counter()
    for node in dict.fromkeys(owners.values()):
        if isinstance(cache := node.op.cache, Paged):
            for shape, dtype in layer_cache(node.op, backend, 1, GroupSizes(), settings):
                sizes[cache.window] += math.prod(shape) * getattr(torch, dtype).itemsize
    return sizes


class Section(NamedTuple):
    """Some of a step's arrays, which all the ops of one kind share."""

    prepare: Prepare | None = None
    """None for the attention backend's own `prepare`, and for an input."""
    window: int | None = None
    label: str | None = None
    """The named input, if it is one."""


class Sections:
    """Lays a step's arrays out as one flat tuple, which a device can capture.

    The length of a section varies from step to step. So each but the last follows a marker, an
    array of one element more than the section has arrays, which a tracer sees as a constant.
    """

    def __init__(
        self,
        graph: Graph,
        backend: AttentionBackend[Any],
        kernels: Mapping[str, object],
        pooled: Container[int],
    ) -> None:
        """`pooled` are the windows that have a pool of their own, and so a table."""
        self._backend, self._kernels, self._pooled = backend, kernels, pooled
        self._widths = graph.inputs
        wanted = (self._section_of(node.op) for node in graph.body)
        self._all = list(dict.fromkeys(filter(None, wanted)))
        if not self._all and not hasattr(backend, "preparer"):
            self._all = [Section()]

    def index(self, op: Op) -> int:
        """Which section `op` reads, or -1 for none."""
        return self._all.index(section) if (section := self._section_of(op)) else -1

    def arrays(self, plan: StepPlan) -> list[NDArray[Any]]:
        flat: list[NDArray[Any]] = []
        for place, section in enumerate(self._all):
            own = self._prepare(section, plan)
            flat += [np.zeros(len(own) + 1, np.int32), *own] if place < self.markers else own
        return flat

    @property
    def markers(self) -> int:
        return max(len(self._all) - 1, 0)

    def _section_of(self, op: Op) -> Section | None:
        if isinstance(op, Input):
            return Section(label=op.label)
        if not (cache := op.cache):
            return None
        window = cache.window if isinstance(cache, Paged) else None
        table = window if (window or 0) in self._pooled else None
        if backend_op(op, self._backend):
            return Section(own_prepare(self._backend, op), table)
        return Section(own_prepare(self._kernels.get(op.name), op) or reference_prepare(op), table)

    def _prepare(self, section: Section, plan: StepPlan) -> tuple[NDArray[Any], ...]:
        batch = plan.batch.for_window(section.window)
        if section.label is None:
            return (section.prepare or self._backend.prepare)(batch)
        shape = len(batch.tokens), self._widths[section.label]
        if (given := (plan.inputs or {}).get(section.label)) is None:
            return (np.ndarray(shape, np.float32, _ZERO, strides=(0, 0)),)
        values = np.zeros(shape, np.float32)
        values[: len(given)] = given
        return (values,)


def is_absent(array: NDArray[Any]) -> bool:
    """Whether one of a step's arrays is an input that the plan lacks: zeros, in no memory."""
    return array.base is _ZERO


def split_sections(tensors: tuple[Any, ...], markers: int) -> list[tuple[Any, ...]]:
    """Undo `Sections.arrays`, on the device."""
    sections, start = [], 0
    for _ in range(markers):
        stop = start + tensors[start].shape[0]
        sections.append(tensors[start + 1 : stop])
        start = stop
    return [*sections, tensors[start:]]
