"""Checks a plugin's optional kernels against the reference at load, on the model's own shapes."""

from __future__ import annotations

import logging
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, is_dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from core.errors import suggestion
from core.graph import ops
from core.plugin import (
    AttentionBackend,
    Batch,
    Capabilities,
    Graph,
    LookaheadAttention,
    Node,
    Settings,
    Weight,
)
from core.reference.caches import ATTEND_AHEAD
from core.reference.compact import Compact
from core.reference.device_weights import Constants, Held, tensors_of
from core.reference.fingerprint import fingerprint
from core.reference.fusion import FUSED, MERGED_LINEAR, ROPE_ATTEND, KernelCall, calls_of
from core.reference.kernel_inputs import TrialInputs
from core.reference.kernel_trials import Fault, as_slice, check_attention, find_fault, spans
from core.reference.kernels import KERNELS, references
from core.reference.ops import Kernel
from core.reference.preparers import CachedKernel, Prepare, own_prepare
from core.reference.projections import PROJECTIONS
from core.reference.slabs import in_slabs
from core.utils import disk_cache

log = logging.getLogger(__name__)

REFERENCES: Mapping[str, Kernel] = {**FUSED, **KERNELS}
"""In checking order. Fused kernels come first, since they decide which plain calls remain."""
QUANTIZED: Mapping[str, str] = {
    "linear": "quantized_linear",
    MERGED_LINEAR: "quantized_linear",
    "experts": "quantized_experts",
    "routed_experts": "quantized_routed_experts",
}
"""For a kernel, the name of its like that takes each matrix as a `Packed`."""


@dataclass(frozen=True)
class KernelChecker:
    """Tries kernels on the weights of one loaded model."""

    constants: Constants
    settings: Settings
    capabilities: Capabilities

    @property
    def is_invariant(self) -> bool:
        return self.settings.batch_invariant or self.capabilities.batch_invariant is True

    def in_slabs(self, kernel: Kernel, call: KernelCall) -> Kernel:
        """`kernel` as it serves `call`, whose weights may have to be expanded for it."""
        return in_slabs(kernel, call.op, self.constants.of(call.op), self.is_invariant)

    def rejection_reason(
        self,
        kernel: Kernel,
        calls: Sequence[KernelCall],
        every: Sequence[KernelCall],
        adapted: Kernel | None = None,
    ) -> str | None:
        """Why `kernel` cannot serve `calls`, which are among `every`, or None if it can.

        It is run as `adapted` if that is given, or else in slabs. The answer is cached on disk.
        """
        constants, settings, capabilities = self.constants, self.settings, self.capabilities
        if kernel is REFERENCES.get(calls[0].name) and not adapted:
            return None
        sliced = sliced_nodes(every)
        cases = {case_of(call, sliced, constants.of(call.op)): call for call in calls}
        op = calls[0].outputs[0].op
        code = fingerprint(kernel), fingerprint(type(op).reference)  # A model plugin's may change.

        def fault_in(call: KernelCall) -> Fault | None:
            trials = TrialInputs(call, sliced, constants, settings, capabilities)
            served, prepare = adapted or self.in_slabs(kernel, call), own_prepare(kernel, call.op)
            return self._first_fault(served, prepare, call, trials)

        return self.verdict(code, cases, fault_in)

    def verdict(
        self,
        code: object,
        cases: Mapping[str, KernelCall],
        fault_in: Callable[[KernelCall], Fault | None],
    ) -> str | None:
        """The reason of the first fault in `cases`, which is cached on disk under their keys."""
        settings, capabilities = self.settings, self.capabilities
        device = (capabilities.device, capabilities.description, torch.__version__)
        limits = (settings.max_model_len, settings.max_num_seqs, settings.max_num_batched_tokens)
        layout = settings.block_size, settings.kv_cache_dtype
        is_cached = any(call.outputs[0].op.cache for call in cases.values())
        steps = is_cached and (layout, capabilities.mixed_batches, capabilities.buckets)
        key = (code, device, settings.dtype, limits, steps, list(cases))
        match disk_cache.get("kernels", key):
            case {"passed": True}:
                return None
            case {"passed": False, "reason": str(reason)}:
                folder = disk_cache.cache_folder() / "kernels"
                return f"{reason} (cached; delete {folder} to try it again)"

        for call in cases.values():
            if fault := fault_in(call):
                if fault.repeatable:
                    disk_cache.put("kernels", key, {"passed": False, "reason": fault.reason})
                return fault.reason
        disk_cache.put("kernels", key, {"passed": True})
        return None

    def _first_fault(
        self, kernel: Kernel, prepare: Prepare | None, call: KernelCall, trials: TrialInputs
    ) -> Fault | None:
        """Only outputs are compared. Each side has its own cache, whose errors show later."""
        reference = self.in_slabs(REFERENCES.get(call.name) or type(call.op).reference, call)
        caches, settings = (trials.new_cache(), trials.new_cache()), self.settings

        def run(function: Kernel, which: int, arguments: list[Any], batch: Batch | None) -> Any:
            if batch is None:
                return function(call.op, *arguments)
            meta = trials.meta(batch, (None, prepare)[which])
            result = function(call.op, *arguments, caches[which], meta)
            return result[: int(batch.starts[-1])] if len(result) == len(batch.tokens) else result

        for inputs, batch in trials:
            arguments = [*inputs, *self.constants.of(call.op)]
            shapes = [list(x.shape) for x in inputs]
            case = f"on {spans(batch) if batch else f'inputs of {shapes}'} in {settings.dtype}"
            expected = run(reference, 0, arguments, batch)
            # Copy the weights too: a kernel that wrote to them would corrupt the model.
            copies = copies_of(arguments)
            if fault := find_fault(
                partial(run, kernel, 1, copies, batch), expected, settings, case
            ):
                return fault
            if differ(arguments, copies):
                return Fault(f"overwrote an input {case}", repeatable=True)
        return None


