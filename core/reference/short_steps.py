"""Settles the calls of a short step: each projection that passes a trial, and the rest as usual."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from core.plugin import Graph, Node
from core.reference.fingerprint import fingerprint
from core.reference.fusion import MERGED_LINEAR, Fusion, KernelCall, calls_of
from core.reference.kernel_checks import (
    REFERENCES,
    KernelChecker,
    case_of,
    report_rejection,
    sliced_nodes,
)
from core.reference.ops import Kernel
from core.reference.program import ATTEND_WRITTEN
from core.reference.projection_trials import ProjectionTrial, bound, operands, weights_for
from core.reference.projections import PROJECTIONS, QKV_PROJECTION, Matcher, ShortKernel
from core.reference.quantized_kernels import DECLINED
from core.reference.slabs import is_compact

Calls = Mapping[KernelCall, Kernel | None]


@dataclass(frozen=True)
class ShortSteps:
    rows: int
    kernels: Calls
    """Every call of such a step, in order."""

    def serves(self, tokens: int, picked: int) -> bool:
        return tokens <= self.rows and 0 < picked <= self.rows


def short_steps(
    offered: Mapping[str, Any],
    graph: Graph,
    usual: Calls,
    packed: Container[Any],
    checker: KernelChecker,
    attention: Any,
) -> tuple[ShortSteps | None, dict[str, str]]:
    """The short steps, if any projection serves; and by name, why a kernel was rejected.

    `usual` are the calls of any other step, and a kernel reads the weights of `packed` ops as such.
    """
    kernels = {name: offered[name] for name in PROJECTIONS if name in offered}
    for name, kernel in kernels.items():
        if not isinstance(kernel, ShortKernel):
            raise ValueError(f"The {name} kernel must be a ShortKernel, not {kernel!r}")
    if QKV_PROJECTION in kernels and not hasattr(attention, ATTEND_WRITTEN):
        raise ValueError(f"A {QKV_PROJECTION} needs an attention backend with {ATTEND_WRITTEN}")
    if not kernels or checker.is_invariant:  # A row's bits would depend on the size of its step.
        return None, {}

    matcher, sliced = Matcher(graph, kernels), sliced_nodes(list(usual))
    fusions: list[Fusion] = []
    taken: set[Node] = set()
    served: dict[KernelCall, Kernel | None] = dict(usual)
    reasons: dict[str, str | None] = {}
    rejected: dict[str, str] = {}
    for product in usual:
        if product.name not in ("linear", MERGED_LINEAR):
            continue
        if is_compact(checker.constants.of(product.op)) and product.op not in packed:
            continue
        nodes, call = matcher.around(product.outputs, taken)
        if not (kernel := kernels.get(call.name)):
            continue
        weights = weights_for(call.op, checker.constants)
        try:
            run = bound(kernel, call.op, weights)
        except NotImplementedError:
            continue
        if (case := case_of(call, sliced, weights[call.op.linears])) not in reasons:
            trial = ProjectionTrial(kernel, sliced, checker, attention)
            code = fingerprint(kernel.bind), kernel.rows, type(attention).__qualname__
            reasons[case] = reason = checker.verdict(code, {case: call}, trial.first_fault)
            if reason and not reason.startswith(DECLINED):
                rejected[call.name] = reason
                report_rejection(call.name, kernel.bind, reason)
        if not reasons[case]:
            fusions.append((nodes, call))
            taken.update(nodes)
            served[call] = _in_a_segment(run, call, attention)
    if not fusions:
        return None, rejected

    calls = calls_of(graph, {call.name for call in usual}, fusions)
    # A projection may take half of a fusion, and so leave a call that no other step makes.
    for name in dict.fromkeys(call.name for call in calls if call not in served):
        left = [call for call in calls if call.name == name and call not in served]
        own = offered.get(name, REFERENCES[name])
        if reason := checker.rejection_reason(own, left, list(usual)):
            report_rejection(name, own, reason)
            rejected[name], own = reason, REFERENCES[name]
        served |= {call: checker.in_slabs(own, call) for call in left}
    rows = min(kernel.rows for kernel in kernels.values())
    return ShortSteps(rows, {call: served[call] for call in calls}), rejected


def _in_a_segment(run: Callable[..., Any], call: KernelCall, attention: Any) -> Kernel:
    """`run` as a function that gives the value of each of the call's outputs."""
    op = call.op
    widths = [node.width for node in call.outputs[: len(call.outputs) - op.sums]]

    def project(inputs: list[Tensor], rows: Tensor, angles: Any, cache: Any, meta: Any) -> Any:
        result = run(inputs[0], **operands(op, inputs, rows, angles, cache, meta))
        value = result[0] if op.sums else result
        if op.attention is not None:
            value = attention.attend_written(op.attention, value, cache, meta)
        values, start = [], 0
        for width in widths:
            values.append(value[:, start : start + width] if len(widths) > 1 else value)
            start += width
        if op.sums:
            values.append(result[1])
        return tuple(values) if len(values) > 1 else value

    return project
