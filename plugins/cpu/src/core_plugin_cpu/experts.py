"""The instructions of a mixture of experts."""

from __future__ import annotations

from typing import Any

from core.plugin import ClampedSwiGlu, Experts, Route, RoutedExperts
from core_plugin_cpu.builder import Value


def emit_route(op: Route, out: Value, logits: Value) -> Value:
    builder = out.builder
    return builder.emit(
        "Route",
        out,
        logits=logits,
        bias=op.bias and builder.vector(op.bias.read_float32()),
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
    builder, picked = out.builder, out.buffer.picked
    inner = builder.value(op.up[0].shape[0], picked, builder.operand_format(op.down[0]), op.chosen)
    results = builder.value(out.width, picked, depth=op.chosen)
    ups = (op.gate, op.up) if op.gate else (op.up,)
    fields: dict[str, Any] = {"activation": op.activation}
    if isinstance(op, Experts):
        fields["normalise"] = op.normalise
    else:
        up_biases = (op.gate_bias, op.up_bias) if op.gate else (op.up_bias,)
        fields["up_bias"] = builder.part_biases(*up_biases)
        fields["down_bias"] = builder.part_biases(op.down_bias)
        fields |= {"gated": bool(op.gate), "weighs_input": op.weighs_input}
        if isinstance(clamped := op.activation, ClampedSwiGlu):
            fields.update(activation="clamped_swiglu", amount=clamped.alpha, limit=clamped.limit)
    with builder.operand(x, op.up[0]) as operand:
        builder.emit(
            "Experts" if isinstance(op, Experts) else "RoutedExperts",
            out,
            x=operand,
            scores=scores,
            residual=residual,
            inner=inner,
            results=results,
            up=builder.parts(*ups),
            down=builder.parts(op.down),
            chosen=op.chosen,
            **fields,
        )
    builder.release(inner.buffer)
    builder.release(results.buffer)
    return out
