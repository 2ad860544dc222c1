"""Each op on its own, and the chains that backends fuse, on widths that fill no vector or tile."""

from __future__ import annotations

import numpy as np

from core.graph import functions as f
from core.graph.ops import ActivationKind
from core.plugin import Attention, DType, Embed, Experts, Node, Rope, Route, RoutedExperts
from core.testing.conformance.bench import Bench
from core.testing.conformance.cases import UNCACHED
from core.testing.conformance.check import CheckGroup
from core.testing.conformance.device import DTYPES, Device
from core.testing.conformance.graphs import TOKENS, Graphs, rotary
from core.testing.conformance.maths import ACTIVATIONS
from core.testing.harness import table

group = CheckGroup("ops")

WIDTHS = (7, 64, 203)


def _verify(device: Device, output: Node, about: str, dtype: DType) -> None:
    """Check with many rows, a few and one, since backends choose kernels by the row count."""
    with Bench(device, output, about, dtype, sequences=4) as bench:
        bench.finish(bench.sequence(45), bench.sequence(6), bench.sequence(2), decoded=1)
        bench.finish(bench.sequence(4), decoded=1)


@group.check(dtype=DTYPES)
def embed(device: Device, dtype: DType) -> None:
    for width in WIDTHS:
        _verify(device, Graphs().input(width), f"embed of width {width}", dtype)


@group.check(dtype=DTYPES)
def embed_by_position(device: Device, dtype: DType) -> None:
    for offset in 0, 2:
        output = f.embed_positions(Graphs().weight(128 + offset, 37), offset)
        _verify(device, output, f"embed by position with offset {offset}", dtype)


@group.check(dtype=DTYPES)
def partial_embed(device: Device, dtype: DType) -> None:
    graphs = Graphs()
    for first in 0, 33:
        op = Embed(graphs.weight(40, 37), offset=-first, partial=True)
        shard = Node(op, (), 37, picked=False)
        about = f"partial_embed of the tokens from {first} to {first + 39}"
        _verify(device, shard + graphs.input(37), about, dtype)


