"""Compares a projection's kernel with the references of the nodes that it replaces."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from core.plugin import SPARE_BLOCK, Batch, Node, Pick, Rope, Shape
from core.reference.attention import TorchAttention
from core.reference.compact import Compact
from core.reference.device_weights import Constants, Held
from core.reference.fusion import KernelCall, unfused
from core.reference.kernel_checks import KernelChecker, copies_of, differ
from core.reference.kernel_trials import FP8_TOLERANCE, Fault, as_slice, find_fault, random_values
from core.reference.kernels import KERNELS
from core.reference.kv_storage import spoiled
from core.reference.preparers import own_prepare
from core.reference.projections import Projection, ShortKernel

Weights = Mapping[Any, list[Held | None]]


def weights_for(op: Projection, constants: Constants) -> Weights:
    product = constants.of(op.linears if len(op.linears) > 1 else op.linears[0])
    norms = filter(None, (op.norm, *op.head_norms))
    return {op.linears: product} | {norm: constants.of(norm) for norm in norms}


def bound(kernel: ShortKernel, op: Projection, weights: Weights) -> Callable[..., Any]:
    given = {
        part: [x.packed if isinstance(x, Compact) else x for x in own]
        for part, own in weights.items()
    }
    return kernel.bind(op, given)


def operands(
    op: Projection, inputs: Sequence[Tensor], rows: Any, angles: Any, cache: Any, meta: Any
) -> dict[str, Any]:
    """What the kernel takes by keyword."""
    named = {}
    if op.picks:
        named["rows"] = rows
    if op.sums:
        named["addend"] = inputs[1]
    if op.adds:
        named["residual"] = inputs[-1]
    if op.rope is not None:
        named["cos"], named["sin"] = angles
    if op.attention is not None:
        named["cache"], named["meta"] = cache, meta
    return named


class ProjectionTrial:
    """A step of as many rows as the kernel takes, and then one of a single token."""

    def __init__(
        self, kernel: ShortKernel, sliced: Container[Node], checker: KernelChecker, attention: Any
    ) -> None:
        self._kernel, self._sliced = kernel, sliced
        self._checker, self._settings = checker, checker.settings
        self._backends = TorchAttention(), attention
        self._device, self._rng = checker.capabilities.device, np.random.default_rng(0)

    def first_fault(self, call: KernelCall) -> Fault | None:
        op, settings = call.op, self._settings
        weights = weights_for(op, self._checker.constants)
        copies = {part: copies_of(own) for part, own in weights.items()}
        run, batches = bound(self._kernel, op, copies), list(self._batches(op))
        caches: list[Any] = [(), ()]
        if op.attention:
            blocks = 1 + int(batches[0].block_table.max())
            layouts = (each.cache(op.attention, blocks, settings) for each in self._backends)
            caches = [spoiled(layout, self._device) for layout in layouts]
        for batch in batches:
            case = f"on {len(batch.tokens)} rows of {_parts(op)} in {settings.dtype}"
            if fault := self._fault(run, call, batch, caches, case):
                return fault
        if any(differ(weights[part], copies[part]) for part in weights):
            return Fault(f"overwrote a weight {case}", repeatable=True)
        return None

    def _fault(
        self, run: Callable[..., Any], call: KernelCall, batch: Batch, caches: list[Any], case: str
    ) -> Fault | None:
        op, settings, count = call.op, self._settings, len(batch.tokens)
        values = {node: self._random(count, node.width) for node in call.inputs}
        inputs = [as_slice(values[x]) if x in self._sliced else values[x] for x in call.inputs]
        rows = self._upload(self._rng.integers(count, size=-(-count // 2), dtype=np.int32))
        angles = []
        if op.rope:
            places = self._upload(self._rng.integers(settings.max_model_len, size=count))
            angles = [x.index_select(0, places) for x in self._checker.constants.tables[op.rope]]

        value = functools.partial(self._value, values, rows, angles)
        results = call.outputs[: len(call.outputs) - op.sums]
        metas = [self._meta(each, op, batch) for each in self._backends]
        if op.attention:
            q, k, v = map(value, results[0].inputs)
        expected = q if op.attention else torch.cat([value(node) for node in results], 1)
        wanted = (expected, value(call.outputs[-1])) if op.sums else expected
        given = copies_of(inputs)
        named = operands(op, given, rows, angles, caches[1], metas[1])
        if fault := find_fault(lambda: run(given[0], **named), wanted, settings, case):
            return fault
        if differ(inputs, given):
            return Fault(f"overwrote an input {case}", repeatable=True)
        if not op.attention:
            return None

        # The cache is read by a mild query. A model's own may turn a key's last bit into any error.
        size = k.float().nan_to_num(0, 0, 0).square().mean().sqrt().clamp(min=1e-3)
        sharpness = op.attention.scale * op.attention.head_size**0.5
        probe, real = (self._random(*q.shape) / (size * sharpness)).to(q.dtype), batch.starts[-1]
        reference, backend = self._backends
        return find_fault(
            lambda: backend.attend_written(op.attention, probe, caches[1], metas[1])[:real],
            reference.attend(op.attention, probe, k, v, caches[0], metas[0])[:real],
            settings,
            f"in the cache, {case}",
            FP8_TOLERANCE if settings.kv_cache_dtype == "fp8" else 0,
        )

    def _value(
        self, known: dict[Node, Tensor], rows: Tensor, angles: list[Tensor], node: Node
    ) -> Tensor:
        """What the references give. `known` begins with the call's inputs."""
        if node not in known:
            inputs = [self._value(known, rows, angles, each) for each in node.inputs]
            extra = [rows] if isinstance(node.op, Pick) else angles * isinstance(node.op, Rope)
            reference = self._checker.in_slabs(KERNELS[node.op.name], unfused(node))
            known[node] = reference(node.op, *inputs, *extra, *self._checker.constants.of(node.op))
        return known[node]

    def _batches(self, op: Projection) -> Iterator[Batch]:
        """One sequence, on shuffled blocks. For attention, its second step has padding."""
        size, most = self._settings.block_size, self._kernel.rows
        count = min(most, self._settings.max_model_len - 1) if op.attention else most
        width, zero = count // size + 1, np.zeros(1, np.int32)
        table = self._rng.permutation(width)[None].astype(np.int32) + 1
        yield Batch(zero.repeat(count), np.array([0, count], np.int32), zero, table, size)
        rows = min(most, 2) if op.attention else 1
        table = np.pad(table, ((0, rows - 1), (0, 0)), constant_values=SPARE_BLOCK)
        starts = np.arange(rows + 1, dtype=np.int32).clip(max=1)
        cached, shape = np.pad(zero + count, (0, rows - 1)), Shape(rows, rows, width, rows)
        yield Batch(zero.repeat(rows), starts, cached, table, size, shape)

    def _meta(self, backend: Any, op: Projection, batch: Batch) -> tuple[Tensor, ...]:
        if not op.attention:
            return ()
        prepare = own_prepare(backend, op.attention) or backend.prepare
        return tuple(map(self._upload, prepare(batch)))

    def _random(self, rows: int, width: int) -> Tensor:
        return random_values(self._rng, (rows, width), self._settings, self._device)

    def _upload(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(np.array(array, order="C")).to(self._device)


def _parts(op: Projection) -> str:
    """Such as "rms_norm, linear 64 -> 128, silu"."""
    outputs = sum(each.weight.shape[0] for each in op.linears)
    before = ["pick"] * op.picks + ["add"] * op.sums + [each.name for each in [op.norm] if each]
    after = filter(None, (op.activation, *op.head_norms[:1], op.rope, op.attention))
    product = f"linear {op.linears[0].weight.shape[1]} -> {outputs}"
    return ", ".join([*before, product, *["add"] * op.adds, *(each.name for each in after)])
