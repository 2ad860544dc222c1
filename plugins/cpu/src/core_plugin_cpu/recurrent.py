"""The instructions of the recurrent ops. Their weights are small, and stay in float32."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from core.plugin import CausalConv, GatedDelta, SsmScan
from core_plugin_cpu.builder import Read, Value, padded
from core_plugin_cpu.named import Floats
from core_plugin_cpu.native import PANEL


def emit_convs(ops: Sequence[CausalConv], out: Value, inputs: Sequence[Value]) -> Value:
    """One instruction for convolutions of one kind, whose inputs lie side by side in a buffer."""
    builder, start, taps = out.builder, inputs[0].first, ops[0].weight.shape[1]
    width, firsts = out.width, [x.first - start for x in inputs]

    def weights(read: Read) -> Floats:
        values = np.zeros((taps, padded(width, PANEL)), np.float32)
        for op, first in zip(ops, firsts, strict=True):
            values[:, first : first + op.weight.shape[0]] = read(op.weight).T
        return values

    def biases(read: Read) -> Floats:
        values = np.zeros(width, np.float32)
        for op, first in zip(ops, firsts, strict=True):
            if op.bias:
                values[first : first + op.bias.size] = read(op.bias)
        return values

    return builder.emit(
        "CausalConv",
        out,
        x=replace(inputs[0], width=out.width),
        weights=builder.derived(weights),
        bias=builder.derived(biases) if any(op.bias for op in ops) else None,
        taps=taps,
        silu=ops[0].silu,
    )


def emit_scan(op: GatedDelta | SsmScan, out: Value, inputs: Sequence[Value]) -> Value:
    builder = out.builder
    fields: dict[str, Any] = {
        "rates": builder.derived(lambda read: -np.exp(read(op.a_log))),
        "dt_bias": builder.vector(op.dt_bias),
        "heads": op.heads,
    }
    if isinstance(op, GatedDelta):
        q, k, v, a, b = inputs
        fields |= {"key_heads": op.key_heads, "key_size": op.key_size}
        return builder.emit("GatedDelta", out, q=q, k=k, v=v, a=a, b=b, **fields)
    x, dt, b, c = inputs
    return builder.emit(
        "SsmScan",
        out,
        x=x,
        dt=dt,
        b=b,
        c=c,
        skip=builder.vector(op.skip),
        groups=op.groups,
        state_size=op.state_size,
        least_step=op.step_limit[0],
        most_step=op.step_limit[1],
        **fields,
    )
