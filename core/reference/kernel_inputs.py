"""The inputs on which a plugin's kernel is tried at load: random, but valid for its op."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from core.graph import ops
from core.plugin import (
    SPARE_BLOCK,
    SPARE_SLOT,
    Batch,
    CacheTensor,
    Capabilities,
    Node,
    Settings,
    Shape,
)
from core.reference.caches import reference_cache
from core.reference.device_weights import Constants
from core.reference.fusion import KernelCall
from core.reference.kernel_trials import MAX_CONTEXT, as_slice, random_values
from core.reference.kv_storage import spoiled
from core.reference.preparers import Prepare, reference_meta

CLOSE = 1e-6
"""Routing scores that differ by less than this share may swap places by float32's rounding."""


class Trial(NamedTuple):
    """One call of a kernel. Those of an op with a cache are successive steps."""

    inputs: list[Tensor]
    """All that the kernel takes before its weights."""
    batch: Batch | None = None


class TrialInputs:
    """Makes the trials of one call. The values of `sliced` nodes are not contiguous."""

    def __init__(
        self,
        call: KernelCall,
        sliced: Container[Node],
        constants: Constants,
        settings: Settings,
        capabilities: Capabilities,
    ) -> None:
        self._call, self._sliced, self._constants = call, sliced, constants
        self._settings, self._capabilities = settings, capabilities
        self._device, self._rng = capabilities.device, np.random.default_rng(0)
        self._cache = call.outputs[0].op.cache
        self._length = min(settings.max_model_len, MAX_CONTEXT)
        self._width = -(-self._length // settings.block_size)

    def __iter__(self) -> Iterator[Trial]:
        settings = self._settings
        if self._cache:
            for batch in self._steps():
                positions = [batch.positions()] if self._call.op.reads_positions else []
                inputs = self._values(len(batch.tokens), batch)
                yield Trial([*inputs, *map(self._upload, positions)], batch)
            return
        picked = self._call.outputs[0].picked
        full_step = settings.max_num_seqs if picked else settings.max_num_batched_tokens
        fewest = self._call.op.count if isinstance(self._call.op, ops.PickGroups) else 1
        for rows in sorted({max(n, fewest) for n in (1, 19, full_step)}):  # 19 fill no tile evenly.
            yield Trial([*self._values(rows), *self._indices(rows)])

    def new_cache(self) -> tuple[Tensor, ...]:
        """The op's cache tensors, if it has any: NaN but for the spare block or slot."""
        if isinstance(cache := self._cache, ops.State):
            layout = tuple(CacheTensor((5, *shape), "float32") for shape in cache.shapes)
        else:
            op, blocks = self._call.outputs[0].op, 1 + 2 * self._width
            layout = (
                reference_cache(op, blocks, self._settings) if isinstance(cache, ops.Paged) else ()
            )
        tensors = spoiled(layout, "cpu")
        for tensor in tensors:
            tensor[SPARE_SLOT if isinstance(cache, ops.State) else SPARE_BLOCK] = 0
        return tuple(tensor.to(self._device) for tensor in tensors)

    def meta(self, batch: Batch, prepare: Prepare | None) -> tuple[Tensor, ...]:
        """`prepare` is the kernel's own, if it has one."""
        arrays = prepare(batch) if prepare else reference_meta(self._call.outputs[0].op, batch)
        return tuple(map(self._upload, arrays))

    def _upload(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(np.array(array, order="C")).to(self._device)

    def _values(self, rows: int, batch: Batch | None = None) -> list[Tensor]:
        op, sources = self._call.op, self._call.inputs
        values = [
            random_values(self._rng, (rows, x.width), self._settings, self._device) for x in sources
        ]
        if isinstance(op, ops.Route):
            values[0] = _decisive_logits(op, values[0].cpu())
        elif isinstance(op, ops.RoutedExperts):
            values[1] = _routing_weights(op, values[1].cpu())
        elif isinstance(op, ops.Lora):
            values[2] = (torch.arange(rows) % (len(op.up) + 1))[:, None].to(values[2].dtype)
        elif isinstance(op, ops.ReplaceRows):
            values[2] = (values[2].cpu() > 0).to(values[2].dtype)
        elif isinstance(op, ops.AxialRope):
            values[1] = torch.from_numpy(self._rng.integers(-300, 300, (rows, op.axes))).float()
        elif isinstance(op, ops.LookaheadAttention | ops.RangeAttention):
            assert batch is not None
            values[3] = torch.from_numpy(_reach(op, batch))
        on_device = zip((x.to(self._device) for x in values), sources, strict=True)
        return [as_slice(x) if source in self._sliced else x for x, source in on_device]

    def _indices(self, rows: int) -> list[Tensor]:
        """What the kernel takes between its inputs and its weights."""
        op, context = self._call.op, self._settings.max_model_len

        def index(count: int, stop: int) -> Tensor:
            return self._upload(self._rng.integers(stop, size=count, dtype=np.int32))

        if isinstance(op, ops.Embed):
            end = op.table.shape[0] - op.offset
            return [index(rows, end + op.table.shape[0] if op.partial else end)]
        if isinstance(op, ops.Pick):
            return [index(3, rows)]
        if isinstance(op, ops.PickGroups):
            return [index(3, rows - op.count + 1)]
        if isinstance(op, ops.Rope):
            positions = index(rows, context)
            return [table.index_select(0, positions) for table in self._constants.tables[op]]
        return [index(rows, context)] if self._call.outputs[0].op.reads_positions else []

    def _steps(self) -> Iterator[Batch]:
        """Two sequences' prefills, chunks and decodes, batched and padded as the worker's are.

        The last step comes twice, since a kernel must leave what it reads as it was.
        """
        settings, buckets = self._settings, self._capabilities.buckets
        static = buckets is not None and not buckets.decode_only
        mixed = self._capabilities.mixed_batches and not static
        table = self._rng.permutation(2 * self._width).reshape(2, -1).astype(np.int32) + 1
        cached, slots = np.zeros(2, np.int32), np.array([[3, 1], [2, 4]], np.int32)
        chunk = max(min((self._length - 2) // 2, settings.max_num_batched_tokens - 2), 1)
        for counts in np.array([[chunk, 2], [chunk, 1], [1, 1]]):
            counts = np.minimum(counts, self._length - cached)
            members = np.flatnonzero(counts)
            together = settings.max_num_seqs > 1 and (mixed or counts.max() == 1)
            for own in [members] if together and len(members) else members[:, None]:
                starts = np.cumsum([0, *counts[own]], dtype=np.int32)
                tokens, size = np.zeros(starts[-1], np.int32), settings.block_size
                batch = Batch(tokens, starts, cached[own], table[own], size, state_slots=slots[own])
                if static or (buckets and len(tokens) == len(own)):
                    batch = _padded(batch)
                yield batch
                if not isinstance(self._cache, ops.WholeSequence):
                    cached[own], slots[own] = cached[own] + counts[own], slots[own, ::-1]
        yield batch


def _padded(batch: Batch) -> Batch:
    """A step of decodes with two more sequences, or a prefill with two more tokens."""
    assert batch.state_slots is not None
    (sequences, blocks), tokens = batch.block_table.shape, len(batch.tokens)
    empty = 2 if tokens == sequences else 0
    rows = (0, empty), (0, 0)
    return Batch(
        np.pad(batch.tokens, (0, 2)),
        np.pad(batch.starts, (0, empty), "edge"),
        np.pad(batch.cached, (0, empty)),
        np.pad(batch.block_table, rows, constant_values=SPARE_BLOCK),
        batch.block_size,
        Shape(sequences + empty, tokens + 2, blocks, sequences + empty),
        state_slots=np.pad(batch.state_slots, rows, constant_values=SPARE_SLOT),
    )


def _reach(op: ops.LookaheadAttention | ops.RangeAttention, batch: Batch) -> NDArray[np.float32]:
    """Cuts each sequence into runs whose tokens see each other."""
    size = op.longest if isinstance(op, ops.RangeAttention) else 5
    reach = np.zeros((len(batch.tokens), 2), np.float32)
    for start, stop in itertools.pairwise(batch.starts):
        own = np.arange(stop - start)
        reach[start:stop] = np.stack([own % size, np.minimum(size - 1 - own % size, own[::-1])], 1)
    return reach if isinstance(op, ops.RangeAttention) else reach[:, 1:].copy()


def _routing_weights(op: ops.RoutedExperts, values: Tensor) -> Tensor:
    """Zero all but `chosen` weights of a row, and in every fourth row one more."""
    ranks = values.float().abs().argsort(1, descending=True).argsort(1)
    kept = op.chosen - (torch.arange(len(values)) % 4 == 3).long()
    return torch.where(ranks < kept[:, None], values / 4, torch.zeros_like(values))


def _decisive_logits(op: ops.Route, logits: Tensor) -> Tensor:
    """Give some rows exact ties, and replace those in which rounding could choose the experts."""
    wide = logits.double()
    wide[1::4] = wide[1::4].round()
    scores = wide.softmax(1) if op.scoring == "softmax" else wide.sigmoid()
    bias = torch.from_numpy(op.bias.read_float32()).double() if op.bias else torch.zeros(1)
    ranking, margin = scores + bias, CLOSE * (scores.amax(1) + bias.abs().max())
    close = torch.zeros(len(logits), dtype=torch.bool)
    if op.chosen_groups < op.groups:
        grouped = ranking.reshape(len(logits), op.groups, -1)
        merits = grouped.topk(op.group_top).values.sum(2)
        # Sums of different terms can be equal here and differ in float32.
        close |= _is_close(merits, op.chosen_groups, op.group_top * margin, ties=op.group_top > 1)
        places = merits.sort(dim=1, descending=True, stable=True).indices.argsort(1)
        ranking = grouped.masked_fill(places[..., None] >= op.chosen_groups, -torch.inf).flatten(1)
    close |= _is_close(ranking, op.chosen, margin, ties=False)
    decisive = wide if close.all() else wide[~close]
    return decisive[torch.arange(len(logits)) % len(decisive)].to(logits.dtype)


def _is_close(values: Tensor, count: int, margin: Tensor, ties: bool) -> Tensor:
    """Whether a row's best `count` values lead the rest by under `margin`. `ties` count as such."""
    ordered = values.sort(dim=1, descending=True).values
    if ties:
        return (ordered[:, count - 1 : count] - ordered[:, count:] < margin[:, None]).any(1)
    gaps = (ordered - ordered[:, count - 1 : count]).abs()
    return ((gaps > 0) & (gaps < margin[:, None])).any(1)