@group.check(dtype=DTYPES)
def pick(device: Device, dtype: DType) -> None:
    with Bench(device, Graphs().input(37), "pick of some rows", dtype) as bench:
        count = min(11, bench.settings.max_num_batched_tokens, bench.settings.max_scored_rows)
        for rows in [count - 1], range(count // 2, count), range(0, count, 3):
            bench.step({bench.sequence(count): count}, rows)


@group.check(dtype=DTYPES)
def linear(device: Device, dtype: DType) -> None:
    for inputs, outputs in (7, 5), (64, 96), (203, 131), (1100, 19):
        for bias in False, True:
            graphs = Graphs()
            about = f"linear {inputs} -> {outputs} {'with' if bias else 'without'} bias"
            _verify(device, graphs.linear(graphs.input(inputs), outputs, bias), about, dtype)


@group.check(dtype=DTYPES)
def linear_with_shared_weights(device: Device, dtype: DType) -> None:
    graphs = Graphs()
    tied = graphs.weight(TOKENS, 37)
    output = f.linear(f.pick(f.embed_tokens(tied)), tied)
    _verify(device, output, "linear whose weight is also the embedding", dtype)
    output = f.linear(graphs.input(TOKENS), tied.transposed())
    _verify(device, output, "linear whose weight is stored transposed", dtype)


@group.check(dtype=DTYPES)
def rms_norm(device: Device, dtype: DType) -> None:
    for width, eps in zip(WIDTHS, (1e-5, 1e-6, 1e-3), strict=True):
        graphs = Graphs()
        output = graphs.rms_norm(graphs.extremes(width, mean=0.5), eps)
        _verify(device, output, f"rms_norm of width {width} with eps {eps}", dtype)


@group.check(dtype=DTYPES)
def offset_rms_norm(device: Device, dtype: DType) -> None:
    graphs = Graphs()
    output = f.rms_norm(graphs.extremes(203), graphs.weight(203, spread=0.3), 1e-4, offset=1)
    _verify(device, output, "offset_rms_norm of width 203", dtype)


@group.check(dtype=DTYPES)
def head_rms_norm(device: Device, dtype: DType) -> None:
    for heads, size, offset in (3, device.head_size(22), 0), (2, device.head_size(128), 1):
        graphs = Graphs()
        x, gain = graphs.extremes(heads * size), graphs.weight(size, mean=1 - offset, spread=0.3)
        output = f.rms_norm(x, gain, 1e-4, offset=offset, per_head=True)
        about = f"head_rms_norm on {heads} heads of {size}, with an offset of {offset},"
        _verify(device, output, about, dtype)


@group.check(dtype=DTYPES)
def layer_norm(device: Device, dtype: DType) -> None:
    for width, eps in zip(WIDTHS, (1e-5, 1e-6, 1e-3), strict=True):
        graphs = Graphs()
        output = graphs.layer_norm(graphs.extremes(width, mean=2), eps)
        _verify(device, output, f"layer_norm of width {width} with eps {eps}", dtype)


@group.check(dtype=DTYPES)
def rope(device: Device, dtype: DType) -> None:
    for heads, size in (1, device.head_size(6)), (7, device.head_size(64)):
        output = f.rope(Graphs().input(heads * size), rotary(size, size // 2))
        _verify(device, output, f"rope on {heads} heads of {size}", dtype)


@group.check(dtype=DTYPES)
def partial_rope(device: Device, dtype: DType) -> None:
    size = device.head_size(40)
    output = f.rope(Graphs().input(3 * size), rotary(size, size // 8))
    _verify(device, output, f"partial rope, of {size // 8} pairs in heads of {size},", dtype)


@group.check(dtype=DTYPES)
def scaled_rope(device: Device, dtype: DType) -> None:
    size = device.head_size(40)
    output = f.rope(Graphs().input(3 * size), rotary(size, size // 4, 1.3))
    _verify(device, output, "scaled_rope, whose scale applies only to the rotated half,", dtype)


@group.check(dtype=DTYPES)
def scale(device: Device, dtype: DType) -> None:
    x = Graphs().input(203)
    _verify(device, f.scale(x, 2.7) + x, "scale, with a reused input,", dtype)


@group.check(dtype=DTYPES)
def soft_cap(device: Device, dtype: DType) -> None:
    """Small rows need a tanh that is precise near 0, and large rows would overflow an exp."""
    _verify(device, f.soft_cap(Graphs().extremes(203), 3.0), "soft_cap at 3", dtype)


@group.check(dtype=DTYPES)
def experts(device: Device, dtype: DType) -> None:
    graphs = Graphs()
    output = graphs.experts(graphs.input(50), graphs.values(TOKENS, 5), chosen=2, inner=75)
    _verify(device, output, "experts, 2 of 5 with normalised routing weights,", dtype)

    scores = np.round(graphs.values(TOKENS, 11)) + 100  # Full of ties, and too large for exp.
    scores[:, 4] = 90
    x = f.pick(graphs.input(37))
    output = graphs.experts(x, scores, 3, 19, normalise=False, activation="gelu_tanh", poisoned=4)
    about = "experts, 3 of 11 with tied scores and NaN in an expert that is never chosen,"
    _verify(device, output, about, dtype)


@group.check(kind=("gelu", "relu"), name=("experts", "routed_experts"))
def expert_activation(device: Device, kind: ActivationKind, name: str) -> None:
    """Those that the other checks leave out. With one expert chosen, its weight is 1."""
    graphs = Graphs()
    x, scores = graphs.input(24), graphs.values(TOKENS, 3)
    output = graphs.experts(x, scores, chosen=1, inner=16, activation=kind)
    if name == "routed_experts":
        op = output.op
        assert isinstance(op, Experts)
        routing = table(np.eye(3)[scores.argmax(1)])
        output = f.experts(x, routing, RoutedExperts(op.gate, op.up, op.down, 1, kind))
    _verify(device, output, f"{name} with {kind}", device.dtype)


@group.check()
def route_without_groups(device: Device) -> None:
    """Each scoring with a bias, with and without normalising, and with one expert chosen."""
    graphs = Graphs()
    logits, bias = graphs.input(12), graphs.weight(12, spread=0.3)
    a, b, c = (
        f.route(logits, op)
        for op in (
            Route("sigmoid", 3, False, bias=bias),
            Route("softmax", 2, True, bias=bias),
            Route("sigmoid", 1, True),
        )
    )
    _verify(device, a + b + c, "route without groups", device.dtype)


@group.check()
def rope_of_any_frequencies(device: Device) -> None:
    """Those of Llama 3 and of YaRN are no powers of one base."""
    size = device.head_size(16)
    frequencies = tuple(0.5**i / (8 if i > 1 else 1) for i in range(size // 2))
    output = f.rope(Graphs().input(size), Rope(size, frequencies))
    _verify(device, output, "rope, whose frequencies follow from no base,", device.dtype)


@group.check_each(UNCACHED, dtype=DTYPES)
def newer_op(device: Device, name: str, dtype: DType) -> None:
    _verify(device, UNCACHED[name](device), name, dtype)


@group.check(kind=ACTIVATIONS, dtype=DTYPES)
def activation(device: Device, kind: ActivationKind, dtype: DType) -> None:
    for width in WIDTHS[1:]:
        output = f.activate(Graphs().extremes(width), kind)
        _verify(device, output, f"{kind} of width {width}", dtype)


@group.check(dtype=DTYPES)
def add(device: Device, dtype: DType) -> None:
    for width in WIDTHS:
        graphs = Graphs()
        a, b = graphs.input(width), graphs.input(width)
        _verify(device, (a + b) + (a + a), f"add of width {width}, with a reused input,", dtype)


@group.check(dtype=DTYPES)
def multiply(device: Device, dtype: DType) -> None:
    for width in WIDTHS:
        graphs = Graphs()
        a, b = graphs.input(width), graphs.input(width)
        _verify(device, a * b * a, f"multiply of width {width}, with a reused input,", dtype)


@group.check(kind=ACTIVATIONS, dtype=DTYPES)
def fused_mlp(device: Device, kind: ActivationKind, dtype: DType) -> None:
    for gated in False, True:
        graphs = Graphs()
        x = graphs.input(50)
        hidden = f.activate(graphs.linear(x, 139, bias=True), kind)
        if gated:
            hidden = hidden * graphs.linear(x, 139, bias=kind == "gelu")
        about = f"a {'gated' if gated else 'plain'} MLP with {kind}"
        _verify(device, graphs.linear(hidden, 50), about, dtype)


@group.check(norm=("rms_norm", "layer_norm"), dtype=DTYPES)
def fused_residual(device: Device, norm: str, dtype: DType) -> None:
    graphs = Graphs()
    x = graphs.input(75)
    for bias in True, False:
        x = x + graphs.linear(getattr(graphs, norm)(x), 75, bias)
    _verify(device, x, f"{norm}, linear and a residual add", dtype)


@group.check(dtype=DTYPES)
def fused_values_with_two_readers(device: Device, dtype: DType) -> None:
    graphs = Graphs()
    x = graphs.input(41)
    gate, up = graphs.linear(x, 41), graphs.linear(x, 41, bias=True)
    output = (f.activate(gate, "silu") * up + gate) + (up + x)
    _verify(device, output, "a gated product whose parts are also read unfused", dtype)


@group.check(rope_kind=("unrotated", "rope", "partial_rope"), dtype=DTYPES)
def fused_qkv(device: Device, rope_kind: str, dtype: DType) -> None:
    graphs, size = Graphs(), device.head_size(24)
    ropes = {"rope": rotary(size, size // 2), "partial_rope": rotary(size, size // 4)}
    output = graphs.self_attention(graphs.input(53), size, ropes.get(rope_kind))
    _verify(device, output, f"Q, K and V projections ({rope_kind}) into attention", dtype)


@group.check(dtype=DTYPES)
def fused_qkv_with_head_norms(device: Device, dtype: DType) -> None:
    graphs, size = Graphs(), device.head_size(24)
    output = graphs.self_attention(graphs.input(53), size, rotary(size, size // 2), normed=True)
    _verify(device, output, "Q and K projections, with per-head norms and rope,", dtype)


@group.check(block=("attention", "mlp"), dtype=DTYPES)
def fused_short_steps(device: Device, block: str, dtype: DType) -> None:
    """Half a layer as a model has it, in steps so short that a backend may fuse it whole."""
    graphs, size = Graphs(), device.head_size(24)
    x = graphs.extremes(53) + graphs.extremes(53)
    normed = graphs.rms_norm(x, 1e-3)
    if block == "mlp":
        inner = graphs.linear(normed, 75, True) * f.activate(
            graphs.linear(normed, 75, True), "silu"
        )
    else:
        q, k, v = (graphs.linear(normed, n * size, bias=True) for n in (4, 2, 2))
        gains = (graphs.weight(size, mean=offset, spread=0.3) for offset in (1, 0))
        q, k = (
            f.rope(
                f.rms_norm(each, gain, 0.1, offset=offset, per_head=True), rotary(size, size // 4)
            )
            for offset, (each, gain) in enumerate(zip((q, k), gains, strict=True))
        )
        inner = f.attention(q, k, v, Attention(4, 2, size, size**-0.5))
    output = f.pick(x) + graphs.linear(f.pick(inner), 53)
    with Bench(device, output, f"a sum, rms_norm, {block} and a residual add", dtype) as bench:
        first, second = bench.sequence(22, [1, 2, 3]), bench.sequence(4, range(4))  # Every scale.
        for count in 3, 16:
            count = min(count, first.left, bench.settings.max_num_batched_tokens)
            bench.step({first: count}, range(0, count, 2))
        bench.finish(first, second, decoded=2)