def checked_kernels(
    offered: Mapping[str, Kernel],
    graph: Graph,
    checker: KernelChecker,
    attention: AttentionBackend[Tensor],
) -> tuple[dict[str, Kernel], dict[str, str]]:
    """The kernels to run, fused ones included, and the reason for each that was rejected."""
    settings, capabilities = checker.settings, checker.capabilities
    known = [*REFERENCES, *QUANTIZED.values(), *PROJECTIONS]
    for name in offered:
        if name not in known and name not in capabilities.ops:  # A model plugin's op is named.
            raise ValueError(
                f"There is no op {name!r} to give a kernel for{suggestion(name, known)}"
            )
    kernels, rejected = references(graph), {}
    if attend_ahead := getattr(attention, ATTEND_AHEAD, None):  # Like `attend`, it has no fallback.
        kernels[LookaheadAttention.name] = attend_ahead
        offered = {name: each for name, each in offered.items() if name != LookaheadAttention.name}
    trials = {name: offered[name] for name in {**FUSED, **kernels} if name in offered}
    if rope_attend := getattr(attention, ROPE_ATTEND, None):
        trials = {ROPE_ATTEND: rope_attend} | trials

    for name, kernel in trials.items():
        every = calls_of(graph, {*kernels, name})
        if not (calls := [call for call in every if call.name == name]):
            continue
        if name == ROPE_ATTEND:
            pairs = dict.fromkeys((call.op, call.rope) for call in calls)
            device = capabilities.device
            faults = (check_attention(attention, op, settings, device, rope) for op, rope in pairs)
            reason = next(filter(None, faults), None)
        else:
            reason = checker.rejection_reason(kernel, calls, every)
        if reason and settings.batch_invariant and name in kernels:
            raise ValueError(
                f"The device's {name} kernel {reason}. The reference that would replace it is not "
                "batch-invariant; to run with it, set batch_invariant=False"
            )
        if reason:
            rejected[name] = reason
            report_rejection(name, kernel, reason)
        else:
            kernels[name] = kernel
    return kernels | _without_references(offered, graph), rejected


def report_rejection(name: str, kernel: Kernel, reason: str) -> None:
    function = kernel.run if isinstance(kernel, CachedKernel) else kernel
    function = getattr(function, "func", function)  # Unwraps a functools.partial.
    label = getattr(function, "__qualname__", repr(kernel))
    # The conformance suite matches this record's prefix and reads its arguments.
    log.warning("Using the reference for %s: the kernel %s %s", name, label, reason)


def _without_references(offered: Mapping[str, Kernel], graph: Graph) -> dict[str, Kernel]:
    """The kernels of a model plugin's ops that have no reference to be compared with."""
    names = sorted({node.op.name for node in graph.nodes if not node.op.reference} - ops.OPS)
    for name in names:
        if name not in offered:
            raise ValueError(
                f"The device names {name} in Capabilities.ops, but offers no kernel for it, and "
                "the op has no reference; offer one, or leave the name out"
            )
        log.warning("The %s kernel runs unchecked, since its op has no reference", name)
    return {name: offered[name] for name in names}


def sliced_nodes(calls: Sequence[KernelCall]) -> set[Node]:
    """The nodes whose values are column slices."""
    return {node for call in calls if call.name == MERGED_LINEAR for node in call.outputs}


def case_of(call: KernelCall, sliced: Container[Node], weights: Sequence[Held | None]) -> str:
    """A key that is equal for calls that differ only in the values of their weights."""
    inputs = [(source.width, source in sliced) for source in call.inputs]
    return repr((call.name, _shapes(call.op), inputs, call.outputs[0].picked, _forms(weights)))


def _shapes(value: Any) -> Any:
    if isinstance(value, Weight):
        return value.shape
    if is_dataclass(value):
        value = tuple(vars(value).values())
    return [_shapes(each) for each in value] if isinstance(value, tuple) else value


def _forms(weights: Sequence[Held | None]) -> list[Any]:
    """What else decides the code that runs: how the weights are held, and the size of a slab."""
    return [
        (w.step, w.packed and w.packed.encoding, [x.shape for x in w.tensors])
        for w in weights
        if isinstance(w, Compact)
    ]


def copies_of(arguments: Sequence[Held | None]) -> list[Any]:
    return [None if x is None else _copy(x) for x in arguments]


def differ(arguments: Sequence[Held | None], copies: Sequence[Held | None]) -> bool:
    return any(map(_differ, tensors_of(arguments), tensors_of(copies)))


def _copy(x: Held) -> Held:
    """A copy of `x` that is still a non-contiguous column slice if `x` is one."""
    if isinstance(x, Compact) or x.dim() != 2 or x.stride(0) == x.shape[1]:
        return x.clone()
    return as_slice(x)


def _differ(a: Tensor, b: Tensor) -> bool:
    """Compares on the device, to avoid copying a weight to the host. NaN equals NaN here."""
    return a.shape != b.shape or bool(((a != b) & ((a == a) | (b == b))).any().cpu())
