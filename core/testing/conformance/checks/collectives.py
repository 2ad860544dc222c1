"""The communicator and sharded graphs, between real processes.

Every trial is a graph, so that a native worker is tested in the same way as one built on torch.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from core.graph import functions as f
from core.graph.sharding import shard
from core.plugin import AllGather, AllReduce, DType, Graph, Node, Receive, Send, Weight
from core.testing.conformance import maths
from core.testing.conformance.check import CheckGroup, Failure, expect
from core.testing.conformance.device import Device, Skip
from core.testing.conformance.graphs import TOKENS, Graphs
from core.testing.conformance.maths import Array
from core.testing.conformance.ranks import Outputs, Trial, run_ranks
from core.testing.harness import table

group = CheckGroup("collectives")

WIDTH = 1031
LARGE_WIDTH = 66_001


@dataclass
class Case:
    graphs: list[Graph]
    whole: Node
    """The unsharded graph whose output the ranks must reproduce."""
    meaning: str
    stages: int = 1
    exact: bool = False
    mistakes: dict[str, Node] = field(default_factory=dict)
    """The output that each common bug would give instead."""


def _integers() -> tuple[Array, Array]:
    """An input for each of two ranks, whose sums are exact in any dtype."""
    first, second = np.random.default_rng(0).integers(1, 60, (2, TOKENS, WIDTH))
    return first, second


def _all_reduce(device: Device) -> Case:
    a, b = _integers()
    inputs = table(a), table(b)
    graphs = [Graph.ending_at(replace(x, op=AllReduce(), inputs=(x,)) + x) for x in inputs]
    mistakes = {"all_reduce overwrote its input; it must return a new value": table(2 * (a + b))}
    meaning = "the sum over ranks, plus the first rank's input,"
    return Case(graphs, table(2 * a + b), meaning, exact=True, mistakes=mistakes)


def _rounded_sum(device: Device) -> Case:
    """With three or more terms, the order of summation changes the rounding."""
    terms = np.random.default_rng(0).uniform(1, 2, (4, TOKENS, WIDTH))
    graphs = [Graph.ending_at(replace(x, op=AllReduce(), inputs=(x,))) for x in map(table, terms)]
    return Case(graphs, table(terms.sum(0)), "the sum over ranks")


def _all_gather(device: Device) -> Case:
    shards, op = _integers(), AllGather(2 * WIDTH - 3)
    graphs = [Graph.ending_at(Node(op, (f.pick(table(x)),), op.width, True)) for x in shards]
    meaning = "every rank's columns side by side, in the order of the ranks,"
    return Case(graphs, table(np.hstack(shards)[:, : op.width]), meaning, exact=True)


def _send_and_receive(device: Device) -> Case:
    x = table(_integers()[0])
    ends = replace(x, op=Send(1), inputs=(x,)), replace(x, op=Receive(0))
    return Case([*map(Graph.ending_at, ends)], x, "what rank 0 sent", stages=2, exact=True)


def _wide(seed: int) -> Node:
    """Small integers again, from weights that are quick to send to the ranks."""
    rng = np.random.default_rng(seed)
    weight = Weight.from_array("weight", rng.integers(0, 4, (LARGE_WIDTH, 4)))
    return f.linear(table(rng.integers(0, 4, (TOKENS, 4))), weight)


def _large_sum(device: Device) -> Case:
    """Megabytes, which no buffer of a socket holds at once."""
    inputs, width = [_wide(0), _wide(1)], 2 * LARGE_WIDTH
    sums = [replace(x, op=AllReduce(), inputs=(x,)) for x in inputs]
    graphs = [Graph.ending_at(Node(AllGather(width), (f.pick(x),), width, True)) for x in sums]
    total = inputs[0] + inputs[1]
    return Case(graphs, f.concat(total, total), "the gathered sum over ranks", exact=True)


def _large_message(device: Device) -> Case:
    x = _wide(0)
    ends = replace(x, op=Send(1), inputs=(x,)), replace(x, op=Receive(0), inputs=())
    return Case([*map(Graph.ending_at, ends)], x, "what rank 0 sent", stages=2, exact=True)


def _model(device: Device, tensor_size: int, stages: int) -> Case:
    """Neither the vocabulary nor the MLP divides evenly, and the head is tied."""
    graphs = Graphs()
    # With no norms, larger values would make the softmax so sharp that bfloat16 alone changes it.
    embedding = graphs.weight(TOKENS, 72, spread=0.1)
    x = f.embed_tokens(embedding)
    for _ in range(3):
        x = x + graphs.self_attention(x, device.head_size())
        x = x + graphs.linear(graphs.linear(x, 131, bias=True), x.width, bias=True)
    whole = f.linear(f.pick(x), embedding)
    shards = shard(Graph.ending_at(whole), tensor_size, stages)
    return Case(shards, whole, "the model on one rank", stages)


Cases = dict[str, Callable[[Device], Case]]
TWO_RANKS: Cases = {
    "all_reduce": _all_reduce,
    "all_gather": _all_gather,
    "send_and_receive": _send_and_receive,
    "large_sum": _large_sum,
    "large_message": _large_message,
    "tensor_parallel": lambda device: _model(device, 2, 1),
    "pipeline_parallel": lambda device: _model(device, 1, 2),
}
FOUR_RANKS: Cases = {
    "all_reduce": _rounded_sum,
    "tensor_and_pipeline_parallel": lambda device: _model(device, 2, 2),
}


def _declared(device: Device, case: Case) -> Case:
    most, ranks = device.count, len(case.graphs)
    if most is not None and most < ranks:
        raise Skip(f"device_count is {most}, and this needs {ranks}")
    for graph in case.graphs:
        device.require_ops(graph)
    return case


def _trial(device: Device, case: Case, dtype: DType) -> Trial:
    limits = device.limits(context=64, sequences=2, tokens=32)
    context, size = limits.pop("max_model_len"), device.capabilities.default_block_size
    options = {"context": context, "blocks": 3 * -(-context // size), "block_size": size}
    rng = np.random.default_rng(0)
    sequences = [rng.integers(TOKENS, size=min(n, context)).tolist() for n in (45, 6)]
    sequences.append(sequences[0][:9])  # Decodes two tokens that the first sequence prefills.
    # batch_invariant fixes the summation order. Two ranks need none, so they test the usual path.
    invariant = device.capabilities.batch_invariant and len(case.graphs) > 2
    named = {"device": device.name, "dtype": dtype, "batch_invariant": invariant}
    return Trial(
        case.graphs, case.stages, sequences, device.mixes_batches, options | limits | named
    )


def _run_all(device: Device, cases: Cases) -> dict[tuple[str, DType], tuple[Trial, Outputs | str]]:
    """Run all cases in one launch, since starting the ranks takes far longer than the trials."""
    trials: dict[tuple[str, DType], Trial] = {}
    for name, make in cases.items():
        with contextlib.suppress(Skip):
            case = _declared(device, make(device))
            trials |= {(name, d): _trial(device, case, d) for d in device.capabilities.dtypes}
    results = run_ranks(device.name, list(trials.values()))
    return dict(zip(trials, zip(trials.values(), results, strict=True), strict=True))


def _check(device: Device, cases: Cases, name: str) -> None:
    case, key = _declared(device, cases[name](device)), f"{group.name}/{'/'.join(cases)}"
    if key not in device.shared:
        device.shared[key] = _run_all(device, cases)
    for dtype in device.capabilities.dtypes:
        trial, outputs = device.shared[key][name, dtype]
        if isinstance(outputs, str):
            raise Failure(f"{name} in {dtype} did not finish: {outputs}")
        for sequence, tokens in enumerate(trial.sequences):
            rows = [outputs.get((sequence, position)) for position in range(1, len(tokens))]
            expect(
                all(np.shape(row) == (case.whole.width,) for row in rows),
                f"{name} must give {case.whole.width} logits per row on the sampling rank",
            )
            tolerance = 0 if case.exact else maths.TOLERANCES[dtype]
            _compare(case, f"{name} in {dtype}", tokens, np.array(rows), tolerance)
        expect(
            not (device.capabilities.batch_invariant is True or trial.options["batch_invariant"])
            or all((outputs[0, at] == row).all() for (i, at), row in outputs.items() if i == 2),
            f"batch_invariant is declared, but {name} in {dtype} depends on the batch",
        )


def _compare(case: Case, about: str, tokens: list[int], actual: Array, tolerance: float) -> None:
    def value(node: Node) -> Array:
        return maths.evaluate(Graph.ending_at(node), tokens)[1:]

    expected = value(case.whole)
    if len(wrong := np.argwhere(maths.errors(actual, expected) > tolerance)):
        row, column = wrong[0]
        causes = [cause for cause, node in case.mistakes.items() if (value(node) == actual).all()]
        raise Failure(
            f"{about} gives {actual[row, column]:.6g} at position {row + 1}, column {column}, but "
            f"{case.meaning} is {expected[row, column]:.6g}"
            + "".join(f". Likely cause: {cause}" for cause in causes)
        )


@group.check(name=TWO_RANKS)
def two_ranks(device: Device, name: str) -> None:
    _check(device, TWO_RANKS, name)


@group.check(name=FOUR_RANKS)
def four_ranks(device: Device, name: str) -> None:
    """Four ranks give a sum an order, and a stage a group that is neither one rank nor all."""
    _check(device, FOUR_RANKS, name)
