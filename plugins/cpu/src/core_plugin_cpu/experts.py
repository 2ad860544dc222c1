"""The instructions of a mixture of experts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from core.plugin import ClampedSwiGlu, Experts, Route, RoutedExperts, Weight
from core_plugin_cpu.builder import FLOAT32, Value
from core_plugin_cpu.codings import Coding
from core_plugin_cpu.native import NONE


def emit_route(op: Route, out: Value, logits: Value) -> Value:
    builder = out.builder
    return builder.emit(
        "Route",
        out,
        logits=logits,
        bias=op.bias and builder.vector(op.bias),
        sigmoid=op.scoring == "sigmoid",
        normalise=op.normalise,
        chosen=op.chosen,
        groups=op.groups,
        chosen_groups=op.chosen_groups,
        group_top=op.group_top,
        scale=op.scale,
    )


def emit_experts(
    op: Experts | RoutedExperts, out: Value, x: Value, scores: Value, residual: Value | None
) -> Value:
    """An instruction's experts share their formats. If they differ, each adds to the last's sum."""
    builder = out.builder
    alike: dict[tuple[Coding, Coding], list[int]] = {}
    for expert, (up, down) in enumerate(zip(op.up, op.down, strict=True)):
        alike.setdefault((builder.codings[up], builder.codings[down]), []).append(expert)
    *others, last = alike.values()
    sums = [builder.value(out.width, out.buffer.picked) for _ in others]
    for held, own in zip([*others, last], [*sums, out], strict=True):
        residual = _emit_held(op, held, own, x, scores, residual)
    for own in sums:
        builder.release(own.buffer)
    return out


def _emit_held(
    op: Experts | RoutedExperts,
    held: list[int],
    out: Value,
    x: Value,
    scores: Value,
    residual: Value | None,
) -> Value:
    def own(weights: Sequence[Weight] | None) -> list[Weight]:
        return [weights[expert] for expert in held] if weights else []

    builder, picked = out.builder, out.buffer.picked
    up, down = own(op.up), own(op.down)
    formats = {builder.operand_format(up[0]), builder.operand_format(down[0])}
    inner_format = formats.pop() if len(formats) == 1 else FLOAT32
    inner = builder.value(up[0].shape[0], picked, inner_format, op.chosen)
    results = builder.value(out.width, picked, depth=op.chosen)
    fields: dict[str, Any] = {"activation": op.activation}
    if len(held) < len(op.up):
        places = np.full(len(op.up), NONE)
        places[held] = range(len(held))
        fields |= {"places": builder.constant(places), "held": len(held)}
    if isinstance(op, Experts):
        fields["normalise"] = op.normalise
    else:
        up_biases = (op.gate_bias, op.up_bias) if op.gate else (op.up_bias,)
        fields["up_bias"] = builder.part_biases(*map(own, up_biases))
        fields["down_bias"] = builder.part_biases(own(op.down_bias))
        fields |= {"gated": bool(op.gate), "weighs_input": op.weighs_input}
        if isinstance(clamped := op.activation, ClampedSwiGlu):
            fields.update(activation="clamped_swiglu", amount=clamped.alpha, limit=clamped.limit)
    with builder.operand(x, up[0]) as operand:
        builder.emit(
            "Experts" if isinstance(op, Experts) else "RoutedExperts",
            out,
            x=operand,
            scores=scores,
            residual=residual,
            inner=inner,
            results=results,
            up=builder.parts(own(op.gate), up) if op.gate else builder.parts(up),
            down=builder.parts(down),
            chosen=op.chosen,
            **fields,
        )
    builder.release(inner.buffer)
    builder.release(results.buffer)
    return out
