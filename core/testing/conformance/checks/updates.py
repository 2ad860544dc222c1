"""`update_weights`: a worker that was given new values is as one that loaded them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from core.graph import functions as f
from core.graph.ops import weights_of
from core.graph.ops.lora import ADAPTER
from core.graph.rewrites import with_weights
from core.plugin import DType, Experts, Graph, Lora, Node, Weight
from core.testing.conformance import maths
from core.testing.conformance.bench import Bench
from core.testing.conformance.check import CheckGroup, as_failure, expect
from core.testing.conformance.checks.steered import adapted
from core.testing.conformance.device import DTYPES, Device, Skip
from core.testing.conformance.graphs import TOKENS, Graphs
from core.testing.conformance.maths import Array
from core.testing.harness import Chunk

group = CheckGroup("updates")

WIDTH = 64
PREFILL, DECODE = Chunk([5, 9, 2, 40, 7], [1, 2, 3, 4, 5, 6]), Chunk([3], [1, 2, 3, 4, 5, 6], 5)


def _model(device: Device) -> Node:
    """A tied head and linears that merge; and a norm, experts and adapters where they run."""
    graphs = Graphs()
    tied = graphs.weight(TOKENS, WIDTH)
    x = f.embed_tokens(tied)
    x = normed if device.runs(normed := graphs.rms_norm(x)) else x
    x = x + graphs.self_attention(x, device.head_size())
    experts = graphs.experts(x, np.zeros((TOKENS, 3)), chosen=3, inner=32)
    experts = replace(experts, inputs=(x, graphs.linear(x, 3)))
    for layer in filter(device.runs, (experts, adapted(graphs, x, WIDTH, 8, (0, 0)))):
        x = x + layer
    return f.linear(f.pick(x), tied)


def _moved(weights: Iterable[Weight], seed: int) -> dict[Weight, Weight]:
    """The new values have all of float32's bits, so that rounding them more than at load shows."""
    rng = np.random.default_rng(seed)

    def moved(values: Array) -> Array:
        noise: Array = rng.normal(0, values.std() / 2, values.shape)
        return values + noise

    return {old: Weight.from_array("new", moved(old.read_float32())) for old in weights}


def _logits(bench: Bench, chunk: Chunk) -> Array:
    plan = bench.plan([chunk], [len(chunk.tokens) - 1])
    slots = np.full((len(chunk.tokens), 1), 2, np.float32)
    inputs = {ADAPTER: slots} if bench.graph.inputs else None
    logits = bench.run(replace(plan, inputs=inputs, return_logits=True)).logits
    assert logits is not None
    return logits


def _verify(device: Device, dtype: DType, **options: Any) -> None:
    output = _model(device)
    graph = Graph.ending_at(output)
    # Core runs the reference of an op that the worker lacks, which promises no bits.
    exact = bool(device.capabilities.batch_invariant) and device.has_kernels(output)
    options |= {"context": 32, "sequences": 1, "tokens": 16, "batch_invariant": exact}

    def fresh(values: Mapping[Weight, Weight]) -> list[Array]:
        changed = with_weights(graph, lambda weight: values.get(weight, weight)).output
        with Bench(device, changed, "a model", dtype, **options) as other:
            return [_logits(other, chunk) for chunk in (PREFILL, DECODE)]

    def compare(actual: list[Array], expected: list[Array], what: str) -> None:
        error = maths.errors(np.concatenate(actual), np.concatenate(expected)).max()
        expect(
            error <= (0 if exact else maths.TOLERANCES[dtype]),
            f"After update_weights of {what}, {bench.about} differs by {error:.2g} from a worker "
            "that loaded the same values",
        )

    def update(changes: Mapping[Weight, Weight]) -> bool:
        with as_failure("update_weights"):
            return bench.replace_weights(changes)

    # These come after the attention, so that the cached keys and values stay right.
    last = [node.op for node in graph.nodes if isinstance(node.op, Experts | Lora)]
    slots = [w for op in last if isinstance(op, Lora) for w in (op.down[1], op.up[1])]
    experts = [weights_of(op)[1] for op in last if isinstance(op, Experts)]
    projection = graph.users[next(iter(graph.attentions))][0]
    with Bench(device, output, "a model", dtype, **options) as bench:
        if not bench.updates_in_place:
            raise Skip("the worker has no update_weights")
        first = [_logits(bench, chunk) for chunk in (PREFILL, DECODE)]
        adapter, some = _moved(slots, 0), _moved([*experts, *weights_of(projection.op)], 1)
        expect(update(adapter), "update_weights declines a slot of lora, which must not reload")
        if update(some):
            what = "one entry of each stack and a matrix, in a step that reads the earlier cache"
            compare([_logits(bench, DECODE)], fresh(adapter | some)[1:], what)
        every = _moved(graph.weights, 2)
        back = {weight: weight for weight in every}
        for changes, what in (every, "every weight"), (back, "every weight, and then back"):
            if not update(changes):
                raise Skip("update_weights declines some of the changes")
            actual = [_logits(bench, chunk) for chunk in (PREFILL, DECODE)]
            compare(actual, first if changes is back else fresh(changes), what)


@group.check(dtype=DTYPES)
def floats(device: Device, dtype: DType) -> None:
    _verify(device, dtype)


@group.check(precision=("int8", "int4"))
def rounded(device: Device, precision: str) -> None:
    """The worker rounds the new values itself if it rounds at load, and otherwise core does."""
    _verify(device, device.dtype, quantization=precision)
