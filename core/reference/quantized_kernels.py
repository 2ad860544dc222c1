"""Chooses how each call with `Compact` weights runs: by a kernel that reads them, or in slabs."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from core.plugin import Encoding
from core.reference.compact import Compact
from core.reference.device_weights import Constants, Held
from core.reference.fusion import KernelCall
from core.reference.kernel_checks import QUANTIZED, KernelChecker, report_rejection
from core.reference.ops import Kernel

log = logging.getLogger(__name__)

DECLINED = f"raised {NotImplementedError.__name__}"
"""How a kernel says that an encoding is not one of its own, which is no fault."""


def checked_quantized_kernels(
    offered: Mapping[str, Kernel], calls: Sequence[KernelCall], checker: KernelChecker
) -> tuple[dict[Any, Kernel], dict[str, str]]:
    """By op, the kernels that read packed weights; and by name, why any was rejected.

    Each encoding is tried apart, so a kernel serves those that it gets right.
    """
    cases: dict[tuple[str, tuple[Encoding, ...]], list[KernelCall]] = {}
    for call in calls:
        name = QUANTIZED.get(call.name, "")
        if name in offered and (encodings := _encodings(checker.constants.of(call.op))):
            cases.setdefault((name, encodings), []).append(call)
    chosen: dict[Any, Kernel] = {}
    rejected: dict[str, str] = {}
    for (name, encodings), alike in cases.items():
        adapted = _on_packed(kernel := offered[name])
        reason = checker.rejection_reason(kernel, alike, calls, adapted)
        if not reason:
            chosen |= {call.op: adapted for call in alike}
        elif not reason.startswith(DECLINED):
            rejected[name] = f"{reason}, with weights of {_names(encodings)}"
            report_rejection(name, kernel, rejected[name])
    return chosen, rejected


def report_slabs(calls: Sequence[KernelCall], constants: Constants) -> None:
    """Log once that the products among `calls` expand their weights in every step."""
    held = [constants.of(call.op) for call in calls if call.name in QUANTIZED]
    compact = [w for weights in held for w in weights if isinstance(w, Compact)]
    parts = [part for weight in compact for part in weight.parts if not isinstance(part, Tensor)]
    if parts:
        log.warning(
            "This backend has no kernel for weights of %s, so every step expands them again. "
            "dequantize=True expands them once, which is faster but takes more memory",
            _names([part.encoding for part in parts]),
        )


def _names(encodings: Sequence[Encoding]) -> str:
    return ", ".join(sorted({encoding.name for encoding in encodings}))


def _encodings(weights: Sequence[Held | None]) -> tuple[Encoding, ...]:
    """The encoding of each matrix of a product, or none unless all are packed."""
    # A linear has one matrix and a bias. Experts have three, and then any biases.
    matrices = [w for w in weights[: 1 if len(weights) == 2 else 3] if w is not None]
    packed = [w.packed for w in matrices if isinstance(w, Compact) and w.packed]
    return tuple(each.encoding for each in packed) if len(packed) == len(matrices) else ()


def _on_packed(kernel: Kernel) -> Kernel:
    def on_packed(op: Any, *arguments: Any) -> Tensor:
        return kernel(op, *[x.parts[0] if isinstance(x, Compact) else x for x in arguments])

    return on_packed
